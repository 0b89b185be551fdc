"""Background tasks, timeouts and waiting for changes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from poold.util.errors import ExpectedError

log = logging.getLogger(__name__)
T = TypeVar("T")
P = ParamSpec("P")

_FIRST_RESTART_S = 0.1
_LONGEST_RESTART_S = 5


class Tasks:
    """Background tasks that end together. Unlike in a TaskGroup, one's failure leaves the others running."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def run_shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work that must finish even if the caller is cancelled."""
        return await asyncio.shield(self.spawn(work))

    def every(self, interval_s: float, work: Callable[[], Awaitable[None]]) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(interval_s)
                try:
                    await work()
                except Exception:
                    log.exception("%s failed, and will run again.", work.__qualname__)

        self.spawn(repeat())

    async def close(self) -> None:
        while running := [task for task in self._running if not task.done()]:
            await cancel(*running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ExpectedError):
            log.error("%s failed.", task.get_name(), exc_info=error)


def restart_on_error(loop: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, Coroutine[Any, Any, None]]:
    """Decorates a background loop, so that an exception is logged and the loop starts again after a pause."""

    @wraps(loop)
    async def run(*args: P.args, **kwargs: P.kwargs) -> None:
        pause_s = _FIRST_RESTART_S
        while True:
            try:
                return await loop(*args, **kwargs)
            except Exception:
                log.exception("%s failed, and starts again in %g s.", loop.__qualname__, pause_s)
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, _LONGEST_RESTART_S)

    return run


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*work: Coroutine[Any, Any, T]) -> T:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        await cancel(*tasks)


async def within(work: Awaitable[T], timeout_s: float) -> T:
    """On Python 3.11, `asyncio.wait_for` swallows a cancellation that comes just as the work ends."""
    async with asyncio.timeout(timeout_s):
        return await work


async def set_within(event: asyncio.Event, timeout_s: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


class ChangeSignal:
    """Wakes all who wait for the next change."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def next(self, timeout_s: float | None = None) -> bool:
        return await set_within(self._next, timeout_s)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next.wait()
