"""An instance's statistics. Recent requests weigh more than old ones."""

import math

_DECAY_S = 1800
_AVERAGE_OVER = 100


class DecayingSum:
    """A sum whose terms decay exponentially."""

    def __init__(self) -> None:
        self._value = 0.0
        self._at = 0.0

    def value(self, now: float) -> float:
        return self._value * math.exp(min(self._at - now, 0) / _DECAY_S)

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


class Stats:
    def __init__(self) -> None:
        self.ttft = Timing()
        self.e2e = Timing()
        self.collisions = DecayingSum()
        self.turn_waits_s = DecayingSum()
        """How long its requests have waited for neighbours in use to leave the GPU."""
        self._busy_s = DecayingSum()
        self._busy_since: float | None = None

    def mark_busy(self, now: float) -> None:
        if self._busy_since is None:
            self._busy_since = now

    def mark_idle(self, now: float) -> None:
        self._busy_s.add(self._current_busy_s(now), now)
        self._busy_since = None

    def busy_share(self, now: float) -> float:
        return min((self._busy_s.value(now) + self._current_busy_s(now)) / _DECAY_S, 1)

    def _current_busy_s(self, now: float) -> float:
        return 0 if self._busy_since is None else now - self._busy_since
