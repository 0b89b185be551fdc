"""Reads the Markdown of a model's answer, for the dashboard's chat."""
