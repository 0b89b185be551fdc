"""Reading a host's GPUs and RAM."""
