"""The results of a simulated run."""

import math
from collections import Counter
from collections.abc import Sequence

from attrs import define, field, frozen

from poold.simulation.scenario import Arrival

REFUSED = math.inf
"""The wait of a request that got no answer."""


@frozen(kw_only=True)
class Goal:
    percent: float = 99
    wait_s: float = 10
    from_s: float = 0
    """Earlier requests are served, but not counted."""
    until_s: float = math.inf

    def counts(self, moment: float) -> bool:
        return self.from_s <= moment < self.until_s

    def misses_allowed(self, requests: int) -> int:
        return math.floor(requests * (100 - self.percent) / 100 + 1e-9)

    def is_late(self, wait_s: float) -> bool:
        # Sums of floats must not turn a wait of exactly the limit into a miss.
        return wait_s > self.wait_s + 1e-6


@define
class Run:
    waits: list[float]
    """One for each arrival, from then until an engine took it."""
    starts: list[float] = field(factory=list)
    """The moments of cold starts."""
    wakes: list[float] = field(factory=list)
    fell_back: list[float] = field(factory=list)
    """The arrival times of the requests that a fallback served."""
    found_cold: list[float] = field(factory=list)
    """The arrival times of the requests that waited for their engine's cold start."""
    spares: list[str] = field(factory=list)
    """The model of each spare that was placed."""
    faults: list[str] = field(factory=list)
    """What would have gone wrong in a real pool. It makes the run void."""


@frozen(kw_only=True)
class RunSummary:
    gpus: int
    requests: int
    refused: int
    fell_back: int
    on_time_percent: float
    meets_goal: bool
    median_s: float
    p95_s: float
    goal_percentile_s: float
    longest_s: float
    cold_starts: int
    found_cold: int
    wakes: int
    most_late: dict[str, int]
    """The models with the most late requests."""

    @classmethod
    def of(cls, gpus: int, arrivals: Sequence[Arrival], run: Run, goal: Goal) -> "RunSummary":
        counted = [(wait, each.model) for each, wait in zip(arrivals, run.waits, strict=True) if goal.counts(each.at)]
        waits = sorted(wait for wait, _ in counted)
        late = Counter(model for wait, model in counted if goal.is_late(wait))

        def percentile(percent: float) -> float:
            return round(waits[-1 - min(Goal(percent=percent).misses_allowed(len(waits)), len(waits) - 1)], 3)

        return cls(
            gpus=gpus,
            requests=len(waits),
            refused=waits.count(REFUSED),
            fell_back=sum(map(goal.counts, run.fell_back)),
            on_time_percent=100 - 100 * late.total() / len(waits),
            meets_goal=late.total() <= goal.misses_allowed(len(waits)),
            median_s=percentile(50),
            p95_s=percentile(95),
            goal_percentile_s=percentile(goal.percent),
            longest_s=percentile(100),
            cold_starts=sum(map(goal.counts, run.starts)),
            found_cold=sum(map(goal.counts, run.found_cold)),
            wakes=sum(map(goal.counts, run.wakes)),
            most_late=dict(late.most_common(5)),
        )
