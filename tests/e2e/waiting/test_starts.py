"""Starts beside wakes, and moves between GPUs, through real daemons and fake engines."""

import asyncio

import pytest

NEVER_ENDS = "--fake-start-s=600"


async def sleeper(node):
    await node.register("sleeper", memory_gib=8)
    await node.admin("sleeper", "sleep")
    return node


async def test_a_start_that_nobody_asked_for_does_not_hold_up_a_wake(host):
    node = await sleeper(await host())
    await node.register("new", memory_gib=8, args=[NEVER_ENDS], wait=False)
    first = await node.instance_when("new", pid=bool)

    assert (await node.chat("sleeper")).status == 200

    again = await node.instance_when("new", pid=lambda pid: pid not in (None, first["pid"]))
    assert (again["crashes"], again["status"]) == (0, "STARTING")


async def test_a_start_with_a_known_cache_goes_on_beside_a_wake(host):
    node = await sleeper(await host())
    await node.register("new", memory_gib=8, args=[NEVER_ENDS, "--kv-cache-memory-bytes=1G"], wait=False)
    pid = (await node.instance_when("new", pid=bool))["pid"]

    assert (await node.chat("sleeper")).status == 200

    assert (await node.instance("new"))["pid"] == pid


@pytest.mark.slow
async def test_models_stay_where_they_are_when_every_gpu_is_contended(host):
    node = await host((24, 24), sleep={"min_awake_s": 0.1})
    aliases = "abcdef"
    for alias in aliases:
        await node.register(alias, memory_gib=18, max_replicas=1, args=["--fake-sleep-s=0.1", "--fake-wake-s=0.1"])

    async def steady_load(alias):
        while True:
            assert (await node.chat(alias)).status == 200

    load = [asyncio.create_task(steady_load(alias)) for alias in aliases]
    try:
        for alias in aliases:
            await node.model_when(alias, lambda model: model["instances"][0]["collisions"] > 20, timeout=150)
        assert not any(each.done() for each in load)
    finally:
        for each in load:
            each.cancel()
    assert len(await node.events("placed")) == len(aliases)
