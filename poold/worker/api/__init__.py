"""The worker's operations, HTTP routes and metrics."""
