"""A limit on memory that many requests share."""

from collections.abc import Iterator
from contextlib import contextmanager

from poold.domain.errors import Code, PoolError
from poold.domain.units import MIB


class Budget:
    def __init__(self, limit_mb: float) -> None:
        self.left = int(limit_mb * MIB)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """For the body of a request that has to wait."""
        if size > self.left:
            message = "The waiting requests fill all the memory set aside for them. Try again, or raise max_queued_mb."
            raise PoolError(Code.WORKER_BUSY, message)
        self.left -= size
        try:
            yield
        finally:
            self.left += size
