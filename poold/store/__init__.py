"""Where a manager keeps what it has acknowledged."""
