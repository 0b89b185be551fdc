"""The messages about the pool's past: single requests, and the report."""
