"""Finds a host's devices, reads their memory and their health, and hands them to engines."""
