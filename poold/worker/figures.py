"""An instance's running figures. Recent requests weigh more than old ones."""

import math

_MEMORY_S = 1800
_AVERAGE_OVER = 100


class Fading:
    """A sum whose terms fade away."""

    def __init__(self) -> None:
        self._value = 0.0
        self._at = 0.0

    def value(self, now: float) -> float:
        return self._value * math.exp(min(self._at - now, 0) / _MEMORY_S)

    def add(self, amount: float, now: float) -> None:
        self._value, self._at = self.value(now) + amount, now


class Timing:
    def __init__(self) -> None:
        self.last: float | None = None
        self.average: float | None = None
        self._count = 0

    def add(self, seconds: float) -> None:
        if self._count < _AVERAGE_OVER:
            self._count += 1
        average = self.average or 0.0
        self.last, self.average = seconds, average + (seconds - average) / self._count


class Figures:
    def __init__(self) -> None:
        self.ttft = Timing()
        self.e2e = Timing()
        self.collisions = Fading()
        self._busy_s = Fading()
        self._busy_since: float | None = None

    def fell_busy(self, now: float) -> None:
        if self._busy_since is None:
            self._busy_since = now

    def fell_idle(self, now: float) -> None:
        self._busy_s.add(self._spell(now), now)
        self._busy_since = None

    def busy_share(self, now: float) -> float:
        return min((self._busy_s.value(now) + self._spell(now)) / _MEMORY_S, 1)

    def _spell(self, now: float) -> float:
        return 0 if self._busy_since is None else now - self._busy_since
