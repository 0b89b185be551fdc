"""Makes a token cheaper as the load rises.

Most of a token's cost is one read and one write. So under load a fast stream is left unread for a moment after each
read, and the kernel gathers its tokens, which then share both calls.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import lru_cache

LONGEST_HOLD_S = 0.047
# In chunks a second, over all streams. Between these two rates, the hold grows from nothing to the longest.
_QUIET_RATE, _FULL_RATE = 5000, 60_000
_RATE_WINDOW_S = 0.1
# Streams that are due within this time are released together, which saves wake-ups.
_SLACK_S = 0.003


class Pacer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._hold_s = 0.0
        self._chunks, self._counted_since = 0, loop.time()
        self._held: deque[tuple[float, Callable[[], None]]] = deque()

    def holds(self, chunks: int, gap_s: float, now: float, release: Callable[[], None]) -> bool:
        """Count a read of a stream, `gap_s` after its last. If this returns True, stop reading until `release`."""
        self._chunks += chunks
        if (elapsed_s := now - self._counted_since) >= _RATE_WINDOW_S:
            load = (self._chunks / elapsed_s - _QUIET_RATE) / (_FULL_RATE - _QUIET_RATE)
            self._hold_s = min(max(load, 0), 1) * LONGEST_HOLD_S
            self._chunks, self._counted_since = 0, now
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


pacer_of = lru_cache(maxsize=1)(Pacer)
"""All streams of a process share one, since they share its core."""
