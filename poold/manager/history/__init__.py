"""What a manager makes of the pool's past: the cause of each wait, the report and its advice."""
