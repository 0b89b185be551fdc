"""The fake server's HTTP routes, one module for each API."""
