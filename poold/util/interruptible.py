"""Lets one task make another's current await raise a chosen error."""

import asyncio
from collections.abc import Awaitable
from typing import Generic, TypeVar

T = TypeVar("T")
E = TypeVar("E", bound=Exception)


class Interruptible(Generic[E]):
    ended_by: E | None = None
    _task: asyncio.Task[object] | None = None
    _interruption: E | None = None

    async def attempt(self, work: Awaitable[T]) -> T:
        """Await `work`, which `interrupt` and `end` can cancel."""
        self._task = task = asyncio.current_task()
        assert task
        if self.ended_by:
            task.get_loop().call_soon(self.interrupt, self.ended_by)
        try:
            return await work
        except asyncio.CancelledError:
            if self._interruption is None or task.uncancel():
                raise
            raise self._interruption from None
        finally:
            self._task = self._interruption = None
            self._attempt_ended()

    def interrupt(self, error: E) -> bool:
        """Make the current attempt raise `error`. Return False if there is none, or it is already interrupted."""
        if self._task is None or self._interruption is not None:
            return False
        if self._task is asyncio.current_task():
            # The attempt may end without another await, and the cancellation would then hit whatever comes after it.
            return False
        self._interruption = error
        return self._task.cancel()

    def end(self, error: E) -> None:
        """Make the current attempt, and every later one, raise `error`."""
        self.ended_by = error
        self.interrupt(error)

    def _attempt_ended(self) -> None:
        pass
