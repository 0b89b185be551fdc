"""Pure decisions about which instances of a host start, sleep, wake or stop."""
