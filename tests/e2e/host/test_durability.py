"""What was acknowledged stays, whatever happens to the process or the disk."""

import asyncio
import itertools
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest

from tests.support.pool import ROOT
from tests.support.programs import missing
from tests.support.waiting import until


@pytest.mark.slow
async def test_sigkill_during_admin_writes_loses_nothing_acknowledged(nodes):
    node = await nodes(role="router,manager")
    chance, numbers = random.Random(9), itertools.count()
    promised, in_doubt = {}, set()

    async def write():
        with suppress(aiohttp.ClientError):
            while True:
                alias = f"m{next(numbers)}"
                steps = [
                    ("POST", "/admin/models/register", {"alias": alias, "fake": True, "priority": 1}, 1),
                    ("PATCH", f"/admin/models/{alias}", {"priority": 2}, 2),
                    ("DELETE", f"/admin/models/{alias}", None, None),
                ]
                for method, path, body, priority in steps[: chance.randint(1, 3)]:
                    in_doubt.add(alias)
                    assert (await node.call(method, path, body)).status < 300
                    promised[alias] = priority
                    in_doubt.remove(alias)

    for _ in range(5):
        writers = asyncio.gather(*(write() for _ in range(4)))
        enough = len(promised) + chance.randint(5, 40)
        await until(lambda enough=enough: len(promised) >= enough, every=0.001)
        await node.exit(signal.SIGKILL)
        await writers
        await node.start()
        found = {each["alias"]: each["priority"] for each in (await node.get("/admin/models"))["models"]}
        settled = promised.keys() - in_doubt
        assert {alias: found.get(alias) for alias in settled} == {alias: promised[alias] for alias in settled}


@pytest.mark.slow
async def test_a_full_disk_refuses_changes_and_does_not_stop_serving(nodes):
    node = nodes.make(worker={"simulated_gpus": []})
    node.state_dir.mkdir(parents=True)
    mount = 'mount -t tmpfs -o size=2m tmpfs "$1" && shift && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", node.state_dir]
    if subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        missing("The right to mount a tmpfs in a namespace", "allow user namespaces")
    node.command = [*on_small_disk, sys.executable, "-m", "poold"]
    await node.start()
    try:
        await node.register("m")
        expected = (await node.chat("m")).text
        ballast = Path(f"/proc/{node.process.pid}/root{node.state_dir}/ballast")
        with suppress(OSError):
            ballast.write_bytes(bytes(4 << 20))

        refused = await node.post(
            "/admin/models/register", {"alias": "new", "fake": True, "fake_response": "x" * 99_999}
        )
        assert (refused.error, "full" in refused.message) == ((503, "manager_unavailable"), True)
        for level in (2, 3):
            assert (await node.admin("m", "sleep", {"level": level}))["level"] == level
            assert (await node.chat("m")).text == expected
        assert "No space left on device" in node.log

        ballast.unlink()
        await node.register("new")
        assert [each["alias"] for each in (await node.get("/admin/models"))["models"]] == ["m", "new"]
    finally:
        # Its records are inside the namespace, so only the daemon can find its engines.
        await node.exit(signal.SIGTERM)


async def test_a_damaged_store_is_refused_and_the_engines_are_left_running(nodes):
    node = await nodes()
    pid = (await node.register("m"))["instances"][0]["pid"]
    await node.exit(signal.SIGUSR2)
    store = node.state_dir / "poold.db"
    whole = store.read_bytes()
    store.write_bytes(whole[: len(whole) // 2])

    node.launch()
    assert await node.exit() == 2
    assert str(store) in node.log.splitlines()[-1]
    assert store.read_bytes() == whole[: len(whole) // 2]

    store.write_bytes(whole)
    await node.start()
    assert (await node.running("m"))["instances"][0]["pid"] == pid


async def test_a_state_folder_of_format_1_opens_whole(nodes):
    """The folder is never made anew: every later version has to open it as it is."""
    node = nodes.make("box", worker={"simulated_gpus": [24, 24]}, models={"from-file": {"fake": True}})
    shutil.copytree(ROOT / "tests/fixtures/state-1", node.state_dir)
    as_colleague = {"Authorization": f"Bearer {(node.state_dir / 'colleague-key.txt').read_text().strip()}"}
    await node.start()

    models = {each["alias"]: each for each in (await node.get("/admin/models"))["models"]}
    assert set(models) == {"org/chat:v1", "pinned", "stopped", "from-file", "direct"}
    chat = models["org/chat:v1"]
    assert (chat["memory_gib"], chat["env"], chat["sleep"]["level1_after_s"]) == (10, {"HF_TOKEN": "***"}, 900)
    assert (models["pinned"]["gpu_id"], models["pinned"]["exclusive"]) == ("1", True)
    assert models["stopped"]["status"] == "STOPPED"
    split = {"name": "chat", "targets": {"org/chat:v1": 9, "pinned": 1}, "version": 1}
    assert (await node.get("/admin/splits"))["splits"] == [split]
    [key] = (await node.get("/admin/keys"))["keys"]
    assert (key["name"], key["rpm"], key["models"]) == ("colleague", 60, ["org/chat:v1", "direct"])
    [row] = (await node.get("/admin/usage"))["usage"]
    assert (row["key"], row["model"], row["requests"]) == ("colleague", "org/chat:v1", 3)

    assert (await node.chat("org/chat:v1", headers=as_colleague)).text == "Stored by format 1."
    assert (await node.chat("direct", headers=as_colleague)).status == 200
    assert await node.events("placed", "removed") == []
