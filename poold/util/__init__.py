"""General helpers for tasks, threads and units. They know nothing of poold."""
