"""The manager owns what should exist: models, keys, splits, and where instances live."""
