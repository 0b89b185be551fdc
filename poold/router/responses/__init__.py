"""Stored responses as a router sees them: their items, one turn of a chain, and the workers that hold them."""
