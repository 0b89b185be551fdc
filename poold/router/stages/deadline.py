"""`request_timeout_s`."""

import asyncio
from collections.abc import Awaitable

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Stage
from poold.util.cancel_scope import CancelScope


class Deadline(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        own = request.route.request_timeout_s
        timeout_s = self._context.config().request_timeout_s if own is None else own
        return self._within(timeout_s, request, sink) if timeout_s else self._below(request, sink)

    async def _within(self, timeout_s: float, request: Request, sink: StageSink) -> Answer:
        timer = _Timer(sink, timeout_s)
        # Background work waits for as long as others need the GPU, so its time runs only once it has a slot.
        if not request.background:
            timer.start()
        try:
            with timer.scope:
                return await self._below(request, timer)
        finally:
            timer.stop()


class _Timer(StageSink):
    def __init__(self, inner: StageSink, timeout_s: float) -> None:
        super().__init__(inner)
        self.scope: CancelScope[PoolError] = CancelScope()
        self._timeout_s = timeout_s
        self._handle: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._handle = self._handle or asyncio.get_running_loop().call_later(self._timeout_s, self._expire)

    def stop(self) -> None:
        if self._handle:
            self._handle.cancel()

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self.start()
        super().admitted(queue_s, wake_s)

    def _expire(self) -> None:
        message = f"The request was not finished within request_timeout_s ({self._timeout_s:g} s)."
        self.scope.cancel(PoolError(Code.REQUEST_TIMEOUT, f"{message} Ask for less, or raise it."))
