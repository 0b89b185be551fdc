"""Pure decisions about how many replicas a model has, and where they run."""
