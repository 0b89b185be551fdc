"""Each line is answered once and charged once, whatever fails."""

import asyncio
import random
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.support.cluster import leader_among, quick, signal_engine
from tests.support.commands import poold
from tests.support.etcd import EtcdCluster
from tests.support.programs import missing
from tests.support.stand_ins.batch_files import Batch, line, lines, upload


async def charged(node):
    rows = (await node.get("/admin/usage"))["usage"]
    return tuple(sum(row[name] for row in rows) for name in ("requests", "completion_tokens"))


async def test_a_line_that_crashes_its_engine_fails_alone(nodes):
    model = {"fake": True, "capacity": 16, "args": ["--fake-crash-on", "poison"]}
    head, _ = await nodes.cluster(1, head_role="router,manager", models={"m": model})
    texts = {number: "poison" if number in (20, 23) else "Hello" for number in range(60)}
    batch = await Batch.submit(
        head, "".join(line(number, text=text, fake={"token_ms": 10}) for number, text in texts.items())
    )
    output, errors = await batch.results()
    assert (len(output), errors.keys()) == (58, {"20", "23"})
    assert "crashed 3 times while it ran this line" in errors["20"]["error"]["message"]
    assert (await head.chat("m")).status == 200


@pytest.mark.slow
async def test_restarts_do_not_wait_for_lines_and_lose_none(nodes):
    node = await nodes(models={"m": {"fake": True, "capacity": 8}}, node={"drain_timeout_s": 600})
    batch = await Batch.submit(node, line("held", fake={"hold_after": 1}) + lines(1500, fake={"token_ms": 10}))
    for done, restart in ((100, lambda: poold(node, "restart")), (500, lambda: node.restart(signal.SIGTERM))):
        await batch.has_done(done)
        await restart()
    await batch.has_done(1500)
    await node.release("m")
    assert len((await batch.results())[0]) == 1501
    assert await charged(node) == (1501, 3002)


async def test_on_a_full_disk_a_batch_waits_and_an_upload_is_refused(nodes, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode:
        missing("The right to mount a tmpfs", "run the tests as root")
    try:
        node = await nodes(batch={"dir": str(disk)}, models={"m": {"fake": True, "capacity": 4}})
        batch = await Batch.submit(node, lines(400, fake={"token_ms": 10}))
        await batch.has_done(1)
        with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))
        await batch.when(lambda batch: "No space left" in (batch["waiting_for"] or ""))
        assert "No space left" in (await upload(node, lines(100))).message
        (disk / "ballast").unlink()
        assert len((await batch.results())[0]) == 400
        assert await charged(node) == (400, 800)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_20000_lines_are_each_answered_once_through_kills_with_three_managers(nodes, tmp_path):
    dice, total = random.Random(19), 20_000
    async with EtcdCluster(tmp_path, members=1) as etcd:
        managers = [nodes.make(f"m{number}", role="manager") for number in range(3)]
        router, worker = nodes.make("router", role="router"), nodes.make("worker", role="worker")
        tables = quick(
            cluster={"managers": [each.url("manager") for each in managers]}, manager={"etcd": etcd.endpoints}
        )
        for node in nodes.all:
            node.write_config(**tables, batch={"dir": str(tmp_path / "shared")})
        await asyncio.gather(*(node.start() for node in nodes.all))
        await leader_among(managers)
        await router.register("m", capacity=64)
        batch = await Batch.submit(router, lines(total))

        async def kill_the_engine():
            signal_engine(await worker.instance("m"), signal.SIGKILL)

        async def kill_the_leader():
            await (await leader_among(managers)).restart()

        async def freeze_the_leader():
            frozen, before = await leader_among(managers), (await batch.has_done(0))["request_counts"]["completed"]
            frozen.process.send_signal(signal.SIGSTOP)
            await leader_among([each for each in managers if each is not frozen])
            frozen.process.send_signal(signal.SIGCONT)
            await batch.has_done(before + 1)

        blows = [kill_the_engine, kill_the_engine, kill_the_leader, freeze_the_leader, worker.restart, router.restart]
        dice.shuffle(blows)
        for place, blow in enumerate(blows):
            assert (await batch.has_done(place * total // 10 + dice.randrange(1, 500)))["status"] == "in_progress"
            await blow()
        output, errors = await batch.results(timeout=300)
        assert (output.keys(), errors) == ({f"m-{number}" for number in range(total)}, {})
        assert await charged(router) == (total, 2 * total)
