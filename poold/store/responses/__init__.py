"""The stored responses that a worker holds for the pool's routers."""
