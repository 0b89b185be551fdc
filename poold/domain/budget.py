"""A limit on memory that many requests share."""

from collections.abc import Iterator
from contextlib import contextmanager

from poold.domain.errors import Code, PoolError
from poold.util.units import MIB


class Budget:
    def __init__(self, limit_mb: float) -> None:
        self.limit = self.left = int(limit_mb * MIB)

    def take(self, size: int) -> None:
        """Reserve bytes for the body of a waiting request. Raises `PoolError` if they do not fit."""
        if size > self.left:
            raise out_of_room()
        self.left -= size

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.take(size)
        try:
            yield
        finally:
            self.left += size


def out_of_room() -> PoolError:
    message = "The waiting requests fill all the memory set aside for them. Try again, or raise max_queued_mb."
    return PoolError(Code.WORKER_BUSY, message)
