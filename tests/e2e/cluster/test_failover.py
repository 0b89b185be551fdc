"""Requests outlive engines and hosts."""

import asyncio
import os
import signal

import pytest

from tests.support.cluster import Load, named, power_off, quick, running_on, workers_when
from tests.support.turns import CHAT, agent_request, turn_in
from tests.support.waiting import until

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SLOWLY = {"max_tokens": 40, "fake": {"token_ms": 25}}


async def serving(head, stream):
    return next(each for each in (await head.model("m"))["instances"] if each["id"] == stream.instance)


async def kill_server(head, instance):
    os.kill(instance["pid"], signal.SIGKILL)


async def kill_core(head, instance):
    os.kill((await head.engine(instance))["core_pid"], signal.SIGKILL)


@pytest.mark.parametrize("replicas", [1, 2], ids=["after the restart", "on the other replica"])
async def test_a_request_survives_its_engine(nodes, replicas):
    head, *_ = await nodes.cluster(1)
    await head.register("m", min_replicas=replicas)
    expected = (await head.chat("m", max_tokens=40)).text

    async def replaced(instance):
        def back(model):
            return all(each["status"] == "RUNNING" and each["pid"] != instance["pid"] for each in model["instances"])

        await head.model_when("m", back)

    for kill in (kill_server, kill_core):
        stream = await (await head.stream("m", **SLOWLY)).read(5)
        instance = await serving(head, stream)
        await kill(head, instance)
        await stream.rest()
        assert (stream.text, stream.errors, stream.done) == (expected, [], True)
        await replaced(instance)

    async def busy():
        return [each for each in instances if (await head.engine(each))["running"]]

    instances = (await head.model("m"))["instances"]
    unstreamed = asyncio.create_task(head.chat("m", **SLOWLY))
    await kill_core(head, (await until(busy))[0])
    assert (await unstreamed).text == expected


async def test_a_tool_call_comes_once_and_whole_from_the_other_replica(nodes):
    head, _ = await nodes.cluster(1)
    await head.register("m", min_replicas=2)
    stream = await (await head.stream("m", **agent_request(CHAT), fake={"token_ms": 500})).read(1)
    await kill_server(head, instance := await serving(head, stream))
    assert turn_in(CHAT, (await stream.rest()).events).calls == [["write", '{"city": "Paris", "unit": "celsius"}']]
    await head.model_when("m", lambda model: instance["pid"] not in [each["pid"] for each in model["instances"]])


async def test_a_request_that_kills_engines_gets_two_at_most(nodes):
    head = await nodes()
    args = ["--fake-crash-on", "poison"]
    await asyncio.gather(
        head.register("m", min_replicas=3, args=args, fallbacks=["other"]), head.register("other", args=args)
    )
    assert (await head.chat("m", "poison")).error == (502, "engine_failed")

    async def crashed():
        return len(events := await head.events("crashed")) >= 2 and events

    await until(crashed)
    assert (await head.chat("m")).status == 200
    await head.running("m", 3)
    assert [event["model"] for event in await crashed()] == ["m", "m"]


async def test_a_frozen_host_is_noticed_without_the_manager(nodes):
    manager = await nodes("manager", role="manager", **quick())
    tables = quick(cluster={"managers": [manager.url("manager")]})
    router, *workers = await asyncio.gather(
        nodes("router", role="router", **tables), *(nodes(name, role="worker", **tables) for name in ("w1", "w2"))
    )
    await workers_when(router, w1="ACTIVE", w2="ACTIVE")
    await router.register("m", min_replicas=2)
    async with Load([router], "m") as load:
        await manager.exit(signal.SIGKILL)
        workers[0].process.send_signal(signal.SIGSTOP)
        await load.carries_on()
    assert "The worker w1 does not answer." in router.log
    workers[0].process.send_signal(signal.SIGCONT)

    async def served_by_w1():
        return (await router.chat("m")).headers["X-Poold-Worker"] == "w1"

    await until(served_by_w1)


async def test_a_dead_hosts_model_comes_up_elsewhere_and_its_return_is_cleaned_up(nodes):
    head, *workers = await nodes.cluster(2, **quick())
    dead = named(workers, (await head.register("m"))["worker_id"])
    [other] = [each for each in workers if each is not dead]
    await head.register("doomed", worker_id=dead.name)
    async with Load([head], "m") as load:
        await power_off(dead)
        await workers_when(head, **{dead.name: "INACTIVE"})
        moved = await running_on(head, "m", other.name)
        pending = await head.model_when("doomed", lambda model: model["status"] == "PENDING")
        assert f"{dead.name} is INACTIVE" in pending["error"]
        assert (await head.call("DELETE", "/admin/models/doomed")).status == 200

        await dead.start()
        await workers_when(head, **{dead.name: "ACTIVE"})
        await until(lambda: not dead.records())
        assert (await running_on(head, "m", other.name))["instances"][0]["pid"] == moved["instances"][0]["pid"]
        await load.carries_on()


async def test_replicas_spread_out_again_when_a_host_returns(nodes):
    head, w1, _ = await nodes.cluster(2)
    await head.register("m", min_replicas=2)
    async with Load([head], "m"):
        assert await w1.exit(signal.SIGTERM) == 0
        # With the default heartbeat_timeout_s, this is soon only because the worker said goodbye.
        await running_on(head, "m", "w2", "w2")
        await w1.start()
        await running_on(head, "m", "w1", "w2")


async def test_a_stream_survives_an_upgrade_of_its_workers_poold(nodes):
    head, worker = await nodes.cluster(1)
    [before] = (await head.register("m"))["instances"]
    async with Load([head], "m") as load:
        for number in (signal.SIGUSR2, signal.SIGKILL):
            await worker.restart(number)
            await load.carries_on()
    assert [each["pid"] for each in (await head.running("m"))["instances"]] == [before["pid"]]


async def test_a_client_that_leaves_stops_the_generation_on_another_host(nodes):
    head, worker = await nodes.cluster(1)
    await head.register("m", capacity=1)
    for aborted, (stream, hold_after) in enumerate([(True, 0), (True, 3), (False, 3)], 1):
        asking = asyncio.create_task(head.chat("m", stream=stream, fake={"hold_after": hold_after}))
        await worker.engine_when("m", held=1)
        queued = asyncio.create_task(head.chat("m"))
        await worker.instance_when("m", queued_requests=1)
        queued.cancel()
        await worker.instance_when("m", queued_requests=0, inflight_requests=1)
        asking.cancel()
        await worker.engine_when("m", running=0, aborted=aborted, requests=aborted)
        await worker.instance_when("m", inflight_requests=0)


async def test_stale_routes_fail_no_request_and_reach_no_other_model(nodes):
    head, w1, w2 = await nodes.cluster(2)
    router = await nodes("router", role="router", cluster=w1.config["cluster"])
    [old] = (await head.register("m", worker_id="w1", fake_response="mine"))["instances"]

    async def routed():
        return (await router.chat("m")).status == 200

    await until(routed)
    router.process.send_signal(signal.SIGSTOP)
    assert (await head.call("PATCH", "/admin/models/m", {"worker_id": "w2"})).status == 200
    await running_on(head, "m", "w2")
    await until(lambda: not w1.records())
    await head.register("stranger", worker_id="w1", fake_response="not mine")

    # With the manager held up, the router has nothing but its old routes for these requests.
    head.process.send_signal(signal.SIGSTOP)
    asking = [asyncio.create_task(router.chat("m")) for _ in range(10)]
    router.process.send_signal(signal.SIGCONT)
    assert (await router.get("/health")).status == 200
    head.process.send_signal(signal.SIGCONT)
    replies = await asyncio.gather(*asking)
    assert {(reply.text, reply.headers["X-Poold-Worker"]) for reply in replies} == {("mine", w2.name)}
    assert old["id"] not in {reply.headers["X-Poold-Instance"] for reply in replies}
    assert (await w1.engine("stranger"))["requests"] == 0
