"""Calling engines and other daemons."""
