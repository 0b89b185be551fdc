"""Imports the models in Ollama's store."""
