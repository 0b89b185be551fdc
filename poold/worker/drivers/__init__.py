"""What acts on an instance's engine: starting, adopting, measuring and diagnosing it."""
