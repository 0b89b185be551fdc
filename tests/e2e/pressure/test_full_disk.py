"""On a full disk, records, revocations and usage draw on the reserve, and no engine runs without a record."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.programs import missing
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
async def node(nodes):
    """A daemon whose state folder is a small disk, which outlives the daemon. `disk` is that folder from here."""
    node = nodes.make(models={"m": {"fake": True}})
    node.state_dir.mkdir(parents=True)
    mount = 'mount -t tmpfs -o size=4m tmpfs "$1" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", node.state_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        if not owner.stdout.readline():
            missing("The right to mount a tmpfs in a namespace", "allow user namespaces")
        enter = ["nsenter", f"--target={owner.pid}", "--user", "--mount", "--preserve-credentials"]
        node.command = [*enter, sys.executable, "-m", "poold"]
        node.disk = Path(f"/proc/{owner.pid}/root{node.state_dir}")
        try:
            yield await node.start()
        finally:
            # Its records are inside the namespace, so only the daemon can find its engines.
            await node.exit(signal.SIGTERM)


def fill(disk):
    with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))


async def test_a_cold_start_a_revocation_and_usage_outlast_a_restart(node):
    keys = [
        {"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name}))['key']}"} for name in ("a", "b")
    ]
    await node.running("m")
    await node.admin("m", "sleep", {"level": 3})
    fill(node.disk)

    assert (await node.chat("m", headers=keys[0])).text
    pid = (await node.instance("m"))["pid"]
    fill(node.disk)
    assert (await node.call("DELETE", "/admin/keys/a")).status == 200
    assert [(await node.chat("m", headers=each)).status for each in keys] == [401, 200]
    fill(node.disk)
    await node.restart(signal.SIGUSR2)

    assert (await node.instance("m"))["pid"] == pid
    assert (await node.chat("m", headers=keys[0])).status == 401
    assert [(row["key"], row["requests"]) for row in (await node.get("/admin/usage"))["usage"]] == [("a", 1), ("b", 1)]


async def test_with_the_reserve_gone_too_no_engine_starts_until_there_is_room(node):
    await node.running("m")
    await node.admin("m", "sleep", {"level": 3})
    fill(node.disk)
    (node.disk / "reserve").rename(node.disk / "taken")

    refused = await node.chat("m")
    assert refused.error == (409, "resource_insufficient") and "No space left on device" in refused.message
    assert (await node.instance("m"))["pid"] is None
    await until(lambda: "Usage cannot be saved" in node.log)

    (node.disk / "ballast").unlink()
    assert (await node.instance_when("m", status="RUNNING", sleep_level=0))["crashes"] == 0
    assert (await node.chat("m")).text
