"""The requests of one instance: their leases, their queue and their statistics."""
