"""Turns the config and the keys of LiteLLM into a poold config."""
