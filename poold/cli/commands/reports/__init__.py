"""The commands that read the pool's past requests."""
