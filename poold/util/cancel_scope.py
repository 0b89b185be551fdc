"""Lets anyone end a block of another task's code with a chosen error."""

import asyncio
from typing import Generic, TypeVar

E = TypeVar("E", bound=Exception)


class CancelScope(Generic[E]):
    """After `cancel`, the `with` block stops at its current await, and the statement raises the error.

    Scopes nest. The code inside sees only a cancellation, so it cannot take the error for a failure of its own, and
    the code outside never sees that cancellation. A block that ends before its next await is not affected.
    """

    error: E | None = None
    """Set by the first `cancel`. The scope cannot be entered afterwards."""
    _task: asyncio.Task[object] | None = None
    _has_cancelled = False

    def __enter__(self) -> None:
        if self.error:
            raise self.error
        self._task = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        task, self._task = self._task, None
        # If the task has another cancellation too, that one goes on outwards.
        if self._has_cancelled and task and self.error and not task.uncancel() and kind is asyncio.CancelledError:
            raise self.error from None

    def cancel(self, error: E) -> None:
        if self.error is None:
            self.error = error
            self._cancel_task()

    def _cancel_task(self) -> None:
        if self._task is None:
            return
        loop = self._task.get_loop()
        if self._task is asyncio.current_task(loop):
            # A running task gets its cancellation at its next await, which may lie outside the block.
            loop.call_soon(self._cancel_task)
        else:
            self._has_cancelled = self._task.cancel()
