"""Puts the roles together into one process."""
