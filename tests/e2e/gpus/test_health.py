"""GPUs that are faulty or restricted, as the real NVML binding reports them."""

import asyncio
import json
import signal

import pytest

from tests.support.commands import poold, running
from tests.support.scrape import scrape
from tests.support.stand_ins.nvml import GPU_IS_LOST, gpu, gpus_of
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TWO = gpu("a", 80), gpu("b")
PROHIBITED, EXCLUSIVE_PROCESS = 2, 3


async def in_service(node):
    return [each["index"] for each in await gpus_of(node)]


async def until_in_service(node, indices):
    async def holds():
        return await in_service(node) == indices

    await until(holds)


async def doctor_says(node, env):
    with running(node, "doctor", "--json", env=env) as doctor:
        await doctor.exit()
    return [f"{each['verdict']}: {each['found']} {each['fix']}" for each in json.loads(doctor.output)["findings"]]


@pytest.mark.slow
async def test_after_a_critical_xid_the_models_move_and_the_gpu_stays_out_until_it_is_cleared(nodes, driver):
    node = await nodes(env=driver.says(*TWO))
    assert (await node.register("m", memory_gib=8))["instances"][0]["gpu_id"] == "0"
    running_on_it = await (await node.stream("m", max_tokens=3, fake={"hold_after": 1})).read(1)
    old = await node.instance("m")

    # A program's own fault on GPU 1, and an error of the hardware on GPU 0.
    env = driver.says(*TWO, "xid 1 31", "xid 0 45", "xid 0 119")

    await node.model_when("m", lambda model: "1" in [each["gpu_id"] for each in model["instances"]])
    assert (await node.chat("m")).status == 200
    await node.release(old)
    assert (await running_on_it.rest()).done and not running_on_it.errors
    [event] = await node.events("device_changed")
    assert "takes GPU 0 out of service. It reported the critical Xid 119" in event["message"]
    assert "GPU 0 reported the critical Xid 119" in (await poold(node, "status")).out
    assert any("problem" in each and "Xid 119" in each for each in await doctor_says(node, env))
    samples = (await scrape(node, "/metrics", "worker")).samples
    assert {each.labels["gpu"]: each.value for each in samples if "out_of_service" in each.name} == {"0": 1, "1": 0}

    await node.restart(signal.SIGKILL)
    assert await in_service(node) == [1]
    await node.running("m")
    assert "uses GPU 0 again" in (await poold(node, "workers", "clear", node.name)).out
    await node.restart(signal.SIGKILL)
    assert await in_service(node) == [0, 1]

    driver.says(*TWO, "xid 1 31", "xid 0 45", "xid 0 119", "xid 0 119")
    await until_in_service(node, [1])


async def test_memory_errors_keep_a_gpu_out_until_a_reset_or_until_they_are_cleared(nodes, driver):
    gpus = [gpu(name) for name in "abcde"]
    node = await nodes(
        env=driver.says(*gpus, "ecc 0 2", "rows 1 1 1 0", "rows 2 0 0 1", "rows 3 4 0 0", "rows 4 0 1 0")
    )
    faults = (await node.get("/admin/workers"))["workers"][0]["gpu_faults"]
    assert list(faults) == ["0", "1", "2"] and "2 uncorrectable ECC errors" in faults["0"]

    await poold(node, "workers", "clear", node.name, "--gpu", "0")
    assert await in_service(node) == [0, 3, 4]
    assert (await node.post(f"/admin/workers/{node.name}/clear", {"gpu_id": "7"})).status == 400

    driver.says(*gpus, "ecc 0 3")
    await until_in_service(node, [1, 2, 3, 4])


@pytest.mark.parametrize(("state", "named"), [("mig 0", "MIG mode"), (f"mode 0 {PROHIBITED}", "PROHIBITED")])
async def test_a_host_whose_only_gpu_is_unusable_says_why_and_does_not_turn_to_its_cpu(nodes, driver, state, named):
    node = await nodes(env=(env := driver.says(gpu("a"), state)))
    await node.register("m", memory_gib=8, wait=False)

    await node.model_when("m", lambda model: model["status"] == "PENDING" and named in (model["error"] or ""))
    status, doctor = await asyncio.gather(poold(node, "status"), doctor_says(node, env))
    assert named in status.out
    assert any(each.startswith("problem: GPU 0") and named in each and "nvidia-smi" in each for each in doctor)
    assert named in (await node.post(f"/admin/workers/{node.name}/clear", {})).message

    driver.says(gpu("a"))
    assert (await node.running("m"))["instances"][0]["gpu_id"] == "0"


async def test_a_gpu_that_cannot_be_read_at_the_start_is_named_and_used_once_it_answers(nodes, driver):
    node = await nodes(env=driver.says(gpu("a"), gpu("b", error=GPU_IS_LOST)))
    assert "GPU 1 cannot be read (GPU is lost)" in (await node.get("/admin/workers"))["workers"][0]["error"]
    driver.says(gpu("a"), gpu("b"))
    await until_in_service(node, [0, 1])


async def test_on_a_gpu_that_admits_one_process_models_are_unloaded_in_place_of_sleeping(nodes, driver):
    env = driver.says(gpu("a"), f"mode 0 {EXCLUSIVE_PROCESS}")
    node = await nodes(env=env, sleep={"min_awake_s": 0})
    for alias in "ab":
        await node.register(alias, memory_gib=2)

    for alias, other in ("ab", "ba"):
        assert (await node.chat(alias)).status == 200
        assert (await node.instance(other))["pid"] is None
    assert "EXCLUSIVE_PROCESS" in (await node.admin("b", "sleep"))["message"]
    assert any(each.startswith("warning") and "-c DEFAULT" in each for each in await doctor_says(node, env))


async def test_a_model_that_is_pinned_to_a_faulty_gpu_names_the_fault_and_falls_back(nodes, driver):
    node = await nodes(env=driver.says(*TWO))
    await node.register("other", memory_gib=2, gpu_id="1")
    await node.register("m", memory_gib=2, gpu_id="0", fallbacks=["other"])

    driver.says(*TWO, "ecc 0 1")

    await node.model_when("m", lambda model: not model["instances"] and "ECC error" in (model["error"] or ""))
    assert (await node.chat("m"))["model"] == "other"
