"""Virtual time: it jumps from one event to the next."""

import heapq
from collections import deque
from collections.abc import Callable
from itertools import count

Action = Callable[[], object]


class Clock:
    def __init__(self) -> None:
        self.time = 0.0
        self._soon: deque[Action] = deque()
        self._timers: list[tuple[float, int, Action]] = []
        self._order = count()

    def now(self) -> float:
        return self.time

    def soon(self, action: Action) -> None:
        """After the present action, and before any time passes."""
        self._soon.append(action)

    def at(self, moment: float, action: Action) -> None:
        heapq.heappush(self._timers, (moment, next(self._order), action))

    def after(self, delay_s: float, action: Action) -> None:
        self.at(self.time + delay_s, action)

    def every(self, interval_s: float, action: Action) -> None:
        def repeat() -> None:
            action()
            self.after(interval_s, repeat)

        self.after(interval_s, repeat)

    def run_until(self, moment: float) -> None:
        soon, timers = self._soon, self._timers
        while True:
            while soon:
                soon.popleft()()
            if not timers or timers[0][0] > moment:
                break
            self.time, _, action = heapq.heappop(timers)
            action()
        self.time = moment
