"""A busy pool of the previous release is upgraded by the steps in CHANGELOG.md."""

import asyncio

from tests.e2e.upgrade.releases import PREVIOUS, start_from, upgrade
from tests.support.cluster import Load, pids_of, running_on
from tests.support.commands import poold
from tests.support.pool import Nodes
from tests.support.sign_in import bearer
from tests.support.stand_ins.batch_files import Batch, lines
from tests.support.waiting import until

HOST = {"router": {"admin_key": "admin"}, "worker": {"simulated_gpus": [24]}}
STILL_OPEN = "poold models restart m"


async def test_two_hosts_with_keys_a_budget_and_a_batch_lose_no_request(nodes, release):
    old, cluster = release(PREVIOUS), {"token": Nodes.TOKEN}
    first = await start_from(old, nodes, "first", cluster=cluster, **HOST)
    second = await start_from(old, nodes, "second", cluster=cluster | {"managers": [first.url("manager")]}, **HOST)
    hosts = [first, second]
    await first.register("m", memory_gib=4, min_replicas=2, capacity=16)
    engines = pids_of(await running_on(first, "m", "first", "second"))
    await first.call("PUT", "/admin/teams/team", {"budget": {"tokens": 10**9, "period": "month"}})
    made = [first.post("/admin/keys", {"name": name, "team": "team", "rpm": 60_000}) for name in ("chat", "nightly")]
    chat, nightly = (bearer(each["key"]) for each in await asyncio.gather(*made))
    # It has more lines than it can finish, so that it runs during every step.
    batch = await Batch.submit(first, lines(5000, fake={"token_ms": 250}), nightly)

    async def knows_the_keys():
        return (await second.get("/v1/usage", headers=nightly)).status == 200

    async def all_carries_on():
        await load.carries_on()
        await batch.has_done((await batch.when(bool))["request_counts"]["completed"] + 1)

    await until(knows_the_keys)
    async with Load(hosts, "m", headers=chat) as load:
        for host in hosts:
            await all_carries_on()
            await upgrade(host)
            host.write_config(router={"open_metrics": True}, responses={"keep_days": 0})
            await poold(host, "reload")
            assert (await host.get("/metrics", headers={})).status == 200
        await all_carries_on()
        assert pids_of(await first.model("m")) == engines

        assert STILL_OPEN in " ".join((await poold(first, "status")).out.split())
        await poold(first, "models", "restart", "m")
        await all_carries_on()
        assert STILL_OPEN not in " ".join((await poold(first, "status")).out.split())

    await first.post(f"/v1/batches/{batch.id}/cancel", headers=nightly)
    output, errors = await batch.results()
    assert {each["error"]["code"] for each in errors.values()} == {"batch_cancelled"}

    async def is_all_counted():
        usage = (await first.get("/admin/usage"))["usage"]
        requests = {key: sum(row["requests"] for row in usage if row["key"] == key) for key in ("chat", "nightly")}
        tokens = sum(row["prompt_tokens"] + row["completion_tokens"] for row in usage)
        [budget] = (await second.get("/v1/usage", headers=chat))["budgets"]
        # The load's first six requests fetch the texts to expect.
        return requests == {"chat": load.finished + 6, "nightly": len(output)} and budget["spent_tokens"] == tokens

    await until(is_all_counted, every=0.2)
    assert [host.violations() for host in hosts] == ["", ""]
