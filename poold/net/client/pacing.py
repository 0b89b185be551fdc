"""Makes a token cheaper as the load rises.

Most of a token's cost is one read and one write. So under load a fast stream is left unread for a moment after each
read, and the kernel gathers its tokens, which then share both calls.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache

HOLD_S, LONGEST_HOLD_S = 0.047, 0.07
# In chunks a second, over all streams. Between these two rates, the hold grows from nothing to HOLD_S.
_QUIET_RATE, _FULL_RATE = 5000, 60_000
# Between these shares of a core it grows on to the longest, since a core that is full delays tokens far more.
_BUSY, _VERY_BUSY = 0.5, 0.7
_RATE_WINDOW_S = 0.1
# Streams that are due within this time are released together, which saves wake-ups.
_SLACK_S = 0.003


class Pacer:
    def __init__(self, loop: asyncio.AbstractEventLoop, cpu_time: Callable[[], float] = time.thread_time) -> None:
        self._loop = loop
        self._cpu_time = cpu_time
        self._hold_s = 0.0
        self._chunks, self._counted_since, self._cpu_s = 0, loop.time(), cpu_time()
        self._held: deque[tuple[float, Callable[[], None]]] = deque()

    def holds(self, chunks: int, gap_s: float, now: float, release: Callable[[], None]) -> bool:
        """Count a read of a stream, `gap_s` after its last. If this returns True, stop reading until `release`."""
        self._chunks += chunks
        if (elapsed_s := now - self._counted_since) >= _RATE_WINDOW_S:
            cpu_s = self._cpu_time()
            self._hold_s = _hold_for(self._chunks / elapsed_s, (cpu_s - self._cpu_s) / elapsed_s)
            self._chunks, self._counted_since, self._cpu_s = 0, now, cpu_s
        # It takes two chunks in a hold to save anything. So a stream that a worker has paced is not held again.
        if 2 * gap_s >= chunks * self._hold_s:
            return False
        if not self._held:
            self._loop.call_later(self._hold_s, self._release_due)
        self._held.append((now + self._hold_s, release))
        return True

    def _release_due(self) -> None:
        held, soon = self._held, self._loop.time() + _SLACK_S
        while held and held[0][0] <= soon:
            held.popleft()[1]()
        if held:
            self._loop.call_at(held[0][0], self._release_due)


def _hold_for(rate: float, busy: float) -> float:
    full_s = HOLD_S + (LONGEST_HOLD_S - HOLD_S) * _way_between(_BUSY, _VERY_BUSY, busy)
    return full_s * _way_between(_QUIET_RATE, _FULL_RATE, rate)


def _way_between(low: float, high: float, value: float) -> float:
    return min(max((value - low) / (high - low), 0), 1)


pacer_of = lru_cache(maxsize=1)(Pacer)
"""All streams of a process share one, since they share its core."""
