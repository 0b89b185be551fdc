"""Where keys, fallbacks, limits and batch lines meet."""

from contextlib import closing

import pytest

from poold.domain.access import KeySpec
from poold.domain.errors import Code
from poold.domain.splits import Split
from tests.support.simulated.virtual_pool import VirtualPool, words

STOPPED = {"targets": (), "why_none": "It is stopped.", "refusal": Code.MODEL_NOT_READY}


@pytest.fixture
def pool():
    with closing(VirtualPool()) as pool:
        yield pool


def served(pool, *clients):
    pool.host.finish(*(each.task for each in clients))
    return [(each.outcome.status, each.outcome.model) for each in clients]


@pytest.mark.parametrize(
    ("models", "by"),
    [
        (None, "paid"),
        (("m",), "local"),
        (("m", "paid"), "paid"),
        (("m", "gpt"), "paid"),
        (("m", "mixed"), "paid"),
        (("m", "retired"), "local"),
    ],
)
def test_a_key_with_a_list_falls_back_only_to_the_remote_models_that_it_names(pool, models, by):
    pool.add("paid", engine="remote", aliases=("gpt",))
    pool.add("local")
    pool.add("m", fallbacks=("gpt", "local"))
    pool.change("m", **STOPPED)
    splits = [Split(name="mixed", targets={"m": 9, "paid": 1}), Split(name="retired", targets={"m": 1, "paid": 0})]
    pool.set_policy(splits={each.name: each for each in splits})
    assert served(pool, pool.ask("m", key=KeySpec(name="k", models=models))) == [(200, by)]
    assert bool(pool.servers["paid0"].bodies) == (by == "paid")


def test_a_request_whose_only_fallback_is_out_of_reach_waits_for_its_own_model(pool):
    pool.add("paid", engine="remote")
    pool.add("m", fallbacks=("paid",), spill_after_s=1)
    key = KeySpec(name="k", models=("m",))
    assert served(pool, pool.ask("m", 20, key=key), pool.ask("m", key=key)) == [(200, "m")] * 2


def test_a_fallback_that_becomes_remote_during_the_wait_gets_no_prompt(pool):
    pool.add("other")
    pool.add("m", fallbacks=("other",))
    pool.change("m", **STOPPED)
    pool.change("other", targets=())
    client = pool.ask("m", key=KeySpec(name="k", models=("m",)))
    pool.change("other", engine="remote")
    assert served(pool, client) == [(503, "other")] and not pool.servers["other0"].bodies


def test_lines_for_a_remote_service_wait_for_their_keys_rate_and_leave_half_to_its_clients(pool):
    pool.add("paid", capacity=64, engine="remote")
    key = KeySpec(name="k", rpm=20)
    batch = pool.submit("paid", ["Hello"] * 60, key)
    pool.host.advance(61)
    assert 29 <= len(pool.servers["paid0"].bodies) <= 31
    assert served(pool, *(pool.ask("paid", key=key) for _ in range(9))) == [(200, "paid")] * 9
    pool.host.advance(150)
    assert [each.status for each in batch.results.values()] == [200] * 60


def test_the_time_of_a_line_runs_only_while_it_has_a_slot(pool):
    pool.add("m", request_timeout_s=3)
    pool.change("m", request_timeout_s=None)
    pool.ask("m", 60)
    pool.change("m")
    batch = pool.submit("m", ["Hello"])
    pool.host.advance(40)
    assert [each.status for each in batch.results.values()] == [200]


def test_a_line_that_always_fails_is_tried_five_times_and_audited_once(pool):
    pool.add("m", capacity=4)
    pool.servers["m0"].faults += [(0, 500)] * 100
    batch = pool.submit("m", ["Hello"])
    pool.host.advance(60)
    assert [each.status for each in batch.results.values()] == [502]
    assert (len(pool.servers["m0"].bodies), len(pool.routers[0].audited)) == (5, 1)


def test_only_the_lines_that_crash_the_engine_fail(pool):
    pool.add("m", capacity=32)
    batch = pool.submit("m", ["poison" if number in (20, 23) else "Hello" for number in range(60)])
    pool.host.advance(2000)
    failed = {name: each.error.message for name, each in batch.results.items() if each.status != 200}
    assert (len(batch.results), failed.keys()) == (60, {"b0-20", "b0-23"})
    assert "crashed 3 times" in failed["b0-20"]


def test_a_stream_that_is_resumed_keeps_its_presets_and_its_usage_hidden(pool):
    pool.add("m", overrides={"temperature": 0}, served_name="real")
    pool.servers["m0"].faults.append((3, "cut"))
    client = pool.ask("m", 8, stream=True)
    assert served(pool, client) == [(200, "m")]
    assert (client.text, client.outcome.completion_tokens, b"usage" in client.received) == (words(8), 8, False)
    streamed = [each for each in pool.servers["m0"].bodies if each["stream"]]
    asked = [(each["model"], each["temperature"], each["max_tokens"]) for each in streamed]
    assert asked == [("real", 0, 8), ("real", 0, 5)]
