"""Copies of weights between the pool's hosts, so that they cross the internet once."""
