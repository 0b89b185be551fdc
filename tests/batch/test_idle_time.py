"""Batches take only what clients leave."""

import pytest

from tests.support.stand_ins.batch_files import Batch, line, lines
from tests.support.waiting import until

HELD = {"fake": {"hold_after": 1}}
LARGE = {"fake": True, "memory_gib": 16, "capacity": 4}


async def test_lines_leave_a_slot_free_and_give_up_the_others_at_once(nodes):
    node = await nodes(models={"m": {"fake": True, "capacity": 4}}, batch={"quiet_s": 0})
    batch = await Batch.submit(node, lines(10, **HELD))
    await node.instance_when("m", batch_requests=3, inflight_requests=0, last_used=None)
    streams = [await (await node.stream("m", **HELD)).read(1) for _ in range(4)]
    await node.instance_when("m", batch_requests=0, inflight_requests=4, queued_requests=0)
    for stream in streams:
        stream.close()
    await node.instance_when("m", batch_requests=3)

    async def has_ended():
        await node.release("m")
        return (await batch.get())["status"] == "completed"

    await until(has_ended)
    output, _ = await batch.results()
    rows = (await node.get("/admin/usage"))["usage"]
    assert (len(output), sum(row["requests"] for row in rows)) == (10, 14)


async def test_lines_evict_only_a_quiet_model_and_yield_the_gpu_at_once(nodes):
    models = {"chat": LARGE, "m": LARGE | {"min_replicas": 0}}
    node = await nodes(
        worker={"simulated_gpus": [24]}, sleep={"min_awake_s": 600}, batch={"quiet_s": 600}, models=models
    )
    await node.chat("chat")
    batch = await Batch.submit(node, lines(6, **HELD))
    await batch.when(lambda batch: "waiting for GPU 0 to fall idle" in (batch["waiting_for"] or ""))
    assert (await node.instance("chat"))["level_name"] == "ACTIVE"

    await node.post(f"/v1/batches/{batch.id}/cancel")
    await batch.ended()
    node.write_config(batch={"quiet_s": 0.2}, sleep={"min_awake_s": 0})
    await node.post("/admin/reload")
    batch = await Batch.submit(node, lines(6, **HELD))
    await node.instance_when("m", batch_requests=3)
    node.write_config(sleep={"min_awake_s": 600, "pause_after_s": 600})
    await node.post("/admin/reload")
    assert (await node.chat("chat")).status == 200
    assert (await batch.get())["request_counts"] == {"total": 6, "completed": 0, "failed": 0}
    assert node.violations() == ""


async def test_a_batch_spreads_over_idle_gpus_and_goes_model_by_model(nodes):
    spread = LARGE | {"min_replicas": 0, "max_replicas": 2}
    node = await nodes(worker={"simulated_gpus": [24, 24, 24]}, batch={"quiet_s": 0}, models={"wide": spread})
    wide = await Batch.submit(node, lines(40, "wide", **HELD))
    await node.model_when("wide", lambda model: len(model["instances"]) == 2)
    for name in ("wide", "wide~2"):
        await node.instance_when(name, batch_requests=3)
    await node.post(f"/v1/batches/{wide.id}/cancel")

    for alias in "ab":
        await node.register(alias, gpu_id=2, min_replicas=0, wait=False, **LARGE)
    mixed = await Batch.submit(node, "".join(line(number, "ab"[number % 2]) for number in range(300)))
    output, _ = await mixed.results()
    rises = [event["model"] for event in await node.events("started", "woke") if event["model"] != "wide"]
    assert (len(output), sorted(rises), node.violations()) == (300, ["a", "b"], "")


@pytest.mark.slow
async def test_keys_share_a_model_line_by_line_and_a_gpu_turn_by_turn(nodes):
    models = {"m": LARGE, "other": LARGE | {"min_replicas": 0}}
    node = await nodes(worker={"simulated_gpus": [24]}, sleep={"min_awake_s": 0}, batch={"quiet_s": 0}, models=models)
    keys = [{"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name}))['key']}"} for name in "abc"]
    endless = await Batch.submit(node, lines(20_000, fake={"token_ms": 50}), keys[0])
    await endless.has_done(1)
    for model, key in (("m", keys[1]), ("other", keys[2])):
        output, _ = await (await Batch.submit(node, lines(10, model), key)).results()
        assert len(output) == 10
    done = (await endless.get())["request_counts"]["completed"]
    assert (await endless.has_done(done + 10))["seconds_left"] > 0
