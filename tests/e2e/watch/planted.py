"""A run in which requests wait for each of the known causes. Each such request is named by its id."""

import asyncio


async def plant_causes(nodes):
    sleep = {"min_awake_s": 0, "pause_after_s": 0.2}
    node = await nodes("gpu-1", worker={"simulated_gpus": [24, 24], "max_queue": 1}, sleep=sleep)
    slow = ["--fake-wake-s", "0.6", "--fake-sleep-s", "0.2"]
    await node.register("idle", memory_gib=2, gpu_id=1, always_on=True)
    await node.register("narrow", memory_gib=2, gpu_id=1, capacity=1)
    await node.register("cold", memory_gib=2, gpu_id=1, min_replicas=0, wait=False, args=["--fake-start-s", "1"])
    for alias in ("first", "second"):
        await node.register(alias, memory_gib=18, gpu_id=0, args=slow)

    def ask(model, name, **fields):
        fields = {"headers": {"X-Request-Id": name}, "max_tokens": 1, **fields}
        return asyncio.create_task(node.chat(model, "a private prompt", **fields))

    async def hold(model, name):
        """The request goes on for a second after its release."""
        asking = ask(model, name, max_tokens=10, fake={"hold_after": 0, "token_ms": 100})
        await node.engine_when(model, held=1)
        return asking

    await ask("first", "evicts")
    await ask("cold", "cold")
    paused = await hold("first", "paused")
    await ask("second", "pauses")
    await node.instance_when("first", sleep_level=0)
    await node.release("first")
    await paused

    waiting = [await hold("narrow", "holds"), ask("narrow", "queued")]
    await node.instance_when("narrow", queued_requests=1)
    assert (await ask("narrow", "refused")).status == 429
    await node.release("narrow")
    await asyncio.gather(*waiting)
    # This model never leaves its GPU, so none of these can be late.
    for number in range(70):
        await ask("cold", f"plain-{number}")
    return node
