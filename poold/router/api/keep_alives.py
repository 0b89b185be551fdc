"""Sends keep-alives on silent streams, so that no proxy or client takes a wait for a dead connection."""

import asyncio
from collections.abc import Callable

from poold.net.server.reply import Reply

_LONGEST_GAP_S = 15
_LONGEST_TICK_S = 1


class KeepAlives:
    """One timer serves all streams, so that a token costs no more than a flag."""

    def __init__(self, after_s: Callable[[], float]) -> None:
        self._after_s = after_s
        self._due: dict[Reply, float] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, reply: Reply) -> None:
        if after_s := self._after_s():
            self._due[reply] = self._loop.time() + after_s
            if self._timer is None:
                self._timer = self._loop.call_later(_tick_s(after_s), self._tick)

    def unwatch(self, reply: Reply) -> None:
        self._due.pop(reply, None)

    def _tick(self) -> None:
        now, after_s, self._timer = self._loop.time(), self._after_s(), None
        if not (after_s and self._due):
            return
        tick_s = _tick_s(after_s)
        self._timer = self._loop.call_later(tick_s, self._tick)
        # A write is noticed up to a tick late, and so is a deadline. Both gaps allow for that.
        for reply, due in self._due.items():
            if reply.wrote:
                self._due[reply] = now + after_s - tick_s
            elif due <= now:
                reply.keep_alive()
                self._due[reply] = now + min(after_s, _LONGEST_GAP_S) - 2 * tick_s
            reply.wrote = False


def _tick_s(after_s: float) -> float:
    return min(after_s / 8, _LONGEST_TICK_S)
