"""Other local users cannot call an engine, on a Unix socket or on a port."""

import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

from poold.domain.failures import EngineFailure
from poold.models.instance import GroupMember
from poold.worker.drivers.spawner import check_meeting_place
from tests.e2e.servers.conftest import command
from tests.support.commands import poold
from tests.support.programs import program
from tests.support.stand_ins import any_server
from tests.support.stand_ins.models.tiny_gguf import write_model
from tests.support.stand_ins.stranger import DENIED, as_stranger, readable_by_stranger, visible_folder

LLAMA_PATHS = """/ /health /v1/health /metrics /props /models /v1/models /api/tags /api/show /completion /completions
/v1/completions /chat/completions /v1/chat/completions /v1/responses /v1/messages /v1/messages/count_tokens /infill
/embedding /v1/embeddings /rerank /v1/rerank /tokenize /detokenize /apply-template /lora-adapters /slots /slots/0
/v1/audio/transcriptions /index.html"""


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


@pytest.mark.parametrize("on_sockets", [True, False], ids=["sockets", "ports"])
async def test_another_user_is_refused_on_every_route_and_finds_no_key(nodes, tmp_path, on_sockets):
    listen = "{socket}" if on_sockets else "{port}"
    models = {
        "fake": {"fake": True},
        "llama": {"model_path": str(write_model(tmp_path / "tiny.gguf")), "max_model_len": 256, "paths": ["/props"]},
        "any": command(command=[sys.executable, any_server.__file__, listen], env={"KEY": "{key}"}),
    }
    server = program("llama-server", "run scripts/install-llama-cpp")
    node = nodes.make(worker={"engine_sockets": on_sockets}, llamacpp={"command": [server, "-t", "1"]}, models=models)
    routes = {
        "fake": ["POST /sleep", "POST /collective_rpc", "GET /health", "GET /metrics", "POST /v1/completions"],
        "llama": [f"{method} {path}" for path in LLAMA_PATHS.split() for method in ("GET", "POST")],
        "any": ["GET /health", "POST /v1/chat/completions"],
    }
    with visible_folder() as node.state_dir:
        node.config["node"]["state_dir"] = str(node.state_dir)
        await node.start()
        pids = [(await node.running(alias))["instances"][0]["pid"] for alias in models]
        await node.restart()

        for alias in models:
            assert (await node.chat(alias, max_tokens=2)).status == 200
            refusals = {DENIED} if on_sockets else {401, 404} if alias == "llama" else {401}
            assert set((await as_stranger(node, alias, routes[alias])).values()) == refusals
        assert [(await node.instance(alias))["pid"] for alias in models] == pids
        assert (await node.get("/upstream/llama/props"))["total_slots"]
        assert b"llamacpp:" in (await node.get("/instances/llama/metrics", role="worker")).body

        keys = [record["key"] for record in node.records() if record["key"]]
        shown = [(await poold(node, "logs", alias)).out for alias in models]
        assert "its key is poold-engine-***" in shown[-1]
        shown += [(await node.get(path)).body.decode() for path in ("/admin/models", "/admin/events", "/admin/workers")]
        shown += [node.log, readable_by_stranger(node.state_dir, *(f"/proc/{pid}" for pid in pids))]
        shown += [] if on_sockets else [json.dumps(await node.engine("fake"))]
        assert "fake_server" in " ".join(shown) and "older poold" not in (await poold(node, "status")).out
        assert len(set(keys)) == (1 if on_sockets else 3) and not [key for key in keys if key in " ".join(shown)]
        assert await node.exit(signal.SIGTERM) == 0


async def test_an_adopted_engine_without_a_key_is_named_until_it_is_restarted(nodes):
    node = await nodes(models={"m": {"fake": True, "args": ["--fake-open"]}})
    pid = (await node.running("m"))["instances"][0]["pid"]
    await node.exit(signal.SIGUSR2)
    [path] = (node.state_dir / "instances").glob("*.json")
    stored = json.loads(path.read_text())
    del stored["data"]["key"]
    path.write_text(json.dumps(stored))
    await node.start()

    await node.model_when(
        "m", lambda model: [(each["pid"], each["is_open"]) for each in model["instances"]] == [(pid, True)]
    )
    assert "m: Its engine from an older poold is open" in (await poold(node, "status")).out
    await poold(node, "models", "restart", "m")
    await node.model_when("m", lambda model: [each["is_open"] for each in model["instances"]] == [False])


async def test_the_placeholders_of_a_command_are_checked(nodes):
    node = await nodes()
    for words, problem in ((["{key}"], "Put it in env"), (["{socket}"], "not both")):
        assert problem in (await node.post("/admin/models/register", {"alias": "m", **command(*words)})).message
    argv = [sys.executable, any_server.__file__, "{socket}", "${key}"]
    await node.register("m", fake=False, **command(command=argv, health_path=""))
    reply = await node.chat("m")
    assert reply["argv"] == ["${key}"] and "PORT" not in reply["env"] and "authorization" not in reply["headers"]


@pytest.mark.parametrize("host", ["10.0.0.2", "127.0.0.1", "100.64.0.2", "[fd00::2]", "11.0.0.2", "[2600::2]"])
def test_the_parts_of_a_model_meet_only_on_private_addresses(host):
    """These addresses are only parsed."""
    member = GroupMember(group="g", rank=1, hosts={"a": "http://10.0.0.1:7000", "b": f"http://{host}:7000"})
    if host in ("11.0.0.2", "[2600::2]"):
        with pytest.raises(EngineFailure, match=r"b has the public address .* insecure = true"):
            check_meeting_place(member)
    else:
        check_meeting_place(member)
