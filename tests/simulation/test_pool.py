"""Small scenarios whose waits can be worked out on paper. A start takes 47 s, a sleep 3, a wake 1, a request 5."""

import asyncio
import random
from contextlib import closing

import pytest
from attrs import evolve

from poold.config.schema import Config, RouterConfig, SleepConfig, WorkerConfig
from poold.models.spec import ModelSpec
from poold.simulation.baseline import stop_and_start
from poold.simulation.loop import VirtualLoop
from poold.simulation.manager import SimulatedManager
from poold.simulation.outcome import REFUSED, Goal, Run, RunSummary
from poold.simulation.pool import simulate
from poold.simulation.scenario import Arrival, Scenario, models_for
from poold.worker.scheduling.ledger import Ledger

NO_LADDER = SleepConfig(level1_after_s=0, level2_after_s=0, unload_after_s=0, min_awake_s=0)
REMOTE = {"engine": "remote", "url": "https://api.example.com/v1"}


def scenario(*arrivals, sleep=NO_LADDER, worker=None, router=None, share=0.85, **spec):
    config = Config(sleep=sleep, worker=worker or WorkerConfig(), router=router or RouterConfig())
    arrivals = [Arrival(*each) for each in arrivals]
    models = models_for(sorted({each.model for each in arrivals}), config, share, 1)
    models = {name: evolve(model, **spec) for name, model in models.items()}
    return Scenario(arrivals=arrivals, models=models, config=config)


def waits(scenario, gpus=1, run=simulate):
    """The scheduler sets its timers a millisecond late."""
    return pytest.approx(run(scenario, gpus).waits, abs=0.01)


def crowd(models, seconds, gap_s):
    chance = random.Random(1)
    return sorted((chance.uniform(0, seconds), f"m{chance.randrange(models)}") for _ in range(int(seconds / gap_s)))


def test_models_that_fit_together_never_wait():
    assert waits(scenario((0, "a"), (0, "b"), (1, "a")), gpus=2) == [0, 0, 0]
    assert waits(scenario((0, "a"), (0, "b"), (1, "a"), share=0.4)) == [0, 0, 0]


def test_a_swap_takes_a_sleep_and_a_wake():
    assert waits(scenario((0, "b"), (20, "a"), (40, "b"), (41, "b"))) == [0, 4, 4, 3]


def test_a_busy_model_drains_and_its_newcomers_wait_their_turn():
    assert waits(scenario((0, "b"), (1, "a"), (2, "b"))) == [0, 4 + 4, 3 + 4 + 5 + 4]


def test_min_awake_s_holds_the_gpu():
    trace = (0, "b"), (20, "a", 30), (25, "b"), (30, "a")
    assert waits(scenario(*trace, sleep=evolve(NO_LADDER, min_awake_s=10, pause_after_s=0))) == [0, 4, 33, 0]


def test_a_long_request_is_paused_and_the_pause_counts_as_waiting():
    trace = (0, "b"), (20, "a", 30), (25, "b")
    # a wakes at 24, yields at 34 and is paused at 44. b runs from 48 to 53, and a is back at 57.
    assert waits(scenario(*trace, sleep=evolve(NO_LADDER, min_awake_s=10, pause_after_s=10))) == [0, 4 + 13, 23]


def test_the_idle_ladder_deepens_the_wait():
    ladder = SleepConfig(level1_after_s=100, level2_after_s=1000, unload_after_s=5000)
    run = simulate(scenario((0, "a"), (200, "a"), (2000, "a"), (9000, "a"), sleep=ladder), 1)
    assert run.waits == pytest.approx([0, 1, 3, 47])
    assert [at for at in run.starts if at >= 0] == pytest.approx([9000])


def test_without_host_ram_sleep_is_at_level_2():
    trace = scenario((0, "b"), (20, "a"), worker=WorkerConfig(sleep_ram_gib=0))
    assert waits(evolve(trace, prefetches=False)) == [0, 3 + 3]
    # The weights are read while the other model falls asleep.
    assert waits(trace) == [0, 3 + 1]


def test_an_engine_that_cannot_sleep_is_stopped_and_started():
    trace = scenario((0, "b"), (100, "a"), (200, "b"))
    models = {
        name: evolve(spec, engine="llamacpp", fake=False, model_name="org/m") for name, spec in trace.models.items()
    }
    assert waits(evolve(trace, models=models)) == [0, 47, 47]


def test_requests_beyond_capacity_queue_and_beyond_the_queue_are_refused():
    burst = scenario(*[(0, "a")] * 4, capacity=1, worker=WorkerConfig(max_queue=2))
    assert waits(burst) == [0, 5, 10, REFUSED]


def test_a_request_gives_up_after_queue_timeout_s():
    burst = scenario(*[(0, "a")] * 3, (20, "a"), capacity=1, router=RouterConfig(queue_timeout_s=7))
    assert waits(burst) == [0, 5, REFUSED, 0]


def test_a_lasting_overload_brings_a_second_replica():
    steady = [(3 * n, "a") for n in range(200)]
    alone, helped = (simulate(scenario(*steady, capacity=1, max_replicas=most), 2) for most in (1, 2))
    assert alone.waits[-1] == pytest.approx(2 * 199)
    assert helped.waits[-1] == 0


def test_a_model_without_replicas_starts_on_demand():
    run = simulate(scenario((0, "a"), (10, "a"), (60, "a"), min_replicas=0), 1)
    assert run.waits == pytest.approx([47, 37, 0], abs=0.01) and len(run.found_cold) == 2


def test_a_model_that_fits_nowhere_is_refused():
    assert waits(scenario((0, "a"), tensor_parallel_size=2)) == [REFUSED]


def test_a_model_over_two_gpus_displaces_on_both():
    assert waits(scenario((0, "b"), (20, "a"), tensor_parallel_size=2), gpus=2) == [0, 4]


def test_planning_each_gpu_alone_changes_nothing():
    trace = crowd(models=10, seconds=600, gap_s=4)
    apart = scenario(*trace)
    unused = evolve(apart.models["m0"], alias="wide", tensor_parallel_size=2, min_replicas=0)
    together = evolve(apart, models=apart.models | {"wide": unused})
    assert waits(apart, gpus=3) == simulate(together, 3).waits


def with_fallback(*arrivals, fallback, worker=None, **spec):
    models = {"a": ModelSpec(alias="a", fake=True, fallbacks=("b",), **spec), "b": ModelSpec(alias="b", **fallback)}
    config = Config(sleep=NO_LADDER, worker=worker or WorkerConfig(), models=models)
    models = models_for({name for _, name in arrivals}, config, 0.85, 1)
    return Scenario(arrivals=[Arrival(*each) for each in arrivals], models=models, config=config)


@pytest.mark.parametrize("fallback", [{"fake": True}, REMOTE])
def test_what_a_full_queue_refuses_goes_to_the_fallback(fallback):
    trace = with_fallback(*[(0, "a")] * 3, fallback=fallback, capacity=1, worker=WorkerConfig(max_queue=1))
    run = simulate(trace, 2)
    assert (run.waits, run.fell_back) == ([0, 5, 0], [0])


def test_requests_spill_to_a_remote_model_while_their_own_starts():
    run = simulate(with_fallback((0, "a"), (20, "a"), (60, "a"), fallback=REMOTE, min_replicas=0, spill_after_s=2), 1)
    assert (run.waits, run.fell_back) == (pytest.approx([2, 2, 0], abs=0.01), [0, 20])


def test_a_model_that_fits_nowhere_is_served_by_its_fallback():
    assert waits(with_fallback((0, "a"), fallback={"fake": True}, tensor_parallel_size=2)) == [0]


@pytest.mark.parametrize("run", [simulate, stop_and_start])
def test_a_remote_model_takes_no_gpu(run):
    assert waits(with_fallback((0, "b"), (0, "b"), (1, "a"), (2, "b"), fallback=REMOTE), run=run) == [0] * 4


@pytest.mark.parametrize("named", [{"aliases": ("chat",)}, {"loras": {"chat": "org/adapter"}}])
def test_an_alias_or_an_adapter_leads_to_its_model(named):
    assert waits(with_fallback((0, "chat"), (0, "a"), fallback=REMOTE, capacity=1, **named)) == [0, 5]


def test_the_engines_notice_a_sleep_that_overlaps_a_wake_or_a_start(monkeypatch):
    trace = scenario(*crowd(models=5, seconds=300, gap_s=3), share=0.4)
    assert len(simulate(trace, 1).wakes) > 20
    monkeypatch.setattr(Ledger, "obstacles", lambda *_: [])
    with pytest.raises(RuntimeError, match=r"a sleep of m\d overlapped a (wake|start)|overlapped a sleep"):
        simulate(trace, 1)


def test_a_run_is_repeatable():
    trace = scenario(*crowd(models=8, seconds=300, gap_s=1), max_replicas=3, router=RouterConfig(queue_timeout_s=15))
    first = simulate(trace, 3)
    assert REFUSED in first.waits and first == simulate(trace, 3)


def test_the_clock_still_moves_after_months():
    async def wait():
        for seconds in (300 * 86_400, 0.1, 1e-9):
            await asyncio.sleep(seconds)

    with closing(VirtualLoop()) as loop:
        loop.run_until_complete(wait())
        assert loop.time() == pytest.approx(300 * 86_400 + 0.1, abs=1e-3)


def test_spare_sleeping_copies_shorten_the_waits():
    trace = crowd(models=16, seconds=2400, gap_s=3)
    scenarios = [scenario(*trace, max_replicas=most) for most in (1, None)]
    alone, spared = (RunSummary.of(8, each.arrivals, simulate(each, 8), Goal(from_s=1200)) for each in scenarios)
    assert alone.on_time_percent < 97 < spared.on_time_percent


def test_a_pool_with_room_for_everything_gets_no_spares():
    trace = scenario(*crowd(models=4, seconds=300, gap_s=2), max_replicas=None)
    assert not simulate(trace, 4).spares and simulate(trace, 2).spares


def test_a_closed_manager_places_nothing_that_was_due():
    async def close_at_once():
        manager = SimulatedManager(scenario((0, "a")), 1, Run([]))
        await manager.close()
        await asyncio.sleep(100)
        assert not manager.hosts["host-1"].report().instances and len(asyncio.all_tasks()) == 1

    with closing(VirtualLoop()) as loop:
        loop.run_until_complete(close_at_once())


def test_the_baseline_stops_the_least_recently_used():
    trace = scenario((0, "a"), (1, "b"), (10, "a"), (11, "b"), (12, "a"), (20, "c"), (30, "a"), (40, "c"), (99, "b"))
    assert waits(trace, gpus=2, run=stop_and_start) == [0, 0, 0, 0, 0, 47, 0, 27, 47]


def test_the_baseline_lets_requests_finish():
    assert waits(scenario((0, "a"), (0, "a"), (1, "b")), run=stop_and_start) == [0, 0, 4 + 47]
