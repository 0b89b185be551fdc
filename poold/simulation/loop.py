"""An event loop on a virtual clock. It does no I/O."""

import asyncio
import math
import selectors
import time

INSTANT_S = 1e-6
"""A timer this short fires once all that is due at present has run."""

_RESOLUTION_S = time.get_clock_info("monotonic").resolution


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        assert timeout is not None, "nothing is left that could ever happen"
        self.now += timeout
        if self.now + _RESOLUTION_S == self.now:
            # The loop runs the timers before this sum, and after some months a float is too coarse for that.
            self.now = math.nextafter(self.now, math.inf)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Where it would wait for a timer, it moves its clock instead."""

    def __init__(self) -> None:
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now
