"""Pools in the middle of an upgrade, with real daemons of the previous release."""

import asyncio
import signal

from tests.e2e.upgrade.releases import PREVIOUS, start_from, upgrade
from tests.support.cluster import Load, pids_of, power_off, quick, running_on, signal_engine, workers_when
from tests.support.commands import poold
from tests.support.waiting import until

GPUS = {"simulated_gpus": [24]}
# The previous release asks its manager about such fields before it submits them, and its workers before it places them.
FILED = {"fake": True, "memory_gib": 2, "aliases": ["other-name"], "price": {"input": 1}}
TEAMS = {"t": {"budget": {"tokens": 1 << 40, "period": "day"}}}


def joining(head, **tables):
    return quick(cluster={"managers": [head.url("manager")]}, **tables)


async def refused_for(head, hosts):
    async def names_them():
        return (await head.post("/admin/models/plan", {"alias": "new", "fake": True}))["reason"].endswith(hosts + ".")

    await until(names_them)


async def accepts_changes(head):
    async def is_accepted():
        return (await head.call("PUT", "/admin/teams/new", {})).status == 200

    await until(is_accepted)


async def test_a_new_manager_serves_with_older_daemons_and_lets_definitions_change_once_they_are_gone(nodes, release):
    old = release(PREVIOUS)
    head = await start_from(old, nodes, "head", **quick(worker=GPUS, models={"own": {"fake": True, "min_replicas": 0}}))
    file = {"models": {"filed": FILED | {"worker_id": "worker"}}, "teams": TEAMS}
    worker, router = await asyncio.gather(
        start_from(old, nodes, "worker", role="worker", **joining(head, worker=GPUS, **file)),
        start_from(old, nodes, "router", role="router", **joining(head)),
    )
    await running_on(head, "filed", "worker")
    await head.register("m", memory_gib=4, min_replicas=2)
    model = await running_on(head, "m", "head", "worker")
    await head.call("PUT", "/admin/splits/mix", {"targets": {"m": 1}})
    pids = set(head.recorded_pids() + worker.recorded_pids())

    async with Load([head, router], "m") as load:
        await upgrade(head)
        await load.carries_on()
        await workers_when(head, head="ACTIVE", worker="ACTIVE")
        assert set(head.recorded_pids() + worker.recorded_pids()) == pids
        for instance in model["instances"]:
            signal_engine(instance, signal.SIGKILL)
            await head.model_when("m", lambda now, gone=instance: pids_of(now)[gone["id"]] not in (None, gone["pid"]))
            await head.running("m", 2)
            await load.carries_on()
    assert (await router.admin("filed", "sleep"))["level"] == 1
    assert (await router.chat("other-name")).text
    assert (await router.chat("own")).text
    # The new worker holds the responses that the older one serves.
    turn = {"model": "filed", "input": "Hello", "max_output_tokens": 3, "store": True}
    for _ in range(2):
        stored = await head.post("/v1/responses", turn)
        assert (stored["store"], stored.headers["X-Poold-Worker"]) == (True, "worker")
        turn["previous_response_id"] = stored["id"]

    for node in (worker, router):
        assert "newer poold" not in (await poold(node, "reload")).err
    await refused_for(head, "router, worker")
    for method, path, body in (
        ("POST", "models/register", {"alias": "new", "fake": True}),
        ("PATCH", "models/m", {"priority": 1}),
        ("POST", "models/m/rollback", None),
        ("DELETE", "models/m", None),
        ("PUT", "splits/new", {"targets": {"m": 1}}),
        ("DELETE", "splits/mix", None),
        ("PUT", "teams/new", {}),
        ("POST", "keys", {"name": "new"}),
    ):
        refused = await router.call(method, f"/admin/{path}", body)
        assert refused.status == 400 and refused.message.endswith("Upgrade poold on router, worker.")
    for node, alias in ((head, "own"), (worker, "filed")):
        node.write_config(models={alias: {"priority": 7}})
        assert "Upgrade poold on router, worker." in (await poold(node, "reload", code=5)).err
        assert (await head.model(alias))["priority"] == 0

    await upgrade(worker)
    await refused_for(head, "on router")
    await upgrade(router)
    await accepts_changes(head)
    for node, alias in ((head, "own"), (worker, "filed")):
        await poold(node, "reload")
        assert (await head.model(alias))["priority"] == 7


async def test_beside_older_daemons_a_new_manager_rolls_back_replaces_a_host_and_revokes_a_key(nodes, release):
    head = await nodes("head", role="router,manager", **quick(router={"admin_key": "admin"}))
    first = await nodes("first", role="worker", **joining(head, worker=GPUS))
    await head.register("m", memory_gib=16, aliases=["other-name"])
    secrets = [(await head.post("/admin/keys", {"name": name}))["key"] for name in ("kept", "revoked")]
    kept, revoked = ({"Authorization": f"Bearer {each}"} for each in secrets)
    await power_off(first)
    await workers_when(head, first="INACTIVE")
    # No host is there to try this change, until an older one joins.
    assert (await head.call("PATCH", "/admin/models/m", {"args": ["--fake-nonsense"]})).status == 200

    old = await start_from(release(PREVIOUS), nodes, "old", role="router,worker", **joining(head, worker=GPUS))

    await head.model_when("m", lambda model: model["rolled_back"])
    await running_on(head, "m", "old")
    await refused_for(head, "on old")
    assert (await old.chat("other-name", headers=revoked)).text
    assert (await head.call("DELETE", "/admin/keys/revoked")).status == 200

    async def is_refused():
        return (await old.chat("m", headers=revoked)).status == 401

    await until(is_refused)
    assert (await old.chat("m", headers=kept)).text
    await old.exit(signal.SIGTERM)
    await accepts_changes(head)


async def test_an_older_router_holds_up_changes_before_it_has_told_a_new_manager_its_name(nodes, release):
    head = await nodes("head", **quick())
    await start_from(release(PREVIOUS), nodes, "router", role="router", **joining(head))
    await refused_for(head, "on router")

    await head.restart(signal.SIGTERM)

    await refused_for(head, "a router that has not reported its name yet")


async def test_a_daemon_that_is_newer_than_its_manager_keeps_serving_and_says_so(nodes, release):
    old = release(PREVIOUS)
    head = await start_from(old, nodes, "head", role="router,manager", **quick())
    member = await start_from(old, nodes, "member", **joining(head, worker=GPUS, models={"m": FILED}, teams=TEAMS))
    before = pids_of(await running_on(head, "m", "member"))

    async with Load([head, member], "other-name") as load:
        await upgrade(member)
        await until(lambda: "This poold is newer than its manager" in member.log)
        await load.carries_on()
    model = await head.running("m")
    assert (pids_of(model), model["misplaced"]) == (before, [])

    member.write_config(models={"m": {"priority": 7}})
    assert "Upgrade the managers" in (await poold(member, "reload", code=5)).err
    assert (await head.model("m"))["priority"] == 0
    await upgrade(head)
    await accepts_changes(head)
    await poold(member, "reload")
    model = await head.running("m")
    assert (pids_of(model), model["priority"]) == (before, 7)
