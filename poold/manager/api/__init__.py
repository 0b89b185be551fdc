"""The handlers of the manager's operations."""
