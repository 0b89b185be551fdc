"""Who sleeps, wakes and yields, and when, on a virtual clock."""

from itertools import pairwise

import pytest

from poold.domain.errors import Code
from poold.domain.models.level import Level
from poold.domain.models.spec import SleepOverrides
from poold.util.units import GIB
from tests.support.simulated.virtual import SLEEP_S, START_S, WAKE_S, VirtualHost

NO_LADDER = {"level1_after_s": 0, "level2_after_s": 0, "unload_after_s": 0}


@pytest.fixture
def make_host():
    hosts = []

    def make(*args, sleep=NO_LADDER, **options):
        hosts.append(VirtualHost(*args, sleep=sleep, **options))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()
        assert host.violations == []


def started(host, **sizes):
    for alias, size in sizes.items():
        host.add(alias, **size) if isinstance(size, dict) else host.add(alias, size)
    host.advance(50 * len(sizes))
    return host


def send_to(host, alias, level):
    return host.loop.create_task(host.supervisor.sleep(host.supervisor.find(alias), level))


def test_small_models_share_a_gpu_awake(make_host):
    host = started(make_host(), a=7, b=7, c=7)
    assert host.use("a", "b", "c") == [0, 0, 0]
    assert set(host.levels().values()) == {"ACTIVE"}


def test_models_that_do_not_fit_together_start_in_turn_and_stay_asleep(make_host):
    host = started(make_host(), a=18, b=18, c=18)
    assert host.levels() == {"a": "SLEEP_1", "b": "SLEEP_1", "c": "ACTIVE"}
    assert host.use("a", "b") == [SLEEP_S + WAKE_S] * 2


def test_a_start_that_nobody_awaits_does_not_interrupt_a_model_in_use(make_host):
    host = started(make_host(), busy=18)
    host.use("busy")
    host.add("newcomer", 18)
    for _ in range(30):
        assert host.use("busy") == [0]
        host.advance(5)
    assert host.levels()["newcomer"] == "UNLOADED"
    host.advance(10 + SLEEP_S + START_S)
    assert host.levels() == {"busy": "SLEEP_1", "newcomer": "ACTIVE"}


def test_a_hundred_requests_cause_one_wake(make_host):
    host = started(make_host(), a=18, b=18)
    host.finish(*(host.request("a") for _ in range(100)))
    assert [what for _, what, name in host.history if name == "a"] == ["start", "sleep", "wake"]


def test_the_ladder_is_walked_at_its_times_and_a_model_can_have_its_own(make_host):
    host = make_host(sleep={"level1_after_s": 100, "level2_after_s": 200, "unload_after_s": 300})
    skipping = SleepOverrides(level1_after_s=0, unload_after_s=0)
    started(host, plain=4)
    started(host, own={"gib": 4, "sleep": skipping}, pinned={"gib": 4, "always_on": True})
    host.finish(host.request("plain"), host.request("own"))
    seen = []
    for wait_s in (95, 15, 105, 100):
        host.advance(wait_s)
        seen.append(tuple(host.levels().values()))
    assert seen == [
        ("ACTIVE", "ACTIVE", "ACTIVE"),
        ("SLEEP_1", "ACTIVE", "ACTIVE"),
        ("SLEEP_2", "SLEEP_2", "ACTIVE"),
        ("UNLOADED", "SLEEP_2", "ACTIVE"),
    ]


def test_a_level_1_sleeper_with_no_room_to_wake_stays_at_level_1(make_host):
    host = make_host(sleep=NO_LADDER | {"level2_after_s": 200})
    started(host, a=18, b={"gib": 18, "sleep": SleepOverrides(level2_after_s=0)})
    host.advance(1000)
    assert host.levels() == {"a": "SLEEP_1", "b": "ACTIVE"}
    asked = host.loop.create_task(host.supervisor.sleep(host.supervisor.find("a"), Level.SLEEP_2))
    assert host.finish(asked) == [Level.SLEEP_1]


def test_victims_go_by_priority_and_then_by_last_use(make_host):
    host = started(make_host(), target=7, old={"gib": 7, "priority": 1}, mid=7, new=7)
    host.use("old", "mid", "new")
    assert host.levels()["target"] == "SLEEP_1"
    host.use("target")
    assert host.levels() == {"target": "ACTIVE", "old": "ACTIVE", "mid": "SLEEP_1", "new": "ACTIVE"}


def test_an_idle_model_goes_before_a_busy_one_whatever_their_priorities(make_host):
    host = started(make_host(), target=10, idle={"gib": 10, "priority": 9}, busy=10)
    host.use("idle", "busy")
    host.request("busy", takes_s=500)
    host.advance(60)
    assert host.use("target") == [SLEEP_S + WAKE_S]
    assert host.levels() == {"target": "ACTIVE", "idle": "SLEEP_1", "busy": "ACTIVE"}


def test_no_victim_is_taken_in_vain(make_host):
    host = started(make_host(), target=16, small=3, large=16)
    host.use("small", "large", "target")
    assert host.levels() == {"target": "ACTIVE", "small": "ACTIVE", "large": "SLEEP_1"}


def test_sleepers_that_no_longer_fit_are_unloaded_the_least_recently_used_first(make_host):
    host = started(make_host(), a=20, b=20, c=20, d=20)
    host.use("a", "b", "c", "d")
    assert host.levels() == {"a": "UNLOADED", "b": "SLEEP_1", "c": "SLEEP_1", "d": "ACTIVE"}


def test_a_model_over_two_gpus_takes_turns_with_those_on_each(make_host):
    host = make_host((24, 24, 24))
    started(host, wide={"gib": 18, "gpus": (0, 1)}, left=18, right={"gib": 18, "gpus": (1, 2)})
    host.use("wide")
    assert host.levels() == {"wide": "ACTIVE", "left": "SLEEP_1", "right": "SLEEP_1"}
    host.use("left", "right")
    assert host.levels() == {"wide": "SLEEP_1", "left": "ACTIVE", "right": "ACTIVE"}


def test_when_host_ram_is_spent_a_victim_goes_to_level_2_or_else_is_unloaded(make_host):
    untrusted = {"gib": 16, "sleep": SleepOverrides(allow_level2=False)}
    host = started(make_host(sleep_ram_gib=20), first=16, second=16, third=untrusted, last=16)
    assert host.levels() == {"first": "SLEEP_1", "second": "SLEEP_2", "third": "UNLOADED", "last": "ACTIVE"}


@pytest.mark.parametrize(("pinned_per_weight", "second"), [(1.1, "SLEEP_1"), (1.9, "SLEEP_2")])
def test_weights_count_twice_against_host_ram_until_they_are_measured(make_host, pinned_per_weight, second):
    host = make_host(sleep_ram_gib=26)
    host.pinned_per_weight = pinned_per_weight
    started(host, first=16, second=16, last=16)
    assert host.levels() == {"first": "SLEEP_1", "second": second, "last": "ACTIVE"}


def test_host_ram_stays_taken_after_a_wake(make_host):
    host = started(make_host(sleep_ram_gib=20), a=16, b=16)
    host.use("a", "b")
    host.use("a")
    assert host.levels() == {"a": "ACTIVE", "b": "SLEEP_2"}


def test_a_busy_model_keeps_its_gpu_for_min_awake_s_then_drains_and_yields(make_host):
    host = started(make_host(), a=18, b=18, c=1)
    host.use("b")
    first = host.request("a", takes_s=6)
    host.advance(SLEEP_S + WAKE_S)
    waiter = host.request("b")
    host.advance(5)
    in_time = host.request("a", takes_s=8)
    host.advance(5.5)
    too_late = host.request("a")

    assert host.use("c") == [0]
    assert host.finish(first, in_time, waiter) == [SLEEP_S + WAKE_S, 0, 13 + SLEEP_S + WAKE_S]
    assert host.finish(too_late)[0] > 0


def test_a_model_stops_yielding_when_the_waiter_leaves(make_host):
    host = started(make_host(), b=18, a=18)
    host.request("a", takes_s=500)
    host.advance(20)
    waiter = host.request("b")
    host.advance(1)
    held_back = host.request("a")
    host.advance(2)
    waiter.cancel()
    assert host.finish(held_back) == [2]


def test_nothing_is_evicted_for_a_model_that_only_an_always_on_one_could_make_room_for(make_host):
    host = started(make_host(), big=20, pinned={"gib": 8, "always_on": True}, other=8)
    before = host.levels()
    [error] = host.use("big")
    assert error.code is Code.RESOURCE_INSUFFICIENT
    assert all(part in error.message for part in ("20.0 GiB", "15.5 GiB", "always_on 'pinned'"))
    assert host.levels() == before


def test_memory_that_other_programs_use_is_respected_and_used_again_once_free(make_host):
    host = started(make_host(), a=18, b=10)
    host.set_foreign(0, 8)
    [error] = host.use("a")
    assert "other programs use 8.0 GiB" in error.message
    assert host.levels() == {"a": "SLEEP_1", "b": "ACTIVE"}
    host.set_foreign(0, 0)
    assert host.use("a") == [SLEEP_S + WAKE_S]


def put_to_sleep_after_growing(host, alias, gib):
    engine, instance = host.engines[alias], host.supervisor.instances[alias]
    engine.measured = {0: int(gib * GIB)}
    host.do(lambda: instance.ask(Level.SLEEP_1))
    host.advance(SLEEP_S + 1)
    engine.measured = {}


def test_a_wake_makes_room_for_what_the_engine_took_beyond_its_share(make_host):
    host = started(make_host(), greedy=11, other=11)
    put_to_sleep_after_growing(host, "greedy", 14)
    assert host.use("greedy") == [SLEEP_S + WAKE_S]
    assert host.levels() == {"greedy": "ACTIVE", "other": "SLEEP_1"}
    host.engines["greedy"].measured = {0: 14 * GIB}
    assert host.use("other") == [SLEEP_S + WAKE_S]


def test_an_engine_that_grew_into_the_reserve_still_wakes(make_host):
    host = started(make_host(), greedy=15, pinned={"gib": 8, "always_on": True})
    put_to_sleep_after_growing(host, "greedy", 15.9)
    assert host.use("greedy") == [WAKE_S]


def test_an_always_on_model_that_has_outgrown_its_share_gives_a_quick_refusal(make_host):
    host = started(make_host(), other=15, pinned={"gib": 8, "always_on": True})
    put_to_sleep_after_growing(host, "other", 15)
    host.engines["pinned"].measured = {0: 10 * GIB}
    [error] = host.use("other")
    assert error.code is Code.RESOURCE_INSUFFICIENT
    assert "13.5 GiB is available" in error.message


def test_capacity_is_enforced_and_the_queue_has_a_length_and_a_patience(make_host):
    host = started(make_host(max_queue=2), a={"gib": 4, "capacity": 1})
    running, patient = host.request("a", takes_s=10), host.request("a")
    hasty, surplus = host.request("a", patience_s=3), host.request("a")
    running, patient, hasty, surplus = host.finish(running, patient, hasty, surplus)
    assert (running, patient, hasty.code, surplus.code) == (0, 10, Code.MODEL_NOT_READY, Code.WORKER_BUSY)


def test_restarts_back_off_and_end_at_the_crash_limit_until_a_cool_down_has_passed(make_host):
    host = started(make_host(crash_limit=4, crash_cooldown_s=600), a=4)
    gaps = []
    for _ in range(3):
        crashed_at = host.now()
        host.do(host.engines["a"].crash)
        host.advance(60)
        gaps.append(round(host.history[-1][0] - crashed_at, 1))
    assert [later - earlier for earlier, later in pairwise(gaps)] == [1, 2]

    host.do(host.engines["a"].crash)
    host.advance(590)
    assert host.use("a")[0].code is Code.ENGINE_FAILED
    host.advance(60)
    assert host.use("a") == [0]


def test_crashes_are_forgotten_by_a_model_that_sleeps_between_them(make_host):
    host = started(make_host(crash_limit=2, crash_cooldown_s=600, sleep=NO_LADDER | {"level1_after_s": 100}), a=4)
    for _ in range(3):
        host.advance(700)
        host.do(host.engines["a"].crash)
    host.advance(60)
    assert host.use("a") == [0]


def test_a_wake_waits_for_a_neighbours_sleep_although_both_fit(make_host):
    host = started(make_host((80,)), small=10, large=40)
    host.finish(send_to(host, "large", Level.SLEEP_1))
    send_to(host, "small", Level.SLEEP_1)
    host.advance(1)
    assert host.use("large") == [SLEEP_S - 1 + WAKE_S]


def test_a_victim_serves_on_while_its_sleep_waits_for_a_neighbours_start(make_host):
    host = started(make_host((80,)), restarts=10, old=40, wanted=40, small=5)
    host.finish(send_to(host, "restarts", Level.UNLOADED), send_to(host, "small", Level.SLEEP_1))
    host.use("old")
    host.request("restarts")
    host.advance(1.5)
    waiting = host.request("wanted")
    host.advance(1)

    assert host.use("small", "old") == [WAKE_S, 0]
    assert host.finish(waiting) == [START_S - 1 + SLEEP_S + WAKE_S]


def test_on_a_gpu_that_admits_one_process_even_small_models_are_unloaded_for_each_other(make_host):
    host = started(make_host(single_process=(0,)), a=2, b=2)
    host.use("a", "b", "a")
    assert host.levels() == {"a": "ACTIVE", "b": "UNLOADED"}
    assert "sleep" not in {what for _, what, _ in host.history}
