"""Runs calls that may block for ever, such as reads of a hung mount or a hung driver.

Each call gets a daemon thread of its own. In the loop's shared pool, a few such calls would hold up all others,
and keep the process from exiting.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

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
