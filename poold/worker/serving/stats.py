"""An instance's statistics. Recent requests weigh more than old ones."""

import math

_DECAY_S = 1800
_AVERAGE_OVER = 100
# A shorter gap between requests is no pause, and a longer one may leave a neighbour the time for a start.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 10, 60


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
        self.in_use_for_s: float = _SHORTEST_PAUSE_S
        """A model that has come back after a pause is likely to do so again, until twice that time has passed."""
        self._idle_since = -math.inf
        self._busy_s = DecayingSum()
        self._busy_since: float | None = None

    def mark_busy(self, now: float) -> None:
        if self._busy_since is None:
            self._busy_since = now
            if (pause_s := now - self._idle_since) >= _SHORTEST_PAUSE_S:
                self.in_use_for_s = 2 * pause_s if pause_s < _LONGEST_PAUSE_S else _SHORTEST_PAUSE_S

    def mark_idle(self, now: float) -> None:
        if self._busy_since is not None:
            self._busy_s.add(now - self._busy_since, now)
            self._busy_since, self._idle_since = None, now

    def busy_share(self, now: float) -> float:
        current_s = 0 if self._busy_since is None else now - self._busy_since
        return min((self._busy_s.value(now) + current_s) / _DECAY_S, 1)
