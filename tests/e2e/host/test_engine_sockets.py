"""Engines on Unix sockets, which other local users cannot reach."""

import signal
from pathlib import Path

import psutil
import pytest

from tests.support.commands import poold


def sockets_of(node):
    return [Path(record["socket"]) for record in node.records() if record["socket"]]


@pytest.mark.parametrize("deep", [False, True], ids=["short path", "long path"])
async def test_an_engine_has_no_port_and_serves_sleeps_and_wakes(nodes, tmp_path_factory, deep):
    node = nodes.make(worker={"engine_sockets": True}, models={"m": {"fake": True}})
    node.state_dir = tmp_path_factory.mktemp("s") / ("d" * 100 if deep else "d")
    node.config["node"]["state_dir"] = str(node.state_dir)
    await node.start()
    expected = (await node.chat("m")).text
    instance, [path] = await node.instance("m"), sockets_of(node)

    assert instance["port"] is None and psutil.Process(instance["pid"]).net_connections("tcp") == []
    assert path.is_socket() and path.parent.stat().st_mode & 0o777 == 0o700
    assert "on a Unix socket" in (await poold(node, "models", "show", "m")).out
    assert b"vllm:" in (await node.get("/instances/m/metrics", role="worker")).body
    for level in (2, 3):
        assert (await node.admin("m", "sleep", {"level": level}))["level"] == level
        assert (await node.chat("m")).text == expected

    [second] = sockets_of(node)
    assert await node.exit(signal.SIGTERM) == 0
    assert not path.exists() and not second.exists() and second.parent.exists() != deep


async def test_engines_are_adopted_across_a_change_of_the_setting(nodes):
    node = await nodes(models={"m": {"fake": True}})
    for on_socket in (True, False):
        before = await node.instance_when("m", status="RUNNING")
        node.write_config(worker={"engine_sockets": on_socket})
        await node.restart()

        assert (await node.chat("m")).text
        await node.instance_when("m", pid=before["pid"], port=before["port"])
        await node.admin("m", "sleep", {"level": 3})
        assert (await node.chat("m")).text
        assert ((await node.instance("m"))["port"] is None) == on_socket
