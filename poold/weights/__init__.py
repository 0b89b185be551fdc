"""A model's weights: their sources, the cache on this host, and what refers to it."""
