"""The checks that a request must pass: its key, its limits and its body."""
