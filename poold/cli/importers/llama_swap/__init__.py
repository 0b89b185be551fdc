"""Turns the config of llama-swap into one of poold."""
