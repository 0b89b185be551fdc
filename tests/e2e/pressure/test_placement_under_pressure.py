"""A model is placed, and is not given up or passed over, where some GPU has room for it."""

import asyncio
import fcntl
import json


async def test_an_engine_whose_gpu_another_program_has_taken_is_placed_elsewhere(nodes):
    node = await nodes(worker={"simulated_gpus": [24, 24, 24]})
    (folder := node.state_dir / "simulated-gpus").mkdir(exist_ok=True)
    with (folder / "claim-of-another-program").open("w") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        print(json.dumps({"0": 20, "1": 20}), file=claim, flush=True)
        await node.register("m", memory_gib=16, wait=False)

        assert (await node.chat("m")).text
        assert [each["gpu_id"] for each in (await node.running("m"))["instances"]] == ["2"]
    assert await node.events("crash_loop") == []


async def test_a_model_with_no_replica_yet_answers_in_place_of_its_fallback(nodes):
    aliases = ("a", "b", "c")
    models = {alias: {"fake": True, "min_replicas": 0, "fallbacks": ["spare"]} for alias in aliases}
    node = await nodes(models=models | {"spare": {"fake": True}})
    await node.running("spare")
    replies = await asyncio.gather(*(node.chat(alias) for alias in aliases * 4))
    assert [each["model"] for each in replies] == list(aliases * 4)
