"""Models through the admin, manager and worker routes."""

import asyncio
import json
import re
import signal
import subprocess

import pytest

from tests.support.pool import processes_in, say
from tests.support.programs import program
from tests.support.stand_ins.models import model_folders as known
from tests.support.waiting import free_port, until

INSTANCE_FIELDS = {
    *("id", "alias", "model_name", "worker_id", "engine_version", "status", "sleep_level", "level_name", "gpu_id"),
    *("port", "pid", "error", "created_at", "last_used", "inflight_requests", "capacity", "is_fake"),
    *("ttft_last", "ttft_avg", "e2e_last", "e2e_avg"),
}


async def test_a_model_is_registered_changed_stopped_loaded_restarted_and_deleted(host):
    node = await host()
    model = await node.register("m", fake_response="one")
    [first] = model["instances"]
    assert first.keys() >= INSTANCE_FIELDS
    assert (model["worker_id"], model["worker_url"], model["vllm_port"]) == (
        node.name,
        node.url("worker"),
        first["port"],
    )

    assert (await node.call("PATCH", "/admin/models/m", {"capacity": 7}))["capacity"] == 7
    await node.instance_when("m", capacity=7, pid=first["pid"])

    await node.call("PATCH", "/admin/models/m", {"fake_response": "two", "capacity": None})
    second = await node.instance_when("m", status="RUNNING", capacity=256, pid=lambda pid: pid != first["pid"])
    assert (await node.chat("m")).text == "two"

    await node.admin("m", "restart")
    await node.instance_when("m", status="RUNNING", pid=lambda pid: pid != second["pid"])

    await node.admin("m", "stop")
    await until(lambda: not node.records())
    await node.restart()
    assert (await node.model("m"))["status"] == "STOPPED"
    refused = await node.chat("m")
    assert (refused.error, "Retry-After" in refused.headers) == ((503, "model_not_ready"), True)

    assert (await node.post("/admin/models/load", {"model_id": "m"})).status == 202
    assert (await node.chat("m")).text == "two"

    stream = await node.stream("m", fake={"hold_after": 1})
    last = await node.instance("m")
    assert (await node.call("DELETE", "/admin/models/m")).status == 200
    assert (await node.chat("m")).error == (await node.get("/admin/models/m")).error == (404, "model_not_found")
    await node.release(last)
    assert (await stream.rest()).text == "two"
    await until(lambda: not node.records())
    assert processes_in(last["pid"]) == []


async def test_bad_input_gets_the_contracts_error_and_changes_nothing(host):
    node = await host((24, 24))
    await node.register("m", gpu_id=0, exclusive=True)
    before = (await node.get("/admin/models")).json
    invalid = 400, "invalid_request"
    specs = [
        ({"alias": "../x"}, invalid),
        ({"alias": "x", "fak": True}, invalid),
        ({"alias": "x", "min_replicas": "2"}, invalid),
        ({"alias": "x", "model_name": "--help"}, invalid),
        ({"alias": "x", "gpu_id": "2"}, invalid),
        ({"alias": "x", "gpu_id": "0,1"}, (409, "gpu_conflict")),
        ({"alias": "x", "memory_gib": 30}, (409, "resource_insufficient")),
        ({"alias": "x", "tensor_parallel_size": 4}, (409, "resource_insufficient")),
        ({"alias": "m"}, (409, "alias_exists")),
        ({"alias": "x", "fake_response": "x" * 2**21}, (413, "request_too_large")),
    ]
    for role, path in (
        ("router", "/admin/models/register"),
        ("manager", "/models/register"),
        ("worker", "/instances/start"),
    ):
        for fields, error in specs:
            assert (await node.post(path, {"fake": True} | fields, role=role)).error == error, (path, fields)
        for body in (b"{", b"[]", b"null"):
            assert (await node.post(path, data=body, role=role)).error == invalid
    for changes in ({"alias": "n"}, {"capacty": 1}, {"capacity": -1}, {"gpu_id": "7"}):
        assert (await node.call("PATCH", "/admin/models/m", changes)).error == invalid
    for level in ({"level": 4}, {"level": "1"}, {"level_name": "nap"}, {"level": 1, "level_name": "SLEEP_2"}):
        assert (await node.admin("m", "sleep", level)).error == invalid
    assert (await node.post("/admin/models/load", {"model_id": "n"})).error == (404, "model_not_found")

    after = (await node.get("/admin/models")).json
    assert after == before


async def test_a_conflict_names_the_gpus_and_their_holder_asleep_or_not(host):
    node = await host((24, 24, 24))
    await node.register("holder", memory_gib=4)
    await node.register("mover", memory_gib=4)
    loaded = await node.post("/admin/models/load", {"model_id": "holder", "gpu_id": "2, 0"})
    assert (loaded["gpu_id"], loaded["exclusive"]) == ("0,2", True)
    await node.instance_when("holder", gpu_id="0,2", status="RUNNING")
    await node.admin("holder", "sleep")

    refused = await node.post("/admin/models/load", {"model_id": "mover", "gpu_id": "1,2", "exclusive": False})
    assert refused.error == (409, "gpu_conflict")
    assert "GPU 2 is held by 'holder' (exclusive)" in refused.message
    assert (await node.register("third", memory_gib=4))["instances"][0]["gpu_id"] == "1"


async def test_a_model_of_the_config_file_belongs_to_that_file(nodes):
    node = await nodes(models={"m": {"fake": True}})
    await node.running("m")
    for method, body in (("PATCH", {"priority": 1}), ("DELETE", None)):
        refused = await node.call(method, "/admin/models/m", body)
        assert (refused.error, str(node.config_file) in refused.message) == ((403, "forbidden"), True)
    await node.register("kept")

    node.config["models"] = {}
    await node.restart(signal.SIGUSR2)

    assert [each["id"] for each in (await node.get("/v1/models"))["data"]] == ["kept"]
    await until(lambda: len(node.records()) == 1)


@pytest.mark.parametrize("task", ["generate", "embed"])
async def test_the_curl_line_that_is_printed_when_a_model_is_ready_works(nodes, task):
    program("curl", "install curl")
    node = await nodes(models={"m": {"fake": True, "args": [f"--fake-task={task}"]}})
    line = await until(lambda: re.search(r"m is ready\. Try it: (.+)\n", node.log))
    assert json.loads(subprocess.check_output(line[1] + " --silent", shell=True))["model"] == "m"


async def test_an_instance_started_on_the_worker_is_routed_to_and_left_alone(host):
    node = await host()
    started = await node.post("/instances/start", {"alias": "direct", "fake": True}, role="worker")
    assert (started.status, started["instance"]["status"]) == (202, "STARTING")
    body = {"model": "direct", "messages": say("Hi")}
    through_worker = await node.post("/proxy/direct/v1/chat/completions", body, role="worker")
    await node.running("direct")
    assert (await node.chat("direct", "Hi")).text == through_worker.text
    assert (await node.get("/health", role="worker"))["instances_count"] == 1

    assert (await node.post("/instances/direct/stop", role="worker")).json.keys() == {"status", "message"}
    assert (await node.get("/instances/direct/status", role="worker")).status == 404

    managed = (await node.register("managed"))["instances"][0]
    await node.post("/instances/managed/stop", role="worker")
    await node.instance_when("managed", status="RUNNING", id=lambda new: new != managed["id"])
    assert (await node.get("/admin/models/direct")).status == 404


async def test_a_script_can_stand_in_for_a_worker(nodes):
    node = await nodes(role="manager")
    worker = {"worker_id": "scripted", "worker_url": f"http://127.0.0.1:{free_port()}", "gpu_info": {}}
    beat = {"gpu_info": [], "instances": {}}
    assert (await node.post("/workers/scripted/heartbeat", beat, role="manager")).error == (404, "not_found")
    assert (await node.post("/workers/register", worker, role="manager")).status == 200
    assert (await node.post("/workers/scripted/heartbeat", beat, role="manager")).status == 200
    [listed] = (await node.get("/workers", role="manager"))["workers"]
    assert (listed["worker_id"], listed["worker_url"], listed["status"]) == ("scripted", worker["worker_url"], "ACTIVE")


async def test_a_model_with_no_replicas_waits_for_its_first_request(nodes):
    node = await nodes()
    assert (await node.register("m", min_replicas=0, wait=False))["instances"] == []
    assert {reply.status for reply in await asyncio.gather(*(node.chat("m") for _ in range(5)))} == {200}
    assert len((await node.model("m"))["instances"]) == 1


async def test_a_plan_shows_the_sums_and_why_each_other_gpu_lost(host, tmp_path):
    node = await host((8, 24, 24, 24, 24))
    await node.register("owner", gpu_id=1, exclusive=True)
    await node.register("tenant", gpu_id=2, memory_gib=12)
    path = known.model_folder(tmp_path / "llama", known.LLAMA_8B, known.LLAMA_8B_BYTES)
    spec = {"alias": "llama", "fake": True, "model_path": path, "tensor_parallel_size": 1}

    plan = await node.post("/admin/models/plan", spec)

    assert (plan["fits"], plan["gpu_id"], plan["allocation"]["max_model_len"]) == (True, "3", 23552)
    assert "15.0 GiB of weights + 2.2 GiB of overhead + 3.3 GiB of KV cache" in plan["reason"]
    assert {each["device"]: each["reason"] for each in plan["verdicts"]} == {
        "GPU 0": "has room for 7.5 GiB, and 18.5 GiB are needed",
        "GPU 1": "GPU 1 is held by 'owner' (exclusive)",
        "GPU 2": "another model would have to sleep first",
        "GPU 3": "chosen",
        "GPU 4": "is as good, but comes later",
    }
    assert (await node.get("/admin/models/llama")).status == 404
    assert (await node.post("/admin/models/plan", spec | {"max_model_len": 131072}))["code"] == "resource_insufficient"

    # Reading 16 GB of holes into the page cache would take a while, so this one is placed and no more.
    placed = await node.register(**spec, wait=False)
    assert placed["instances"][0]["allocation"] == plan["allocation"]
