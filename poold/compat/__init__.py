"""Keeps the Python names of earlier releases working. The rest of poold uses none of this."""
