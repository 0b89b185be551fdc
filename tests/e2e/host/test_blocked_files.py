"""Files that cannot be read, or are damaged."""

import os
import signal

import pytest

from tests.support.waiting import alive


@pytest.mark.slow
async def test_a_read_that_blocks_ends_in_an_error_and_delays_no_other_model(host, tmp_path):
    (folder := tmp_path / "hung").mkdir()
    (folder / "model.safetensors").write_bytes(b"x")
    os.mkfifo(folder / "config.json")
    node = await host(worker={"hang_timeout_s": 2})
    [other] = (await node.register("other"))["instances"]
    spec = {"alias": "hung", "fake": True, "model_path": str(folder), "memory_gib": 1}
    assert (await node.post("/instances/start", spec, role="worker")).status == 202

    assert (await node.admin("other", "sleep", {"level": 3})).status == 200
    assert not alive(other["pid"])

    failed = await node.instance_when("hung", status="ERROR")
    assert f"Reading the files of {folder} made no progress for 20 s" in failed["error"]


@pytest.mark.parametrize("name", ["usage.json", "worker.json"])
@pytest.mark.parametrize("damage", [b'{"format": 1, "data": {"rows": [{"da', b"", b"[]"])
async def test_a_damaged_file_that_poold_can_do_without_is_set_aside(nodes, name, damage):
    node = nodes.make(models={"m": {"fake": True}})
    node.state_dir.mkdir(parents=True)
    (node.state_dir / name).write_bytes(damage)

    await node.start()

    assert (await node.chat("m")).status == 200
    assert await node.exit(signal.SIGTERM) == 0
    [aside] = node.state_dir.glob(f"{name}.damaged-*")
    assert aside.read_bytes() == damage
    assert f"WARNING {node.state_dir / name} is damaged" in node.log
