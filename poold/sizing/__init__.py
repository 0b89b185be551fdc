"""How much memory a model needs, and the devices that it fits on. The engines supply the facts."""
