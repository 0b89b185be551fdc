"""The engine that docs/developing/architecture.md shows, taken from that page as it stands."""

from pathlib import Path

from tests.support.guide import poold_with_tiny_engine, tiny_spec
from tests.support.waiting import alive


async def test_the_guides_engine_answers_is_adopted_and_is_unloaded_in_place_of_sleeping(host, tmp_path):
    node = await host(command=poold_with_tiny_engine(tmp_path))
    [instance] = (await node.register("shout", **tiny_spec(tmp_path)))["instances"]
    assert (instance["engine"], (await node.chat("shout", "hello")).text) == ("tiny", "HELLO")

    await node.restart()
    assert (await node.chat("shout", "again")).text == "AGAIN"
    assert (await node.instance("shout"))["pid"] == instance["pid"]

    assert "cannot sleep" in (await node.admin("shout", "sleep"))["message"]
    assert (await node.admin("shout", "sleep", {"level": 3}))["level_name"] == "UNLOADED"
    assert not alive(instance["pid"])
    assert (await node.chat("shout", "back")).text == "BACK"

    refused = await node.post("/admin/models/register", {"alias": "x", **tiny_spec(tmp_path), "gpu_layers": 1})
    assert refused.message == 'gpu_layers is not for engine = "tiny".'


async def test_an_engine_without_a_probe_is_replaced_once_its_health_check_keeps_failing(host, tmp_path):
    node = await host(command=poold_with_tiny_engine(tmp_path), worker={"hang_timeout_s": 1})
    spec = tiny_spec(tmp_path)
    [sick] = (await node.register("shout", **spec))["instances"]
    assert sick["warm_up_path"] is None

    Path(f"{spec['model_path']}.{sick['pid']}.sick").touch()

    await node.instance_when("shout", status="RUNNING", pid=lambda pid: pid not in (None, sick["pid"]))
    assert not alive(sick["pid"])
    assert "its health check failed for 1 s" in node.log
    assert (await node.chat("shout", "well")).text == "WELL"
