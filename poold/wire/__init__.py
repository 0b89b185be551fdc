"""The messages and operations that daemons and clients exchange."""
