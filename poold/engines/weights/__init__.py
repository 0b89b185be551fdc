"""Finding, measuring and downloading a model's files."""
