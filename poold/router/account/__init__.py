"""What a caller can do about themselves: signing in, their own keys and usage, and their client's settings."""
