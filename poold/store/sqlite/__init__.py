"""The store of a pool with one manager."""
