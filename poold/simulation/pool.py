"""Runs a scenario on a pool of simulated hosts."""

from poold.simulation.clock import Clock
from poold.simulation.manager import SimulatedManager
from poold.simulation.outcome import REFUSED, Run
from poold.simulation.router import SimulatedRouter
from poold.simulation.scenario import Scenario

_LONGEST_WARMING_S = 86_400


def simulate(scenario: Scenario, gpus: int) -> Run:
    """The pool starts warm: each model has been placed, and has started once, before the trace begins."""
    clock, run = Clock(), Run([REFUSED] * len(scenario.arrivals))
    manager = SimulatedManager(scenario, gpus, clock, run)
    router = SimulatedRouter(scenario, manager, clock, run)
    clock.run_until(0)
    while manager.is_starting and clock.time < _LONGEST_WARMING_S:
        clock.run_until(clock.time + max(scenario.timings.start_s / 4, 0.25))
    began = clock.time
    for number, arrival in enumerate(scenario.arrivals):
        clock.run_until(began + arrival.at)
        router.arrive(number)
    clock.run_until(clock.time)
    while router.has_waiters:
        clock.run_until(clock.time + 1)
    return Run(run.waits, [at - began for at in run.starts], [at - began for at in run.wakes])
