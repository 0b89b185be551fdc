"""The store of a pool with several managers."""
