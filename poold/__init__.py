"""One OpenAI-compatible pool of models on a few GPU hosts."""

__version__ = "0.2.0"
