"""Frozen values, pure rules and the roles' interfaces. No I/O."""
