"""Pauses, overlapping starts and priorities, on the virtual clock."""

import asyncio
from unittest.mock import AsyncMock, patch

import pytest
from attrs import evolve

from poold.domain.errors import Code
from poold.domain.models.level import Level
from tests.support.simulated.virtual import SLEEP_S, START_S, STOP_S, WAKE_S, VirtualHost

SWAP_S = SLEEP_S + WAKE_S
NO_LADDER = {"level1_after_s": 0, "level2_after_s": 0, "unload_after_s": 0}
MIN_AWAKE_S = PAUSE_AFTER_S = 10
HOLD_S = 30


@pytest.fixture
def host_with():
    hosts = []

    def make(*, sleep=None, worker=None, **models):
        """Each model has started once, and the first is awake. All have been idle for long."""
        hosts.append(host := VirtualHost(sleep=NO_LADDER | (sleep or {}), **(worker or {})))
        for alias, shape in models.items():
            host.add(alias, **(shape if isinstance(shape, dict) else {"gib": shape}))
        host.advance(1000)
        host.use(next(iter(models)))
        host.advance(1000)
        return host

    yield make
    for host in hosts:
        host.close()
        assert host.violations == []


def put(host, alias, level):
    host.finish(host.loop.create_task(host.supervisor.sleep(host.supervisor.find(alias), level)))


def waited(host, task):
    return round(host.finish(task)[0])


def stories(host):
    return [event.message for event in host.events.after(0)]


def test_an_endless_generation_is_paused_and_ends_whole(host_with):
    host = host_with(a=18, b=18)
    endless = host.request("a", 600)

    assert waited(host, host.request("b")) == PAUSE_AFTER_S + SWAP_S

    assert "slept a on host GPU 0 to wake b; it had its turn (level 1, 3.0 s, 1 request paused)" in stories(host)
    assert waited(host, endless) == SWAP_S + 1 + SWAP_S


def test_two_endless_generations_take_turns_and_a_third_model_gets_its_own(host_with):
    host = host_with(a=18, b=18, c=18)
    both = host.request("a", 600), host.request("b", 600)
    host.advance(200)

    assert waited(host, host.request("c")) <= 2 * (MIN_AWAKE_S + PAUSE_AFTER_S + SWAP_S) + SWAP_S
    assert all(600 < each < 900 for each in host.finish(*both))


def test_a_paused_model_does_not_go_down_the_ladder_and_is_not_unloaded_when_stopped(host_with):
    host = host_with(a=18, b=18, sleep={"min_awake_s": 500, "unload_after_s": 5000, "level2_after_s": 2500})
    paused, other = host.request("a", 100), host.request("b", 400)
    host.advance(50)
    assert host.do(host.supervisor.reports)["a"].paused_requests == 1

    host.do(host.supervisor.find("a").retire)

    assert [type(each) for each in host.finish(paused, other)] == [float, float]
    host.advance(10)
    assert list(host.levels()) == ["b"]


def test_level_2_is_used_for_a_pause_only_after_a_correct_wake_from_it(host_with):
    host = host_with(a=18, worker={"sleep_ram_gib": 0})
    host.add("b", 18).record.wanted = False
    long = host.request("a", 100)
    assert waited(host, host.request("b")) == 100 + SLEEP_S + START_S
    host.finish(long)

    host.use("a")
    host.advance(100)
    long = host.request("a", 100)

    assert waited(host, host.request("b")) == PAUSE_AFTER_S + SWAP_S
    assert waited(host, long) > 0


@pytest.mark.parametrize(("can_pause", "pause_after_s"), [(False, PAUSE_AFTER_S), (True, 0)])
def test_a_model_that_cannot_pause_serves_on_until_its_long_request_ends(
    monkeypatch, host_with, can_pause, pause_after_s
):
    monkeypatch.setattr("tests.support.simulated.virtual.Engine.can_pause", can_pause)
    host = host_with(a=18, b=18, sleep={"pause_after_s": pause_after_s})
    long, waiter = host.request("a", 300), host.request("b")
    host.advance(pause_after_s + 1)

    assert host.use("a", "a") == [0, 0]
    host.advance(280)
    last = host.request("a", 20)
    host.finish(long)
    too_late = host.request("a")

    assert waited(host, last) == 0
    assert waited(host, waiter) < 300 + 20 + SWAP_S
    assert waited(host, too_late) > 0


def test_a_model_that_needs_a_paused_ones_residue_is_not_starved(host_with):
    host = host_with(a=18, b=18, whole=23)
    host.use("b", "a")
    load = {"a": [], "b": []}
    waiter = None
    for step in range(200):
        for alias, running in load.items():
            if sum(not each.done() for each in running) < 2:
                running.append(host.request(alias, 50))
        waiter = waiter or (step == 20 and host.request("whole"))
        host.advance(5)
    assert waiter.done() and waiter.result() < 400


def test_paused_requests_fail_clearly_when_another_program_takes_their_room(host_with):
    host = host_with(a=20, b=10, sleep={"min_awake_s": 100})
    paused, other = host.request("a", 100), host.request("b", 50)
    host.advance(20)
    host.set_foreign(0, 8)
    error, _ = host.finish(paused, other)
    assert error.code is Code.RESOURCE_INSUFFICIENT


def test_a_start_that_nobody_waits_for_gives_way_to_a_wake(host_with):
    host = host_with(sleeper=8)
    put(host, "sleeper", Level.SLEEP_1)
    host.add("new", 8)
    host.advance(5)

    assert host.use("sleeper") == [STOP_S + WAKE_S]

    assert host.do(host.supervisor.reports)["new"].status == "STARTING"
    host.advance(2 * START_S)
    assert host.levels() == {"sleeper": "ACTIVE", "new": "ACTIVE"}
    assert host.supervisor.find("new").record.failures.crashes == 0
    assert "unloaded new on host GPU 0 to wake sleeper; its start gave way (2.0 s)" in stories(host)


async def keep_planning(host):
    for _ in range(50):
        host.supervisor.scheduler.kick()
        await asyncio.sleep(0)


@pytest.mark.parametrize("loop_turns", range(16))
def test_a_start_gives_way_however_soon_after_its_grant(host_with, loop_turns):
    host = host_with(sleeper=18, new=18)
    put(host, "sleeper", Level.SLEEP_1)
    put(host, "new", Level.UNLOADED)
    # A later start does not measure the GPU, so a wake may overlap its end.
    new = host.supervisor.find("new")
    measured = evolve(new.record.assignment, allocation=evolve(new.record.assignment.allocation, cache_bytes=1))
    with patch.object(host.engines["new"], "prepare", AsyncMock(return_value=measured)):
        host.do(new.want)
        # On a busy host, other events run the planner all the time.
        host.loop.create_task(keep_planning(host))
        for _ in range(loop_turns):
            host.loop.stop()
            host.loop.run_forever()
        host.use("sleeper")
    host.advance(1000)
    assert host.violations == []


def test_a_start_that_keeps_giving_way_is_tried_less_and_less(host_with):
    host = host_with(chat=18)
    host.add("new", 18)
    waits = []
    for _ in range(100):
        waits += host.use("chat")
        host.advance(30)
    assert sum(each > 0 for each in waits) < 10


def test_a_start_with_a_known_cache_overlaps_a_wake_and_one_without_does_not(host_with):
    host = host_with(sleeper=8, known=8)
    put(host, "sleeper", Level.SLEEP_1)
    put(host, "known", Level.UNLOADED)
    start = host.request("known")
    host.advance(5)
    assert host.use("sleeper") == [WAKE_S]
    assert host.finish(start) == [START_S + 0.5]

    put(host, "sleeper", Level.SLEEP_1)
    host.add("unknown", 4)
    start = host.request("unknown")
    host.advance(5)
    assert host.use("sleeper") == [START_S + 0.5 - 5 + WAKE_S]
    host.finish(start)


def test_a_wake_does_not_count_on_memory_that_is_still_being_freed(host_with):
    host = host_with(a=18, b=18)
    host.do(lambda: host.supervisor.find("a").ask(Level.SLEEP_1))
    assert host.use("b") == [SWAP_S]


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_model_that_crashes_while_loading_gets_a_small_share_of_the_gpu(host_with, is_asked_for):
    host = host_with(good=18, worker={"crash_limit": 1000})
    host.add("broken", 18)
    host.engines["broken"].fails_to_start = True
    request = is_asked_for and host.request("broken", patience_s=1e6)
    began, waits = host.now(), []
    while host.now() < began + 4000:
        waits += host.use("good")
        host.advance(1)
    assert sum(waits) < 0.12 * 4000
    assert not request or host.supervisor.find("broken").record.failures.crashes > 5


def test_a_higher_priority_keeps_its_gpu_between_messages(host_with):
    host = host_with(chat=18, bulk={"gib": 18, "priority": -10})
    host.use("chat")
    bulk = host.request("bulk", 5)
    for _ in range(3):
        host.advance(HOLD_S - 10)
        assert host.use("chat") == [0]
    assert "of a higher priority" in host.do(host.supervisor.reports)["bulk"].detail
    host.finish(bulk)


def test_a_higher_priority_gets_its_gpu_back_at_once(host_with):
    host = host_with(chat=18, bulk={"gib": 18, "priority": -10})
    bulk = host.request("bulk", 500)
    host.advance(SWAP_S + 1)

    assert host.use("chat") == [SWAP_S]

    assert any("to wake chat, which has a higher priority" in each for each in stories(host))
    assert waited(host, bulk) == SWAP_S + SWAP_S + 1 + HOLD_S + SWAP_S


@pytest.mark.parametrize("gap_s", [0, HOLD_S + SWAP_S + 0.5])
def test_a_lower_priority_gets_its_least_share_however_the_higher_one_is_used(host_with, gap_s):
    host = host_with(chat=18, bulk={"gib": 18, "priority": -10})
    began, bulk = host.now(), host.request("bulk", 200, patience_s=1e6)
    while not bulk.done():
        host.use("chat")
        host.advance(gap_s)
        assert host.now() < began + 200 * 10


def test_the_sleeper_with_the_most_requests_wakes_first(host_with):
    host = host_with(holder=18, few=18, many=18)
    host.request("holder", 5)
    host.advance(1)
    few = host.request("few")
    host.advance(1)
    few_s, *many_s = host.finish(few, host.request("many"), host.request("many"))
    assert many_s == pytest.approx([3 + SWAP_S] * 2, abs=0.01)
    assert few_s == pytest.approx(4 + SWAP_S + 1 + SWAP_S, abs=0.01)


def test_busier_neighbours_pass_a_model_only_once(host_with):
    host = host_with(holder=18, few=18, a=18, b=18)
    host.request("holder", 5)
    few, began = host.request("few"), host.now()
    for _ in range(120):
        for alias in ("holder", "a", "b"):
            host.request(alias)
        host.advance(0.5)
    woken = [alias for at, move, alias in host.history if move == "wake" and at > began]
    assert few.done() and woken[:3] == ["a", "b", "few"]


def test_routers_hear_that_another_sleeper_waits_behind_a_model(host_with):
    host = host_with(holder=18, first=18, second=18)
    host.request("holder", 5)
    for alias, is_contested in (("first", False), ("second", True)):
        host.advance(1)
        host.request(alias)
        host.advance(0.1)
        assert host.do(host.supervisor.reports)["first"].contested is is_contested
