"""Tries a changed spec beside the present one: starts it, compares the two, and ends or promotes it."""
