"""Commands that span hosts."""

import signal

import pytest

from tests.support.commands import poold, running

pytestmark = pytest.mark.slow


async def test_logs_of_all_replicas_are_followed_from_a_host_without_a_router(nodes):
    head, first, second = await nodes.cluster(2)
    await head.register("org/m", min_replicas=2)

    def engine_writes(worker, line):
        [log] = (worker.state_dir / "logs").glob("*.log")
        with log.open("a") as file:
            file.write(f"{line}\n")

    engine_writes(second, "earlier")
    with running(first, "logs", "org/m", "-f") as logs:
        await logs.shows("| earlier")
        for worker in (first, second):
            engine_writes(worker, f"news from {worker.name}")
            await logs.shows(f"| news from {worker.name}")

    lines = logs.output.splitlines()
    assert [line.split()[0] for line in lines if "news" in line or "earlier" in line] == ["w2", "w1", "w2"]


async def test_a_drain_waits_and_lists_what_blocks_it(nodes):
    head, first, _ = await nodes.cluster(2)
    await poold(head, "workers", "drain", "w2")
    await head.register("free")
    await head.register("tied", worker_id="w1")
    await poold(head, "workers", "undrain", "w2")
    stream = await head.stream("free", fake={"hold_after": 1})
    held = await first.instance("free")

    with running(head, "workers", "drain", "w1", "--wait") as draining:
        await draining.shows("free: finishing 1 request")
        await first.release(held)
        assert await draining.exit() == 5

    assert (await stream.rest()).done and not stream.errors
    blocks = draining.output.partition("still holds these:")[2]
    assert "tied:" in blocks and "free" not in blocks
    assert (await head.model("free"))["worker_id"] == "w2"
    await poold(head, "models", "set", "tied", "--unset", "worker_id", "--no-wait")
    assert "w1 is empty" in (await poold(head, "workers", "drain", "w1", "--wait")).out

    assert "still running" in (await poold(head, "workers", "forget", "w1", code=2)).err
    await first.exit(signal.SIGTERM)
    await poold(head, "workers", "forget", "w1")
    assert [each["worker_id"] for each in (await poold(head, "workers", "--json")).json["workers"]] == ["w2"]
