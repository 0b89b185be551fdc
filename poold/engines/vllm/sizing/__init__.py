"""What vLLM needs for a model, worked out from its config.json."""
