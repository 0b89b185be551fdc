"""This folder goes on the path of vLLM's Python, so it holds nothing but the middleware."""
