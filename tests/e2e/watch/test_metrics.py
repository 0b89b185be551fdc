import asyncio
import os
import signal
import subprocess

import pytest

from tests.support.programs import program
from tests.support.scrape import scrape, scrape_when
from tests.support.waiting import until

GIB = 1 << 30
ONE_GPU = {"worker": {"simulated_gpus": [24]}, "sleep": {"min_awake_s": 0}}


async def test_requests_are_counted_and_only_models_make_series(nodes):
    node = await nodes(router={"api_keys": ["user-key"], "admin_key": "admin-key"})
    await node.register("org/m:v1", capacity=1)
    replies = [await node.chat("org/m:v1", max_tokens=5) for _ in range(3)]
    await (await node.stream("org/m:v1", max_tokens=7)).rest()
    await node.chat("org/m:v1", fake={"status": 400})
    await node.chat("org/m:v1", headers={})
    for number in range(5):
        await node.chat(f'unknown-{number}"}} 1\npoold_forged')

    page = await scrape_when(node, lambda page: page("poold_requests_total") == 11)
    assert {
        (each.labels["model"], each.labels["status"]): each.value for each in page.find("poold_requests_total")
    } == {
        ("org/m:v1", "200"): 4,
        ("org/m:v1", "400"): 1,
        ("", "200"): 0,
        ("", "401"): 1,
        ("", "404"): 5,
    }
    assert "unknown-" not in page.text
    assert page("poold_tokens_total", kind="completion") == 3 * 5 + 7
    assert page("poold_tokens_total", kind="prompt") == 4 * replies[0]["usage"]["prompt_tokens"]
    assert page("poold_ttft_seconds_count") == page("poold_ttft_seconds_bucket", le="+Inf") == 4
    assert 0 < page("poold_ttft_seconds_sum") <= page("poold_request_duration_seconds_sum")
    promtool = program("promtool", "install Prometheus")
    linted = subprocess.run([promtool, "check", "metrics"], input=page.text, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr

    # A request that ends after its model was deleted must not bring the series back.
    held = await node.stream("org/m:v1", fake={"hold_after": 1})
    instance = await node.instance("org/m:v1")
    await node.call("DELETE", "/admin/models/org/m:v1")
    await scrape_when(node, lambda page: not page.find("poold_requests_total", model="org/m:v1"))
    await node.release(instance)
    await held.rest()
    await scrape_when(node, lambda page: "org/m:v1" not in page.text)


@pytest.mark.slow
async def test_gpus_queues_wakes_evictions_and_restarts(nodes):
    node = await nodes("gpu-1", **ONE_GPU)
    await node.register("a", memory_gib=18, capacity=1)
    await node.register("b", memory_gib=18, wait=False)
    assert (await node.chat("b")).status == (await node.chat("a")).status == 200
    await node.admin("a", "sleep", {"level": 2})
    held = await node.stream("a", fake={"hold_after": 1})
    waiting = asyncio.create_task(node.chat("a"))

    page = await scrape_when(node, lambda page: page("poold_queued_requests", model="a"))
    assert page("poold_running_requests", model="a") == 1
    assert page("poold_requests_in_flight", model="a") == 2
    assert page("poold_gpu_memory_capacity_bytes", worker="gpu-1", gpu="0") == 24 * GIB
    assert page("poold_gpu_memory_used_bytes", use="awake") == pytest.approx(18 * GIB, rel=0.01)
    assert 0 < page("poold_gpu_memory_used_bytes", use="asleep") < 3 * GIB
    assert page("poold_instances", model="a", state="active") == page("poold_instances", model="a") == 1
    assert page("poold_instances", model="b", state="sleep_1") == 1
    assert [page("poold_wake_duration_seconds_count", model="a", level=level) for level in "123"] == [1, 1, 1]
    assert page("poold_evictions_total", model="a") == page("poold_evictions_total", model="b") == 1
    assert page("poold_engine_restarts_total") == 0

    async def plotted():
        return any(point["waiting"] for point in (await node.get("/admin/history"))["models"].get("a", ()))

    await until(plotted)
    await node.release("a")
    await held.rest()
    await waiting

    os.kill((await node.instance("a"))["pid"], signal.SIGKILL)
    page = await scrape_when(node, lambda page: page("poold_engine_restarts_total", model="a"))
    assert page("poold_engine_failures_total", model="a") == 1
    assert page("poold_request_wait_seconds_sum", model="a") > 0


async def test_each_role_alone_has_its_metrics_and_the_overview_is_fresh(nodes):
    head, worker = await nodes.cluster(1, head_role="router,manager")
    instance = (await head.register("m"))["instances"][0]
    await head.register("nowhere", labels={"rack": "z"}, wait=False)
    await head.register("on-demand", min_replicas=0, wait=False)
    held = await head.stream("m", fake={"hold_after": 1})

    # The next heartbeat is 30 s away.
    async def shows_the_request():
        models = (await head.get("/admin/overview"))["models"]
        return models[0]["instances"][0]["inflight_requests"] == 1

    await until(shows_the_request, timeout=15)
    await worker.release(instance)
    await held.rest()

    for node, role in ((head, "manager"), (worker, "worker")):
        assert (await node.get("/metrics", role=role, headers={})).error == (401, "invalid_api_key")
    pool = await scrape(head, role="manager")
    assert pool("poold_manager_leader") == pool("poold_worker_status", worker="w1", status="active") == 1
    assert pool("poold_model_status", status="pending") == 2
    assert [each.labels["model"] for each in pool.find("poold_model_unplaced") if each.value] == ["nowhere"]
    assert (await scrape(worker, role="worker"))("poold_instances", worker="w1", model="m", state="active") == 1


async def test_engines_metrics_come_through_the_worker(nodes):
    node = await nodes("gpu-1", **ONE_GPU)
    first, _ = await asyncio.gather(node.register("org/a", memory_gib=4), node.register("b", memory_gib=4))
    await node.admin("b", "sleep")
    await node.stream("org/a", fake={"hold_after": 1})

    own = await scrape(node, "/instances/org%2Fa/metrics", "worker")
    assert own("vllm:num_requests_running") == 1
    merged = await scrape(node, "/metrics/engines", "worker")
    running = merged.find("vllm:num_requests_running", worker="gpu-1")
    assert {each.labels["model"]: each.value for each in running} == {"org/a": 1, "b": 0}
    assert merged("vllm:num_requests_running", instance_id=first["instances"][0]["id"]) == 1
    assert merged.text.count("# TYPE vllm:num_requests_running ") == 1
    assert (await node.instance("b"))["sleep_level"] == 1
    assert not node.violations()

    await node.admin("b", "sleep", {"level": 3})
    assert (await node.get("/instances/b/metrics", role="worker")).error == (503, "model_not_ready")
    assert (await node.get("/instances/c/metrics", role="worker")).error == (404, "model_not_found")
    assert not (await scrape(node, "/metrics/engines", "worker")).find(model="b")
