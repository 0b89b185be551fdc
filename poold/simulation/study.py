"""Runs a scenario on pools of several sizes, with poold and with the baseline."""

import math
from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from poold.simulation.baseline import stop_and_start
from poold.simulation.outcome import Goal, Run, RunSummary
from poold.simulation.pool import simulate
from poold.simulation.scenario import Scenario
from poold.simulation.tables import TraceError

POOLD = "poold"
BASELINE = "stop and start"

# Pools that are far too small take the longest to simulate, so the search goes down from large ones in short steps.
_STEP = 0.75


@frozen
class Curve:
    name: str
    outcomes: list[RunSummary]
    """The smallest pool first."""

    @property
    def fewest(self) -> int | None:
        """The smallest pool that meets the goal, as do all larger ones that were tried."""
        failed = max((each.gpus for each in self.outcomes if not each.meets_goal), default=0)
        return min((each.gpus for each in self.outcomes if each.gpus > failed), default=None)


@frozen
class Study:
    scenario: Scenario
    goal: Goal
    poold: Curve
    baseline: Curve

    @property
    def dedicated_gpus(self) -> int:
        """With GPUs of its own for each model."""
        return _gpus_for(self.scenario, replicas=False)


def study(
    scenario: Scenario, goal: Goal, sizes: Sequence[int] = (), tell: Callable[[str, RunSummary], None] = lambda *_: None
) -> Study:
    """Without `sizes`, it looks for the fewest GPUs. Raises `PoolError` for a model that fits on no host."""
    for spec in scenario.models.values():
        scenario.allocation_of(spec)
    length_s = scenario.arrivals[-1].at
    scenario = evolve(scenario, arrivals=[each for each in scenario.arrivals if each.at < goal.until_s])
    if not any(goal.counts(each.at) for each in scenario.arrivals):
        raise TraceError(f"No request falls into the hours asked for. The last one is at hour {length_s / 3600:.2f}.")
    most = max(_gpus_for(scenario, replicas=True), 1)

    def curve(name: str, run: Callable[[Scenario, int], Run], first: int, given: Sequence[int]) -> Curve:
        outcomes: dict[int, RunSummary] = {}

        def meets_goal(gpus: int) -> bool:
            outcomes[gpus] = RunSummary.of(gpus, scenario.arrivals, run(scenario, gpus), goal)
            tell(name, outcomes[gpus])
            return outcomes[gpus].meets_goal

        for gpus in given:
            meets_goal(gpus)
        if not given:
            search(meets_goal, first, most)
        return Curve(name, [outcomes[gpus] for gpus in sorted(outcomes)])

    baseline = curve(BASELINE, stop_and_start, max(_gpus_for(scenario, replicas=False), 1), ())
    first = max(int((baseline.fewest or most) * _STEP), 1)
    return Study(scenario, goal, curve(POOLD, simulate, first, sorted(set(sizes), reverse=True)), baseline)


def search(meets_goal: Callable[[int], bool], first: int, most: int) -> None:
    """Try sizes until one that meets the goal is next to one that does not, or `most` has failed."""
    too_few, enough, gpus = 0, most + 1, first
    while enough - too_few > 1:
        if meets_goal(gpus):
            enough = gpus
        else:
            too_few = gpus
        if enough > most:
            gpus = min(too_few * 2, most)
        else:
            gpus = (too_few + enough) // 2 if too_few else math.floor(enough * _STEP)


def _gpus_for(scenario: Scenario, *, replicas: bool) -> int:
    specs = {spec.alias: spec for spec in scenario.models.values() if not spec.rules.is_remote}.values()
    return sum(spec.fewest_gpus * (spec.most_replicas if replicas else 1) for spec in specs)
