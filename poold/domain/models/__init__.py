"""The values that describe a model, whatever its engine."""
