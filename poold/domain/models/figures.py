"""What one version of a model has done with its requests, and how sure a difference between two versions is."""

import math
from collections import Counter

from attrs import define, field

Histogram = dict[str, int]
"""Counts by value, rounded to two digits. So any number of routers can add theirs up, in bounded room."""

MEASURES = ("wait_s", "ttft_s", "duration_s", "tokens_per_s", "reply_tokens")
_FEWEST_TO_COMPARE = 5
_FEWEST_FAILURES = 5
_LEAST_EXCESS = 0.05
# This is asked again after every report, so it must be far stricter than for a single look.
_BEYOND_DOUBT = 0.999


@define
class Figures:
    requests: int = 0
    failed: int = 0
    cost: float = 0
    measured: dict[str, Histogram] = field(factory=dict)
    """By measure, of the requests that have succeeded."""

    @staticmethod
    def of_success(cost: float, **values: float | None) -> "Figures":
        return Figures(1, 0, cost, {name: {f"{round(x, 3):.2g}": 1} for name, x in values.items() if x is not None})

    @property
    def outcomes(self) -> Histogram:
        return {"0": self.requests - self.failed, "1": self.failed}

    def add(self, other: "Figures") -> "Figures":
        self.requests += other.requests
        self.failed += other.failed
        self.cost += other.cost
        for measure, counts in other.measured.items():
            own = self.measured.setdefault(measure, {})
            for value, count in counts.items():
                own[value] = own.get(value, 0) + count
        return self

    def clearly_fails_beside(self, other: "Figures") -> bool:
        if self.failed < _FEWEST_FAILURES or not other.requests:
            return False
        excess = self.failed / self.requests - other.failed / other.requests
        return excess >= _LEAST_EXCESS and (confidence(self.outcomes, other.outcomes) or 0) >= _BEYOND_DOUBT


def quantile(counts: Histogram, share: float) -> float | None:
    left = share * sum(counts.values())
    for value in sorted(counts, key=float):
        if (left := left - counts[value]) <= 0:
            return float(value)
    return None


def confidence(one: Histogram, other: Histogram) -> float | None:
    """One minus the two-sided p-value of the Mann-Whitney test, which a few huge values do not sway.

    It is None while there are too few values.
    """
    ones, others = sum(one.values()), sum(other.values())
    if min(ones, others) < _FEWEST_TO_COMPARE:
        return None
    both, total = Counter(one) + Counter(other), ones + others
    wins, below = 0.0, 0
    for value in sorted(both, key=float):
        wins += one.get(value, 0) * (below + other.get(value, 0) / 2)
        below += other.get(value, 0)
    ties = sum(count**3 - count for count in both.values()) / (total * (total - 1))
    variance = ones * others * (total + 1 - ties) / 12
    # With rare events, a single one must not pass for a difference. So half of one request's weight is taken off.
    distance = abs(wins - ones * others / 2) - total / 4
    return math.erf(distance / math.sqrt(2 * variance)) if distance > 0 and variance > 0 else 0
