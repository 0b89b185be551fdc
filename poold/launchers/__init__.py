"""The ways to run an engine: start, adopt, watch and stop it."""
