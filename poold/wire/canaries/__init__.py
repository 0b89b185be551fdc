"""The messages about canaries."""
