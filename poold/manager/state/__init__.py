"""What the manager keeps in its store."""
