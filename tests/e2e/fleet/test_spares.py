"""Real daemons give spares to models that have no setting. Each host has a cache of its own."""

import asyncio
import signal
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.commands import poold
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def empty_disk():
    """A spare leaves a fifth of the disk free, and the tests' own disk may be fuller than that."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


async def test_a_spare_copies_its_weights_says_why_and_outlives_the_manager(nodes, hub, hub_host, empty_disk):
    cluster = {"token": nodes.TOKEN, "heartbeat_interval_s": 0.3}
    head = await nodes("head", role="router,manager", cluster=cluster)

    def worker(name):
        tables = {"cluster": cluster | {"managers": [head.url("manager")]}, "sleep": {"min_awake_s": 0}}
        return nodes(name, role="worker", **hub_host(empty_disk / name) | tables)

    await asyncio.gather(worker("a"), worker("b"))
    await until(lambda: has_workers(head, 2))
    await head.register("m", fake=False, model_name="org/open", memory_gib=18)
    [first] = (await head.model("m"))["instances"]
    other = "a" if first["worker_id"] == "b" else "b"
    await head.register("rival", memory_gib=18, worker_id=first["worker_id"])
    await head.register("quiet", memory_gib=18, worker_id=other)

    async def collide():
        for alias in ("m", "rival"):
            assert (await head.chat(alias)).status == 200
        return len((await head.model("m"))["instances"]) == 2

    await until(collide)
    [spare] = [each for each in (await head.running("m", 2))["instances"] if each["spare"]]
    assert spare["worker_id"] == other and hub.downloaded.count("model.safetensors") == 1
    assert "since it kept colliding" in " ".join((await poold(head, "models", "show", "m")).out.split())
    assert "max_replicas" not in (await poold(head, "export")).out

    await head.exit(signal.SIGTERM)
    await head.start()
    kept = {each["pid"]: each["spare"] for each in (await head.running("m", 2))["instances"]}
    assert kept == {first["pid"]: None, spare["pid"]: spare["spare"]}
    await poold(head, "workers", "drain", first["worker_id"])
    model = await head.model_when("m", lambda now: [each["spare"] for each in now["instances"]] == [None])
    assert model["instances"][0]["pid"] == spare["pid"]


async def test_a_spare_that_fails_is_not_tried_again_and_is_no_error_of_its_model(nodes, hub, hub_host):
    cluster = {"token": nodes.TOKEN, "heartbeat_interval_s": 0.3}
    head = await nodes("head", cluster=cluster, sleep={"min_awake_s": 0}, **hub_host("a"))
    await head.register("m", fake=False, model_name="org/open", memory_gib=18)
    await head.register("rival", memory_gib=18, max_replicas=1)
    broken = hub_host("a") | {
        "vllm": {"command": ["/bin/false"]},
        "cluster": cluster | {"managers": [head.url("manager")]},
    }
    broken["worker"] |= {"crash_limit": 1}
    await nodes("b", role="worker", **broken)
    await until(lambda: has_workers(head, 2))
    await head.register("quiet", memory_gib=18, worker_id="b")

    async def collide():
        for alias in ("m", "rival"):
            assert (await head.chat(alias)).status == 200
            assert (await head.model("m")).get("error") is None
        events = await head.events("placed", "removed")
        return [each["message"] for each in events if (each["model"], each["worker_id"]) == ("m", "b")]

    async def has_failed():
        return any("has failed" in each for each in await collide())

    await until(has_failed)
    # The manager looks for better places every 2 s.
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        assert len(await collide()) == 2


async def has_workers(head, count):
    return len((await head.get("/admin/workers"))["workers"]) == count
