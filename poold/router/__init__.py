"""The router decides who may ask, and which instance answers."""
