"""Pools in which daemons differ in their versions."""

import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.cluster import Load, pids_of, quick, running_on, signal_engine, workers_when
from tests.support.guide import poold_with_tiny_engine, tiny_spec
from tests.support.waiting import alive, until

GPUS = {"simulated_gpus": [24]}


async def join(nodes, head, name, **options):
    return await nodes(name, **quick(cluster={"managers": [head.url("manager")]}, worker=GPUS), **options)


@pytest.mark.parametrize("old_one", ["head", "member"])
async def test_an_old_and_a_new_daemon_are_one_pool(nodes, old, old_one):
    head = await nodes("head", **quick(worker=GPUS), **(old if old_one == "head" else {}))
    own = {"own": {"fake": True, "worker_id": "member", "loras": {"tuned": "org/tuned"}}}
    member = await join(nodes, head, "member", models=own, **(old if old_one == "member" else {}))
    await workers_when(head, head="ACTIVE", member="ACTIVE")
    await member.register("m", memory_gib=4, min_replicas=2)
    model = await running_on(head, "m", "head", "member")
    await running_on(member, "own", "member")

    async with Load([head, member], "m") as load:
        for instance in model["instances"]:
            signal_engine(instance, signal.SIGKILL)
            await head.model_when("m", lambda now, gone=instance: pids_of(now)[gone["id"]] not in (None, gone["pid"]))
            await head.running("m", 2)
            await load.carries_on()

    assert (await member.admin("own", "sleep"))["level"] == 1
    assert (await head.chat("tuned")).status == 200
    key = (await member.post("/admin/keys", {"name": "team"}))["key"]
    for router in (head, member):

        async def is_closed(router=router):
            return (await router.chat("m")).status == 401

        await until(is_closed)
        assert (await router.chat("m", headers={"Authorization": f"Bearer {key}"})).status == 200

    async def counted():
        return sum(row["requests"] for row in (await head.get("/admin/usage?key=team"))["usage"]) == 2

    await until(counted)
    assert "newer poold" not in head.log + member.log


async def test_a_new_engine_runs_only_on_workers_that_have_it_and_waits_for_old_routers(nodes, old, tmp_path):
    tiny, spec = poold_with_tiny_engine(tmp_path), tiny_spec(tmp_path)
    head = await nodes("head", role="router,manager", command=tiny, **quick())
    await join(nodes, head, "old-worker", role="worker", **old)
    await workers_when(head, **{"old-worker": "ACTIVE"})

    await head.register("shout", wait=False, **spec)
    pending = await head.model_when("shout", lambda model: model["status"] == "PENDING")
    assert "old-worker runs a poold without the engine tiny" in pending["error"]

    await join(nodes, head, "new-worker", role="worker", command=tiny)
    await running_on(head, "shout", "new-worker")
    assert (await head.chat("shout", "hi")).text == "HI"

    await join(nodes, head, "old-router", role="router", **old)

    async def refusal():
        plan = await head.post("/admin/models/plan", {"alias": "second", **spec})
        return "old-router" in plan["reason"] and not plan["fits"]

    await until(refusal)
    refused = await head.post("/admin/models/register", {"alias": "second", **spec})
    assert refused.status == 400 and "uses the engine tiny, which needs a newer poold on old-router" in refused.message
    await head.register("ordinary")


@pytest.mark.parametrize("first_release", [True, False])
async def test_a_files_model_that_the_manager_is_too_old_for_keeps_no_other_out(nodes, old, tmp_path, first_release):
    head = await nodes("head", role="router,manager", **quick(), **(old if first_release else {}))
    models = {"shout": tiny_spec(tmp_path), "plain": {"fake": True}}
    member = await join(nodes, head, "member", role="worker", command=poold_with_tiny_engine(tmp_path), models=models)

    await running_on(head, "plain", "member")

    assert [model["alias"] for model in (await head.get("/admin/models"))["models"]] == ["plain"]
    assert (
        f"'shout' uses the engine tiny, which needs a newer poold on the manager at {head.url('manager')}" in member.log
    )


async def test_a_stored_model_of_an_unknown_engine_is_set_aside_whole_until_the_next_upgrade(nodes, tmp_path):
    tiny = poold_with_tiny_engine(tmp_path)
    node = await nodes(command=tiny, worker=GPUS, models={"filed": tiny_spec(tmp_path)})
    await node.register("shout", **tiny_spec(tmp_path))
    await node.register("plain")
    await node.running("filed")
    pids = set(node.recorded_pids())

    def stored():
        with closing(sqlite3.connect(node.state_dir / "poold.db")) as db:
            return db.execute("SELECT * FROM entries WHERE key LIKE 'models/%' ORDER BY key").fetchall()

    before = stored()
    filed, node.config["models"], node.command = node.config["models"], {}, nodes.make().command
    await node.restart(signal.SIGUSR2)

    assert (await node.chat("plain")).status == 200
    assert (
        "The stored model 'shout' is set aside" in node.log and "An instance of shout needs a newer poold" in node.log
    )
    assert "Upgrade the manager" in (await node.get("/admin/models/shout")).message
    assert (await node.post("/admin/models/register", {"alias": "shout", "fake": True})).status == 409
    assert stored() == before and all(map(alive, pids))

    node.config["models"], node.command = filed, tiny
    await node.restart(signal.SIGUSR2)

    assert [(await node.chat(name, "hi")).text for name in ("shout", "filed")] == ["HI", "HI"]
    assert (await node.instance("shout"))["pid"] in pids


async def test_only_the_instance_in_an_unknown_state_is_set_aside_from_a_report(nodes):
    head = await nodes("head", role="router,manager")
    running = {"status": "RUNNING", "sleep_level": 0}
    report = {
        "worker_id": "newer",
        "worker_url": head.url("worker"),
        "gpu_info": [{"kind": "tpu", "total_bytes": 1 << 30}],
        "instances": {"odd": {"status": "PAUSED"}, "boxed": running | {"engine": "command"}, "plain": running},
    }

    assert (await head.post("/workers/register", report, role="manager")).status == 200

    models = {model["alias"]: model["instances"][0] for model in (await head.get("/admin/models"))["models"]}
    assert {alias: each["engine"] for alias, each in models.items()} == {"boxed": "command", "plain": "vllm"}
    await until(lambda: "The instance odd of odd on newer is set aside" in head.log)


async def test_a_budget_is_refused_while_a_router_would_ignore_it(nodes, old):
    head = await nodes("head", **quick())
    await join(nodes, head, "member", **old)
    await workers_when(head, head="ACTIVE", member="ACTIVE")
    budget = {"budget": {"tokens": 1, "period": "day"}}
    for reply in (
        await head.post("/admin/keys", {"name": "k"} | budget),
        await head.call("PUT", "/admin/teams/t", budget),
    ):
        assert "teams and budgets, which needs a newer poold" in reply.message
