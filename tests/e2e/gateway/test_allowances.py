"""One allowance for the whole pool, and whose it is, with real daemons."""

import asyncio
import json
import signal

import pytest

from tests.support.commands import poold
from tests.support.stand_ins.batch_files import Batch, lines
from tests.support.waiting import until

ADMIN = {"admin_key": "admin-key"}
# A reply of ten tokens costs 1.
PRICED = {"fake": True, "price": {"output": 100_000}}


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def budget(cost):
    return {"cost": cost, "period": "month"}


async def served(routers, key, each):
    asked = [node.chat("m", headers=key.headers, max_tokens=10) for _ in range(each) for node in routers]
    statuses = [reply.status for reply in await asyncio.gather(*asked)]
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


def saved(node):
    path = node.state_dir / "usage.json"
    return json.loads(path.read_text())["data"] if path.exists() else {}


@pytest.mark.slow
async def test_three_routers_share_rates_and_budgets_with_and_without_a_manager(nodes, make_key):
    cluster = {"token": nodes.TOKEN}
    head = await nodes("head", role="manager,worker", cluster=cluster, models={"m": PRICED})
    joining = cluster | {"managers": [head.url("manager")]}
    routers = await asyncio.gather(*(nodes(f"r{n}", role="router", router=ADMIN, cluster=joining) for n in range(3)))
    await routers[0].running("m")
    limits = {"rpm": 6}, {"budget": budget(1)}, {"budget": budget(12)}, {"budget": budget(30)}
    slow, poor, moving, later = [await make_key(routers[0], **each) for each in limits]

    async def all_know():
        return all([(await each.get("/v1/models", headers=later.headers)).status == 200 for each in routers])

    await until(all_know)
    assert 6 <= await served(routers, slow, 6) <= 7
    assert 1 <= await served(routers, poor, 20) <= 3
    assert [await served([router], moving, 8) for router in routers[:2]] == [8, 4]

    await until(lambda: all(saved(each)["leases"]["fraction"] == pytest.approx(1 / 3) for each in routers))
    # The first worker goes down with the manager.
    await nodes("other", role="worker", cluster=joining, models={"far": PRICED})
    await routers[0].running("far")
    await head.exit(signal.SIGKILL)

    async def spend(node):
        return [(await node.chat("far", headers=later.headers, max_tokens=10)).status for _ in range(6)].count(200)

    first = sum([await spend(each) for each in routers])
    await routers[1].restart(signal.SIGTERM)
    assert 30 <= first + sum([await spend(each) for each in routers * 2]) <= 33


async def test_a_batch_keeps_to_a_budget_and_a_killed_stream_is_charged(nodes, make_key):
    node = await nodes(router=ADMIN, models={"m": PRICED})
    await node.running("m")
    key, reader = await make_key(node, budget=budget(1)), await make_key(node)
    output, errors = await (await Batch.submit(node, lines(400, max_tokens=10), key.headers)).results()
    assert (len(output), {each["response"]["status_code"] for each in errors.values()}) == (1, {429})

    stream = await node.stream("m", headers=reader.headers, max_tokens=2000, fake={"hold_after": 1000})
    await stream.read(1000)
    await until(lambda: any(row["completion_tokens"] >= 1000 for row in saved(node)["rows"]))
    await node.restart(signal.SIGKILL)
    stream.close()
    requests, _, tokens = (await reader.usage())["m"]
    assert (requests, tokens) == (1, pytest.approx(1000, abs=2))


async def test_neither_a_place_in_a_list_nor_a_name_decides_whose_usage_it_is(nodes, make_key):
    node = await nodes(router=ADMIN | {"api_keys": ["first", "second"]}, models={"m": PRICED})
    await node.running("m")
    await node.chat("m", headers=bearer("first"), max_tokens=7)
    held = lines(5, fake={"hold_after": 1})
    removed, kept = [await Batch.submit(node, held, bearer(each)) for each in ("first", "second")]
    names = [(await node.get("/v1/usage", headers=bearer(each)))["key"] for each in ("first", "second")]

    node.config["router"]["api_keys"] = ["second"]
    node.write_config()
    await poold(node, "reload")
    removed.headers = bearer("admin-key")
    assert (await removed.ended())["status"] == "cancelled"
    assert (await kept.get())["status"] in ("validating", "in_progress")
    own = await node.get("/v1/usage", headers=bearer("second"))
    assert (own["key"], own["usage"]) == (names[1], [])
    assert (await node.get(f"/admin/usage?key={names[0]}"))["usage"][0]["completion_tokens"] >= 7
    await node.post(f"/v1/batches/{kept.id}/cancel")

    for _ in range(2):
        key = await make_key(node, name="reused", budget=budget(1), rpm=2)
        assert (await node.get("/v1/usage", headers=key.headers))["usage"] == []
        assert await served([node], key, 2) == 1
        await node.call("DELETE", "/admin/keys/reused")


async def test_a_team_has_the_limits_of_a_key(nodes, make_key):
    node = await nodes(router=ADMIN, models={"m": {"fake": True}})
    await poold(node, "teams", "set", "t", "--rpm", "3", "--model", "m", "--local-only", "--tpm", "9")
    await poold(node, "teams", "set", "t", "--unset", "tpm", "--cost", "5", "--period", "day")
    exported = (await poold(node, "export", "--json")).json["teams"]
    assert exported == {"t": {"models": ["m"], "rpm": 3, "budget": {"cost": 5, "period": "day"}, "local_only": True}}
    made = await node.post("/admin/keys", {"name": "k", "team": "t"})
    assert "the cost budget of the team 't'" in made["warnings"][0]
    assert [await served([node], await make_key(node, team="t"), 2) for _ in range(2)] == [2, 1]
