"""Turns the settings of other programs into a poold config. Each importer fills in a `ConfigDraft`."""
