"""Accepting connections, and answering requests."""
