"""Ollama's API. No engine speaks it, so a router translates its requests into OpenAI's, and the replies back."""
