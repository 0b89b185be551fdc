"""The manager's live view of the workers, and the loops that give orders and publish routes."""
