"""The commands that print settings for another program, or read its own."""
