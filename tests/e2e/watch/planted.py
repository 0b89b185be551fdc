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

    def ask(model, name, tokens=1):
        fields = {"max_tokens": tokens, "fake": {"token_ms": 100}}
        return asyncio.create_task(node.chat(model, "a private prompt", headers={"X-Request-Id": name}, **fields))

    await ask("cold", "cold")
    await ask("first", "evicts")
    paused = ask("first", "paused", 25)
    await node.engine_when("first", running=1)
    await ask("second", "pauses", 1)
    await paused

    waiting = [ask("narrow", "holds", 20)]
    await node.engine_when("narrow", running=1)
    waiting.append(ask("narrow", "queued"))
    await node.instance_when("narrow", queued_requests=1)
    assert (await ask("narrow", "refused")).status == 429
    await asyncio.gather(*waiting)
    for number in range(30):
        await ask("first", f"plain-{number}")
    return node
