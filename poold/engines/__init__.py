"""What poold knows about each engine: its command line, and how to talk to it."""
