"""What the router does to streamed replies: counting their tokens, and resuming them."""
