"""Keeps the base model's requests apart from its adapters', for a vLLM that would mix their weights in one batch."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from poold.domain.failures import EngineFailure
from poold.domain.inference import Call
from poold.engines.client import model_in
from poold.engines.vllm.control import VllmControl
from poold.util.tasks import ChangeSignal

_IDLE_CHECK_S = 0.1


class AdapterGate:
    """Requests pass in their order, and those of one kind run together."""

    def __init__(self, base: str, control: VllmControl) -> None:
        self._base = base
        self._control = control
        self._line = asyncio.Lock()
        self._runs_base: bool | None = None
        """None at first, since the engine may still run the requests of an earlier poold."""
        self._running = 0
        self._ended = ChangeSignal()

    @asynccontextmanager
    async def admit(self, call: Call) -> AsyncIterator[None]:
        is_base = model_in(await call.options()) in ("", self._base)
        if self._line.locked() or is_base != self._runs_base:
            call.make_way()
        async with self._line:
            if is_base != self._runs_base:
                await self._ended.until(lambda: not self._running)
                await self._until_idle()
                self._runs_base = is_base
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._ended.announce()

    async def _until_idle(self) -> None:
        """The engine ends a request only some time after its connection has closed."""
        with suppress(EngineFailure):
            while await self._control.requests_in_flight():
                await asyncio.sleep(_IDLE_CHECK_S)
                # vLLM updates its metrics only while it has work.
                await self._control.first_answer()
