"""Rates and budgets over several routers, on a virtual clock."""

import json
import time
from contextlib import ExitStack

import pytest

from poold.domain.access import Charge, KeyView
from poold.domain.endpoints import COMPLETIONS
from poold.domain.errors import Code
from poold.domain.quotas import Price, Quota, Team, today
from poold.manager.cluster.shares import ROUTER_GONE_AFTER_S
from poold.router.admission.body import JsonBody
from tests.support.simulated.metered_pool import MeteredPool

A_TOKEN_COSTS_1 = Price(output=1e6)


@pytest.fixture
def pool_of():
    def make(routers):
        pool = MeteredPool(routers)
        stack.callback(pool.close)
        pool.add("m", capacity=200, price=A_TOKEN_COSTS_1)
        return pool

    with ExitStack() as stack:
        yield make


def served(pool, key, routers, each=1, tokens=1, model="m", seconds=5):
    """How many of so many requests at once to each router were answered."""
    clients = [pool.ask(model, tokens, key=key, router=router) for _ in range(each) for router in routers]
    pool.host.advance(seconds)
    assert {client.outcome.status for client in clients} <= {200, 429}
    return sum(client.outcome.status == 200 for client in clients)


def served_in_a_minute(pool, key, routers):
    clients = []
    for _ in range(120):
        clients += [pool.ask("m", 1, key=key, router=router) for router in routers]
        pool.host.advance(0.5)
    pool.host.advance(3)
    return sum(client.outcome.status == 200 for client in clients)


def budget(cost):
    return Quota(cost=cost, period="month")


def test_a_minutes_allowance_can_go_at_once_and_comes_back_evenly(pool_of):
    pool = pool_of(1)
    key = pool.key("k", rpm=60)
    assert served(pool, key, [0], 100, seconds=10) == 60
    assert served(pool, key, [0], 100, seconds=999) == 10
    assert served(pool, key, [0], 100) == 60


def test_an_overdraft_of_tokens_is_paid_off_first_and_the_longest_wait_is_named(pool_of):
    pool = pool_of(1)
    key = pool.key("k", rpm=2, tpm=6)
    assert served(pool, key, [0], 1, tokens=20, seconds=10.1) == 1
    refused = pool.ask("m", key=key)
    assert refused.outcome.error.retry_after_s == pytest.approx(150, abs=1)
    assert b"remaining-requests: 1\r\n" in refused.limits and b"remaining-tokens: 0\r\n" in refused.limits
    pool.host.advance(151)
    assert served(pool, key, [0]) == 1


@pytest.mark.parametrize("rpm", [1, 2, 60])
def test_three_routers_share_one_rate_and_a_restart_refills_nothing(pool_of, rpm):
    pool = pool_of(3)
    key = pool.key("k", rpm=rpm)
    assert rpm <= served(pool, key, range(3), 60) <= rpm * 1.05
    for _ in range(2):
        assert served_in_a_minute(pool, key, range(3)) == pytest.approx(rpm, rel=0.1, abs=1)
        pool.restart(1)
        pool.host.do(pool.manager.restart)


def test_the_whole_allowance_follows_the_demand_to_any_router(pool_of):
    pool = pool_of(3)
    key = pool.key("k", rpm=60, budget=budget(250))
    assert served(pool, key, [0], 60, seconds=2.5) == 60
    pool.host.advance(60)
    assert served(pool, key, [2], 60, seconds=2.5) == 60
    assert served_in_a_minute(pool, key, [1]) == pytest.approx(60, rel=0.1)
    pool.publish(keys={"k": (key := type(key)(name="k", budget=budget(250)))})
    pool.host.advance(2)
    assert served(pool, key, [0], 100) == 250 - 120 - sum(c.outcome.status == 200 for c in pool.clients[120:240])


@pytest.mark.parametrize("routers", [1, 3])
def test_calls_at_once_overdraw_a_budget_by_one_reply_for_each_router_at_most(pool_of, routers):
    pool = pool_of(routers)
    assert 1 <= served(pool, pool.key("k", budget=budget(1)), range(routers), 60 // routers) <= routers
    errors = [client.outcome.error for client in pool.clients if client.outcome.error]
    assert all(error.code is Code.INSUFFICIENT_QUOTA and error.final for error in errors)


def test_queued_requests_are_refused_once_the_budget_is_spent(pool_of):
    pool = pool_of(1)
    pool.add("narrow", capacity=1)
    key = pool.key("k", budget=Quota(tokens=100, period="day"))
    assert served(pool, key, [0], 12, tokens=100, model="narrow", seconds=60) == 1


def test_a_batch_cannot_overdraw_a_budget(pool_of):
    pool = pool_of(1)
    key = pool.key("k", budget=budget(2))
    batch = pool.submit("m", ["Hello"] * 400, key)
    pool.host.advance(2)
    pool.manager.add([each.charge for each in batch.results.values() if each.charge])
    pool.host.advance(10)
    assert sorted(each.status for each in batch.results.values()) == [200] + [429] * 399


def test_a_fallback_is_reserved_for_at_its_own_price(pool_of):
    pool = pool_of(1)
    pool.add("free", fallbacks=("m",))
    pool.change("free", targets=(), why_none="It is stopped.")
    assert served(pool, pool.key("k", budget=budget(3)), [0], 30, model="free") == 3


def test_a_preset_that_raises_the_output_limit_raises_the_reservation(pool_of):
    pool = pool_of(1)
    pool.change("m", overrides={"max_tokens": 4})
    assert served(pool, pool.key("k", budget=budget(8)), [0], 30) == 2


def test_the_keys_of_a_team_share_its_rate(pool_of):
    pool = pool_of(2)
    pool.publish(teams={"t": Team(name="t", rpm=10)})
    first, second = pool.key("a", team="t", rpm=4), pool.key("b", team="t")
    assert (served(pool, first, [0], 20, seconds=2), served(pool, second, [1], 20, seconds=2)) == (4, 6)
    assert "The team 't' has used its 10 requests per minute" in pool.clients[-1].outcome.error.message


def test_without_a_manager_the_routers_together_spend_what_was_left(pool_of):
    pool = pool_of(3)
    key, steady = pool.key("k", budget=budget(90)), pool.key("steady", rpm=30)
    assert served(pool, key, [0], 45, seconds=8) == 45
    pool.manager.is_up = False
    pool.host.advance(2)
    first = served(pool, key, range(3), 10)
    pool.restart(2)
    assert 45 <= first + served(pool, key, range(3), 40) <= 48
    assert served(pool, steady, range(3), 30, seconds=1) == 30
    assert served_in_a_minute(pool, steady, range(3)) == pytest.approx(30, rel=0.1)


@pytest.mark.parametrize("says_so", [False, True])
def test_the_share_of_a_router_that_is_gone_returns(pool_of, says_so):
    pool = pool_of(2)
    key = pool.key("k", budget=budget(20))
    if says_so:
        pool.host.loop.create_task(pool.routers[1].usage.close())
        pool.host.advance(0)
    pool.kill(1)
    assert served(pool, key, [0], 30, seconds=10 if says_so else ROUTER_GONE_AFTER_S + 5) == 20


def test_a_budget_renews_with_its_period(pool_of, monkeypatch):
    pool = pool_of(3)
    key = pool.key("k", budget=budget(9))
    assert served(pool, key, [0], 20) == 9
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 32 * 86_400)
    assert served(pool, key, [1], 20) == 9


def test_a_busy_router_does_not_starve_the_line_of_another(pool_of):
    pool = pool_of(2)
    key = pool.key("k", budget=budget(1000))
    for turn in range(40):
        pool.ask("m", 2000, key=key, stops_after=1, router=int(turn == 10))
        pool.host.advance(0.25)
    assert pool.clients[10].outcome.status == 200 and not pool.clients[-1].has_ended
    pool.host.advance(20)
    assert {client.outcome.status for client in pool.clients} == {200}


def test_a_running_stream_is_charged_once_whether_or_not_its_router_is_killed(pool_of):
    pool = pool_of(2)
    for router in range(2):
        pool.ask("m", 100, key=pool.key(f"k{router}"), router=router, stream=True)
    pool.host.advance(40)
    pool.restart(1)
    pool.host.advance(20)
    charged = {row.key: (row.requests, row.completion_tokens) for row in pool.manager.rows}
    assert len(pool.manager.rows) == 2 and charged == {"k0": (1, 100), "k1": (1, pytest.approx(79, abs=1))}


@pytest.mark.parametrize("stream", [False, True])
def test_an_attempt_that_a_service_loses_is_charged_and_one_that_it_refuses_is_not(pool_of, stream):
    pool = pool_of(1)
    pool.add("paid", engine="remote", fallbacks=("m",), price=Price(input=1e6, output=1e7))
    key = pool.key("k", budget=budget(1000))
    for fault in (500, "break"):
        pool.servers["paid0"].faults.append((0, fault))
        client = pool.ask("paid", 2, key=key, stream=stream)
        pool.host.advance(60)
        assert client.outcome.model == "m"
    (lost,) = (row for row in pool.manager.rows if row.model == "paid")
    assert (lost.requests, lost.completion_tokens) == (0, 0 if stream else 2)
    assert lost.cost == lost.prompt_tokens + 10 * lost.completion_tokens > 0
    assert pool.manager.spending.state(("key", key.id)).spent_cost == lost.cost + 4


def test_a_batch_line_pays_for_each_attempt_that_its_service_loses(pool_of):
    pool = pool_of(1)
    pool.add("paid", engine="remote", price=A_TOKEN_COSTS_1)
    pool.servers["paid0"].faults += [(1, "break"), (0, 500), (1, "break")]
    batch = pool.submit("paid", ["Hello"], pool.key("k"))
    pool.host.advance(60)
    assert [(each.requests, each.cost) for each in batch.charges] == [(0, 2), (0, 2), (1, 2)]


def test_a_request_reserves_a_reply_for_each_of_its_prompts():
    def replies(prompt):
        return JsonBody(json.dumps({"model": "m", "n": 2, "prompt": prompt}).encode(), COMPLETIONS).fields.replies()

    assert [replies(each) for each in ("a", "[1], [2]", [1, 2], ['"a", "b"'])] == [2] * 4
    assert [replies(each) for each in (["a", "b", "c"], [[1, 2], [3], [4]])] == [6] * 2


def test_many_budgets_are_not_saved_every_second_and_still_hold_after_a_kill_without_a_manager(pool_of):
    pool = pool_of(1)
    keys = [KeyView(name=f"k{number}", budget=budget(2)) for number in range(600)]
    pool.publish(keys={key.name: key for key in keys})
    spent = [Charge(day=today(), key=key.name, key_id=key.id, model="m", cost=1) for key in keys]
    pool.manager.add([*spent, spent[0]])
    pool.host.advance(15)
    before = pool.disks[0].written
    assert served(pool, keys[1], [0], seconds=60) == 1
    assert pool.disks[0].written - before < 5000
    pool.manager.is_up = False
    pool.restart(0)
    assert [served(pool, key, [0], 3) for key in keys[:3]] == [0, 0, 1]
