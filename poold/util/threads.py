"""Runs calls that may block for ever, such as reads of a hung mount or a hung driver.

Each call gets a daemon thread of its own. In the loop's shared pool, a few such calls would hold up all others,
and keep the process from exiting.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from poold.util.tasks import within

T = TypeVar("T")


def start_thread(call: Callable[..., T], *args: Any) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call(*args))
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future


async def in_own_thread(call: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(start_thread(call, *args))


class OneAtATime:
    """Runs calls in turn, so that on a disk that hangs they do not pile up behind the one that is stuck."""

    def __init__(self, timeout_s: float) -> None:
        """A caller waits this long for its turn, and as long again for its call. It then gets `TimeoutError`."""
        self._timeout_s = timeout_s
        self._lock = asyncio.Lock()

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        """The turn lasts until the thread ends, even if the caller has left."""
        await within(self._lock.acquire(), self._timeout_s)
        running = asyncio.ensure_future(in_own_thread(call, *args))
        running.add_done_callback(self._ended)
        return await within(asyncio.shield(running), self._timeout_s)

    def _ended(self, running: asyncio.Future[Any]) -> None:
        self._lock.release()
        if not running.cancelled():
            # Otherwise asyncio would log the error of a call whose caller has left.
            running.exception()
