"""Estimates the tokens of a request whose reply was never seen, from the engine's own counter."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from poold.domain.errors import PoolError
from poold.util.tasks import within

_SAMPLE_GAP_S = 0.5
_SAMPLE_TIMEOUT_S = 2
_SAMPLES_KEPT = 2400
# A sample that a request triggers is a little younger than that request.
_SLACK_S = 0.1


class _Sample(NamedTuple):
    at: float
    tokens: float
    request_seconds: float


class TokenRate:
    """A batching engine gives each running request a token at each step, so all of them advance at one rate."""

    def __init__(self, generated: Callable[[], Awaitable[float | None]]) -> None:
        self._generated = generated
        self._running = 0
        self._offset_s = 0.0
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._sampling: asyncio.Task[object] | None = None
        self._sampled_at = 0.0

    def begin(self, *, metered: bool) -> None:
        self._running += 1
        self._offset_s -= (now := time.monotonic())
        if metered and now - self._sampled_at > _SAMPLE_GAP_S:
            self._sampled_at, self._sampling = now, asyncio.create_task(self._sample())

    def end(self) -> None:
        self._running -= 1
        self._offset_s += time.monotonic()

    async def estimate(self, ran_s: float) -> int | None:
        """The tokens of a request that has just ended after `ran_s`."""
        began = time.monotonic() - ran_s
        first = next((each for each in reversed(self._samples) if each.at <= began + _SLACK_S), None)
        first = first or next(iter(self._samples), None)
        last = await self._sample()
        if not first or not last or last.request_seconds <= first.request_seconds:
            return None
        return round(ran_s * (last.tokens - first.tokens) / (last.request_seconds - first.request_seconds))

    async def _sample(self) -> _Sample | None:
        with suppress(TimeoutError, PoolError):
            if (tokens := await within(self._generated(), _SAMPLE_TIMEOUT_S)) is not None:
                now = time.monotonic()
                self._samples.append(_Sample(now, tokens, self._offset_s + self._running * now))
                return self._samples[-1]
        return None
