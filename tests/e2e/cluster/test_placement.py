"""Where models go in a pool of real daemons, how they move, and how many replicas they get."""

import asyncio
import json
import signal

from tests.support.cluster import Load, held_on, hosts_of, pids_of, running_on, workers_when
from tests.support.pool import Nodes
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, model_folder
from tests.support.waiting import until

ONE_GPU = {"worker": {"simulated_gpus": [24]}, "sleep": {"min_awake_s": 0}}


async def join(nodes, head, name, **tables):
    cluster = {"managers": [head.url("manager")], "token": Nodes.TOKEN}
    node = await nodes(name, role="worker", cluster=cluster, **tables)
    await workers_when(head, **{name: "ACTIVE"})
    return node


async def patch(head, alias, **changes):
    reply = await head.call("PATCH", f"/admin/models/{alias}", changes)
    assert reply.status == 200, reply


async def test_pending_models_are_placed_when_a_worker_matches_or_room_appears(nodes):
    head, _ = await nodes.cluster(1, **ONE_GPU)
    wishes = {"labels": {"rack": "b"}, "worker_id": "special", "runtime": "old"}
    for name, wish in wishes.items():
        await head.register(name, wait=False, **{name: wish})
    for name, why in zip(wishes, ("lacks the label rack", "is not the worker_id", "has no runtime"), strict=True):
        assert why in (await head.model_when(name, lambda model: model["status"] == "PENDING"))["error"]
    await head.register("holder", exclusive=True, memory_gib=4)
    assert (await head.register("waiter", wait=False, memory_gib=4))["status"] == "PENDING"

    runtimes = {"old": {"command": ["unused"]}}
    await join(nodes, head, "special", worker={"labels": {"rack": "b"}}, vllm={"runtimes": runtimes})
    for name in wishes:
        await running_on(head, name, "special")
    assert (await head.model("waiter"))["status"] == "PENDING"
    await head.call("DELETE", "/admin/models/holder")
    await running_on(head, "waiter", "w1")


async def test_an_unloaded_model_whose_gpu_is_taken_moves_to_where_there_is_room(nodes):
    head, w1 = await nodes.cluster(1, **ONE_GPU)
    await head.register("idle", memory_gib=16)
    assert (await head.admin("idle", "sleep", {"level": 3})).status == 200
    busy = await head.register("busy", memory_gib=16)
    w2 = await join(nodes, head, "w2", **ONE_GPU)
    moved = await running_on(head, "idle", "w2")
    assert moved["instances"][0]["pid"] is None, "moving it is no reason to load it"
    assert (await head.chat("idle")).headers["X-Poold-Worker"] == "w2"
    assert pids_of(await head.model("busy")) == pids_of(busy)
    assert (await w1.engine("busy"))["sleeps"] == 0
    assert w1.violations() + w2.violations() == ""


async def test_models_that_keep_colliding_are_parted(nodes):
    head, _ = await nodes.cluster(1, **ONE_GPU)
    await head.register("a", memory_gib=16)
    await head.register("b", memory_gib=16)
    await join(nodes, head, "w2", **ONE_GPU)

    async def apart():
        replies = [await head.chat(name) for name in "ab"]
        assert [reply.status for reply in replies] == [200, 200]
        return len({reply.headers["X-Poold-Worker"] for reply in replies}) == 2

    await until(apart)
    await asyncio.gather(head.running("a"), head.running("b"))
    for _ in range(10):
        assert await apart()
    assert ["keeps colliding" in event["message"] for event in await head.events("placed")] == [False, False, True]


async def test_a_drain_starts_the_new_before_it_stops_the_old_and_outlasts_a_reboot(nodes):
    head, w1, w2 = await nodes.cluster(2)
    assert hosts_of(await head.register("m", args=["--fake-start-s", "0.5"])) == ["w1"]
    await head.register("pinned", worker_id="w1")
    async with Load([head], "m"):
        reply = await head.post("/admin/workers/w1/drain")
        assert (reply["moving"], list(reply["stuck"])) == (["m"], ["pinned"])
        await running_on(head, "m", "w2")
    story = [(each["kind"], each["worker_id"]) for each in await head.events() if each["model"] == "m"]
    assert story.index(("started", "w2")) < story.index(("removed", "w1"))
    assert (await head.chat("pinned")).status == 200

    await asyncio.gather(w1.restart(signal.SIGTERM), head.restart())
    await workers_when(head, w1="DRAINING", w2="ACTIVE")
    await running_on(head, "pinned", "w1")
    assert hosts_of(await head.register("during", min_replicas=2)) == ["w2", "w2"]
    assert (await head.post("/admin/workers/w1/undrain")).status == 200
    assert hosts_of(await head.register("after")) == ["w1"]
    assert w1.violations() + w2.violations() == ""


async def test_a_restart_and_a_changed_spec_roll_one_replica_at_a_time(nodes):
    head, *_ = await nodes.cluster(2)
    model = await head.register("m", min_replicas=2)

    async def rolled():
        def renewed(now):
            running = [each for each in now["instances"] if each["status"] == "RUNNING"]
            assert len(running) >= 2
            return len(now["instances"]) == 2 and not pids_of(now).keys() & pids_of(model).keys()

        after = await head.model_when("m", renewed)
        assert hosts_of(after) == ["w1", "w2"]
        return after

    async with Load([head], "m"):
        assert (await head.admin("m", "restart")).status == 200
        model = await rolled()
        await patch(head, "m", max_model_len=4096)
        model = await rolled()

        await patch(head, "m", capacity=7)
        await head.model_when("m", lambda now: [each["capacity"] for each in now["instances"]] == [7, 7])

        # A spec that cannot start is rolled back, which needs no start at all.
        await patch(head, "m", args=["--fake-fail-start", "a bad flag"])
        await head.model_when("m", lambda now: now["rolled_back"] and now["args"] == [])
        assert pids_of(await head.running("m", 2)) == pids_of(model)


async def test_with_no_room_for_both_a_restart_makes_requests_wait(nodes):
    head, worker = await nodes.cluster(1, **ONE_GPU)
    before = pids_of(await head.register("m", memory_gib=20))
    async with Load([head], "m") as load:
        assert (await head.admin("m", "restart")).status == 200
        await head.model_when("m", lambda model: not pids_of(model).keys() & before.keys())
        await load.carries_on()
    assert worker.violations() == ""


async def test_replicas_follow_the_load_and_a_sleeper_is_woken_before_another_starts(nodes):
    head, *workers = await nodes.cluster(
        2,
        manager={"scale_up_after_s": 0.2, "scale_down_after_s": 0.5},
        cluster={"heartbeat_interval_s": 0.3},
        sleep={"level1_after_s": 1},
    )
    await head.register("m", min_replicas=0, max_replicas=3, capacity=2)
    assert (await head.model("m"))["instances"] == []

    def levels(*wanted):
        return head.model_when("m", lambda now: sorted(each["sleep_level"] for each in now["instances"]) == [*wanted])

    async with Load([head], "m", clients=4):
        first = await levels(0, 0)
    assert hosts_of(first) == ["w1", "w2"]
    async with Load([head], "m", clients=1):
        # The spare one gets no requests, so the idle ladder takes it.
        await levels(0, 1)
    async with Load([head], "m", clients=4):
        assert pids_of(await levels(0, 0)) == pids_of(first)
    assert len(await head.events("placed")) == 2
    assert await head.events("removed") == []

    await patch(head, "m", sleep={"unload_after_s": 1.5})
    await levels()
    assert [await held_on(each) for each in workers] == [[], []]


async def test_a_waiting_request_moves_to_the_replica_that_frees_a_slot(nodes):
    head, *workers = await nodes.cluster(2)
    await head.register("m", min_replicas=2, capacity=1)
    holders = [await head.stream("m", fake={"hold_after": 1}) for _ in workers]
    assert len({each.instance for each in holders}) == 2
    waiting = asyncio.create_task(head.chat("m"))

    async def unqueued():
        free = [each for each in workers if not (await each.instance("m"))["queued_requests"]]
        return len(free) == 1 and free[0]

    other = await until(unqueued)
    await asyncio.sleep(0.3)
    await other.release("m")
    reply = await waiting
    assert reply.headers["X-Poold-Worker"] == other.name

    def audited():
        log = head.state_dir / "audit.jsonl"
        return [line for line in log.read_text().splitlines() if reply.headers["X-Request-Id"] in line]

    assert json.loads((await until(audited))[0])["queue_s"] >= 0.3, "the wait that was given up counts too"
    for each in holders:
        each.close()


async def test_a_model_with_a_path_follows_its_worker_id(nodes, tmp_path):
    head, *_ = await nodes.cluster(2, **ONE_GPU)
    await head.register("m", model_path=model_folder(tmp_path / "model", QWEN_SMALL, 1000), worker_id="w1")

    await patch(head, "m", worker_id="w2")

    await running_on(head, "m", "w2")
