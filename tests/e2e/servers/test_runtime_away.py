"""A container runtime that cannot be reached for a while."""

import os
import signal

import psutil
import pytest

from tests.e2e.servers.conftest import IMAGE, command
from tests.support.commands import poold
from tests.support.waiting import alive, until

pytestmark = pytest.mark.slow


@pytest.fixture
def away(tmp_path):
    """While this file exists, podman's client is sent to a socket at which no service listens."""
    return tmp_path / "away"


@pytest.fixture
def pool(nodes, podman, away):
    script = 'if [ -e "$0" ]; then shift "$1"; shift; exec podman --url "unix://$0.sock" "$@"; fi; shift; exec "$@"'
    client = ["sh", "-c", script, str(away), str(len(podman.command)), *podman.command]
    return lambda: nodes(containers=podman.config | {"command": client}, models={"any": command(image=IMAGE)})


async def test_a_start_waits_for_it(pool, away):
    away.touch()
    node = await pool()
    await node.instance_when("any", detail="waiting for the container runtime")
    away.unlink()
    assert (await node.chat("any")).status == 200
    assert await node.events("start_failed") == []


async def test_a_container_is_adopted_without_it_and_removed_once_it_is_back(pool, podman, away):
    node = await pool()
    assert (await node.chat("any")).status == 200
    (container,) = podman.containers()
    away.touch()
    await node.restart(signal.SIGKILL)
    assert (await node.chat("any")).status == 200 and podman.containers() == [container]

    assert await node.exit(signal.SIGTERM) == 0
    await poold(node, "stop-engines")
    assert podman.containers() == [container] and node.recorded_pids()
    away.unlink()
    await poold(node, "stop-engines")
    assert podman.containers() == []


async def test_a_container_whose_client_is_gone_is_not_forgotten(pool, podman, away):
    node = await pool()
    assert (await node.chat("any")).status == 200
    (client,), (container,) = node.recorded_pids(), podman.containers()
    server = podman.pid_of(container)
    await node.exit(signal.SIGKILL)
    os.kill(client, signal.SIGKILL)
    await until(lambda: not psutil.pid_exists(client))
    away.touch()
    await node.start()
    await node.instance_when("any", detail=lambda detail: f"{container} cannot be removed yet" in (detail or ""))
    assert alive(server) and podman.containers() == [container]
    away.unlink()
    assert (await node.chat("any")).status == 200
    assert not alive(server) and container not in podman.containers()
