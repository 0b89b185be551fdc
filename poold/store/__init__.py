"""Durable state: the manager's stores, and the small files of the other roles."""
