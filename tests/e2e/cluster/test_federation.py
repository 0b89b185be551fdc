"""Hosts join, and the pool outlives its manager."""

import asyncio
import shutil
import signal

from tests.support.cluster import Load, held_on, pids_of, power_off, quick, running_on, workers_when
from tests.support.pool import Nodes
from tests.support.waiting import free_port, until


async def apart(nodes, workers, **tables):
    """A manager, a router and workers, each in a process of its own."""
    manager = await nodes("manager", role="manager", **tables)
    joining = tables | {"cluster": tables.get("cluster", {}) | {"managers": [manager.url("manager")]}}
    names = [f"w{number + 1}" for number in range(workers)]
    router, *members = await asyncio.gather(
        nodes("router", role="router", **joining), *(nodes(name, role="worker", **joining) for name in names)
    )
    await workers_when(router, **dict.fromkeys(names, "ACTIVE"))
    return manager, router, *members


async def test_a_host_joins_with_a_url_and_a_token_and_any_router_serves_every_model(nodes):
    environment = {"POOLD_CLUSTER_TOKEN": Nodes.TOKEN}
    first = nodes.make("first", env=environment, models={"a": {"fake": True, "worker_id": "first"}})
    second = nodes.make("second", env=environment, models={"b": {"fake": True, "worker_id": "second"}})
    await second.start("--manager", first.url("manager"))
    assert "keeps trying" in second.log
    assert "manager at" not in second.log.partition("poold is up")[2].partition("\n")[0]
    assert (await second.chat("a")).error == (503, "manager_unavailable")

    await first.start()
    await asyncio.gather(running_on(second, "a", "first"), running_on(first, "b", "second"))
    for node in (first, second):
        for model, host in (("a", "first"), ("b", "second")):
            assert (await node.chat(model)).headers["X-Poold-Worker"] == host

    # Heartbeats are 30 s apart, so only a push can tell the manager this soon.
    token = {"Authorization": f"Bearer {Nodes.TOKEN}"}
    assert (await second.post("/instances/b/sleep", {"level": 1}, role="worker", headers=token)).status == 200
    await first.model_when("b", lambda model: model["instances"][0]["sleep_level"] == 1, timeout=20)


async def test_a_duplicate_id_is_refused_and_harms_nothing(nodes):
    head = await nodes("head", role="router,manager")
    cluster = {"managers": [head.url("manager")]}
    original = await nodes("twin", role="worker", cluster=cluster, models={"m": {"fake": True}})
    before = await head.running("m")
    duplicate = await nodes("twin", role="worker", cluster=cluster, models={"other": {"fake": True}})
    await until(lambda: f"The worker at {original.url('worker')} already has the id 'twin'" in duplicate.log)
    duplicate.process.send_signal(signal.SIGHUP)
    await until(lambda: "Reloaded" in duplicate.log)
    assert [each["alias"] for each in (await head.get("/admin/models"))["models"]] == ["m"]
    assert pids_of(await head.running("m")) == pids_of(before)

    await power_off(original)
    await head.running("other")
    assert [each["worker_url"] for each in (await head.get("/admin/workers"))["workers"]] == [duplicate.url("worker")]


async def test_an_address_that_cannot_be_reached_is_reported(nodes):
    head = await nodes("head", role="router,manager")
    url = f"http://127.0.0.1:{free_port()}"
    report = {"worker_id": "far", "worker_url": url}
    assert (await head.post("/workers/register", report, role="manager")).status == 200

    async def warned():
        return (await head.post("/workers/far/heartbeat", {}, role="manager"))["warning"]

    warning = await until(warned)
    assert f"{url} cannot be reached: connection refused" in warning
    assert "advertise_host" in (await workers_when(head, far="ACTIVE"))["far"]["error"]
    await head.register("m", wait=False)
    pending = await head.model_when("m", lambda model: model["status"] == "PENDING")
    assert "cannot be called back" in pending["error"]


async def test_a_manager_restart_moves_nothing_and_routes_work_throughout(nodes):
    manager, router, _, w2 = await apart(nodes, 2)
    before = await router.register("m", min_replicas=2)
    async with Load([router], "m") as load:
        await manager.exit(signal.SIGKILL)
        assert (await router.get("/admin/models")).error == (503, "manager_unavailable")
        await load.carries_on()
        await manager.start()
        assert pids_of(await router.running("m", 2)) == pids_of(before)

    # A worker that is slow to report keeps its replica, while new models are placed.
    await manager.exit(signal.SIGKILL)
    w2.process.send_signal(signal.SIGSTOP)
    await manager.start()
    await workers_when(router, w1="ACTIVE")
    await router.register("new")
    w2.process.send_signal(signal.SIGCONT)
    assert pids_of(await running_on(router, "m", "w1", "w2")) == pids_of(before)
    assert [event["model"] for event in await router.events("placed", "removed")] == ["m", "m", "new"]

    # With no manager, a router starts from its copy of the routes, and workers wake their sleepers.
    assert (await router.admin("m", "sleep", {"level": 1})).status == 200
    await manager.exit(signal.SIGKILL)
    await router.restart(signal.SIGTERM)
    assert (await router.chat("m")).status == 200


async def test_a_new_manager_does_not_wait_again_for_a_host_that_was_lost(nodes):
    manager, router, _, w2 = await apart(nodes, 2, **quick())
    await router.register("m", min_replicas=0)
    await power_off(w2)
    await workers_when(router, w2="INACTIVE")
    manager.write_config(cluster={"heartbeat_timeout_s": 3600})
    await manager.restart()
    assert (await asyncio.wait_for(router.chat("m"), 60)).status == 200

    assert (await router.call("DELETE", "/admin/workers/w1")).error == (400, "invalid_request")
    assert (await router.call("DELETE", "/admin/workers/w2")).status == 200
    assert [each["worker_id"] for each in (await router.get("/admin/workers"))["workers"]] == ["w1"]


async def test_a_manager_on_an_empty_store_kills_nothing(nodes):
    manager, router, worker = await apart(nodes, 1, **quick())
    before = await router.register("m")
    async with Load([router], "m") as load:
        await manager.exit(signal.SIGKILL)
        shutil.rmtree(manager.state_dir)
        await manager.start()
        await router.running("m")
        await router.register("m")
        await router.register("later")
        await load.carries_on()
    assert [each["pid"] for each in await held_on(worker) if each["model"] == "m"] == [before["instances"][0]["pid"]]


async def test_models_from_several_files_merge_and_conflict(nodes):
    head = await nodes("head", role="router,manager", **quick())
    tables = quick(cluster={"managers": [head.url("manager")]})
    shared = {"fake": True, "fake_response": "one"}
    a = await nodes("a", role="worker", models={"m": shared, "only-a": {"fake": True, "min_replicas": 0}}, **tables)
    b = await nodes("b", role="worker", models={"m": shared}, **tables)
    merged = await head.model_when("m", lambda model: len(model["sources"]) == 2 and model["status"] == "RUNNING")
    assert len(merged["instances"]) == 1
    refusal = await head.call("DELETE", "/admin/models/m")
    assert refusal.status == 403
    assert str(a.config_file) in refusal.message and str(b.config_file) in refusal.message

    b.write_config(models={"m": {"fake_response": "two"}})
    await b.restart(signal.SIGUSR2)
    await until(lambda: f"is refused, since {a.config_file} on a defines that name differently" in b.log)
    assert (await head.chat("m")).text == "one"

    # A host that is merely down keeps its definitions. One that is forgotten does not.
    await a.exit(signal.SIGTERM)
    await running_on(head, "m", "b")
    assert (await head.chat("m")).text == "one"
    assert (await head.call("DELETE", "/admin/workers/a")).status == 200
    assert (await head.get("/admin/models/only-a")).status == 404

    async def changed():
        return (await head.chat("m")).text == "two"

    await until(changed)


async def test_a_worker_refuses_a_deposed_leader_and_a_spec_that_it_cannot_read_whole(nodes):
    head, worker = await nodes.cluster(1)
    script = {"worker_id": "script", "worker_url": f"http://127.0.0.1:{free_port()}"}
    term = (await head.post("/workers/register", script, role="manager"))["term"]
    orders = {"term": term, "assign": [{"id": "new", "spec": {"alias": "m", "fake": True, "invented": 1}}]}
    for change, refusal in (
        ({"spec_hashes": {"new": "of a newer version"}}, "Upgrade it"),
        ({"term": term | {"number": term["number"] - 1}}, "Another manager has taken the lead"),
    ):
        assert refusal in (await worker.post("/orders", orders | change, role="worker")).message
    assert await held_on(worker) == []


async def test_several_managers_without_etcd_are_refused(nodes):
    node = nodes.make()
    node.write_config(cluster={"managers": [node.url("manager"), f"http://127.0.0.1:{free_port()}"]})
    node.launch()
    assert await node.exit() == 2
    assert "manager.etcd" in node.log


async def test_a_router_with_the_id_of_another_daemon_leaves_its_models_alone(nodes):
    host = await nodes("host", models={"m": {"fake": True}})
    before = await host.running("m")

    twin = await nodes("twin", role="router", node={"id": "host"}, cluster={"managers": [host.url("manager")]})

    await until(lambda: f"{host.state_dir} has the id 'host' too" in twin.log)
    assert (await twin.chat("m")).text
    assert (await host.instance("m"))["pid"] == before["instances"][0]["pid"]
