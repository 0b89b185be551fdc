"""HTTP between clients, daemons and engines."""
