"""Any HTTP server as a model."""

import json
import os
import signal
import sys
import tomllib

import aiohttp
import pytest
import yarl

from tests.e2e.servers.conftest import ONE_GPU, command
from tests.support.commands import poold
from tests.support.pool import merged, processes_in
from tests.support.stand_ins.any_server import SOUND
from tests.support.waiting import alive, until

FAKE = {"fake": True, "memory_gib": 16, "min_replicas": 0}
SECRET = "a-secret-of-the-server"
CALLS = {
    "sleep_call": {
        "path": "/release?all=1",
        "body": {"tags": ["kv"]},
        "headers": {"Authorization": f"Bearer {SECRET}"},
    },
    "wake_call": {"path": "/resume"},
}


async def test_a_command_takes_turns_with_an_engine_and_is_unloaded(nodes):
    words = ["$(touch pwned); `id`", '{"a": {"b": 1}}', "{model}:{port}", "{other}"]
    spec = command(*words, memory_gib=16, served_name="its own name", env={"AT": "127.0.0.1:{port}"})
    node = await nodes(**ONE_GPU, router={"api_keys": ["client-key"]}, models={"any": spec, "llm": FAKE})
    first, instance = await node.chat("any"), await node.instance("any")
    port = instance["port"]
    assert first["argv"] == [*words[:2], f"any:{port}", "{other}"]
    assert (first["env"]["AT"], first["env"]["CUDA_VISIBLE_DEVICES"]) == (f"127.0.0.1:{port}", "0")
    assert json.loads(first["body"])["model"] == "its own name"
    assert "authorization" not in first["headers"]
    await node.get("/metrics", role="worker")
    assert set((await node.chat("any"))["seen"]) == {"GET /health", "POST /v1/chat/completions"}
    assert "any server starts" in (await poold(node, "logs", "any")).out

    assert (await node.chat("llm")).status == 200
    assert not processes_in(instance["pid"])
    assert (await node.chat("any")).text == "from any server"
    assert (await node.instance("llm"))["level_name"] == "SLEEP_1"


async def test_with_its_calls_it_sleeps_also_over_a_kill_of_poold(nodes):
    node = await nodes(**ONE_GPU, models={"any": command(memory_gib=16, health_path="/ready", **CALLS), "llm": FAKE})
    await node.chat("any")
    pid = (await node.instance("any"))["pid"]
    await node.chat("llm")
    await node.instance_when("any", level_name="SLEEP_1")
    await node.restart()
    seen = [line for line in (await node.chat("any"))["seen"] if line != "GET /ready"]
    assert seen == ["POST /v1/chat/completions", "POST /release?all=1", "POST /resume", "POST /v1/chat/completions"]
    assert (await node.instance("any"))["pid"] == pid

    exported = (await poold(node, "export")).out
    assert tomllib.loads(exported)["models"]["any"]["sleep_call"]["headers"] == {"Authorization": "***"}
    assert SECRET not in exported + node.log + (await node.get("/admin/models")).body.decode()


async def test_a_killed_server_is_started_again(nodes):
    node = await nodes(models={"any": command(health_path="")})
    assert (await node.chat("any"))["seen"] == ["POST /v1/chat/completions"]
    before = await node.instance("any")
    assert before["allocation"]["devices"] == []
    os.kill(before["pid"], signal.SIGKILL)
    assert (await node.chat("any")).status == 200
    assert (await node.instance("any"))["pid"] != before["pid"]


async def test_a_command_that_cannot_serve_names_the_cause_and_holds_no_gpu(nodes):
    node = await nodes(**merged(ONE_GPU, {"worker": {"start_timeout_s": 4}}))
    python = [sys.executable, "-c"]
    causes = {
        "'no-such-server' was not found": {"command": ["no-such-server"]},
        "an item of its own": {"command": ["server --port {port}"]},
        "exited with code 1. Its log ends: no voice": {"command": [*python, "exit('no voice')"]},
        "answered /health with 503: still loading": {"env": {"HEALTH": "503"}},
        "must pass {port}": {"command": [*python, "import signal; signal.pause()"]},
        "/no/voice.onnx does not exist": {"model_path": "/no/voice.onnx"},
    }
    for place, (cause, fields) in enumerate(causes.items()):
        await node.register(f"bad-{place}", fake=False, wait=False, **command(memory_gib=16, **fields))
        assert cause in (await node.chat(f"bad-{place}")).message
    assert not node.recorded_pids()
    assert {each["held_bytes"] for each in (await node.get("/info", role="worker"))["instances"].values()} <= {0}


async def test_a_stop_command_ends_a_server_that_signals_do_not_reach(nodes, tmp_path):
    pid_file = tmp_path / "pid"
    detach = "import subprocess as s, sys; p = s.Popen(sys.argv[2:], start_new_session=True); "
    detach += "print(p.pid, file=open(sys.argv[1], 'w'), flush=True); p.wait()"
    spec = command(stop_command=["sh", "-c", 'kill "$(cat "$0")"', str(pid_file)])
    spec["command"][:0] = [sys.executable, "-c", detach, str(pid_file)]
    node = await nodes(models={"any": spec})
    for end in ("unload", "stop-engines"):
        await node.chat("any")
        server = int(pid_file.read_text())
        try:
            if end == "unload":
                await node.admin("any", "sleep", {"level": 3})
            else:
                await node.exit(signal.SIGKILL)
                await poold(node, "stop-engines")
            await until(lambda server=server: not alive(server))
        finally:
            if alive(server):
                os.kill(server, signal.SIGKILL)


@pytest.fixture(params=["one host", "two hosts"])
async def router(request, nodes):
    keys = {"api_keys": ["client-key"], "admin_key": "admin-key"}
    node = await nodes(router=keys) if request.param == "one host" else (await nodes.cluster(1, router=keys))[0]
    await node.register("org/any", fake=False, **command(paths=["/voices", "/finish", "/api/"], aliases=["tts-1"]))
    return node


async def test_sound_images_and_events_pass_unchanged(router):
    client = router.openai()
    async with client.audio.speech.with_streaming_response.create(model="tts-1", voice="a", input="slowly") as reply:
        pieces = reply.iter_bytes()
        first = await anext(pieces)
        assert (await router.post("/upstream/tts-1/finish")).status == 204
        assert first + b"".join([each async for each in pieces]) == SOUND
        assert reply.headers["content-type"] == "audio/wav"
    edit = await client.images.edit(model="tts-1", image=("a.png", SOUND), prompt="Add a hat")
    assert SOUND.decode("latin-1") in edit.body and "\r\n\r\norg/any\r\n" in edit.body
    assert (await client.images.generate(model="org/any", prompt="A hat")).line == "POST /v1/images/generations"
    for path in ("/infill", "/v1/chat/completions"):
        reply = await router.post(path, {"model": "org/any", "stream": True})
        assert reply.body == b'data: {"n": 1}\r\n\r\ndata: {"n": 2}\r\n\r\n'


async def test_upstream_reaches_the_listed_paths_and_no_spelling_reaches_another(router):
    async def call(method, path, key="client-key", **options):
        url = yarl.URL(f"{router.url()}/upstream/{path}", encoded=True)
        async with router.session.request(method, url, headers={"Authorization": f"Bearer {key}"}, **options) as reply:
            return reply.status, reply.headers, await reply.read()

    status, headers, body = await call("PUT", "org/any/api/a%20b?x=1&y=%2F", data=b"\xff raw")
    echo = json.loads(body)
    assert (status, echo["line"], echo["body"]) == (200, "PUT /api/a%20b?x=1&y=%2F", "\xff raw")
    assert "authorization" not in echo["headers"] and "Set-Cookie" not in headers
    assert (await call("GET", "org%2Fany/api/teapot"))[0] == 418
    assert (await call("HEAD", "tts-1/voices"))[::2] == (200, b"")
    assert (await call("GET", "tts-1/voices", key="wrong"))[0] == 401
    spellings = "secret voices/ voicesx voices/../secret api api/../secret api/%2e%2e/secret api/..%2fsecret /secret"
    spellings += " api/%252e%252e/secret api/..;/secret api/..%5csecret api/%ef%bc%8e%ef%bc%8e/secret api/%00 api//x"
    spellings += " api/x%0d%0aHost:%20a api/%c0%ae%c0%ae/secret voices%3f api/.."
    for spelling in spellings.split():
        assert (await call("GET", f"org/any/{spelling}"))[0] == 404, spelling
    reached = set(json.loads((await call("GET", "org/any/voices"))[2])["seen"])
    assert reached == {"GET /health", echo["line"], "GET /api/teapot", "HEAD /voices", "GET /voices"}


async def test_a_worker_checks_the_path_too(nodes):
    node = await nodes(models={"any": command(paths=["/voices"])})
    await node.running("any")
    for line, status in (("GET /voices", 200), ("GET /secret", 404), ("nonsense", 400)):
        assert (await node.post("/proxy/any/upstream", role="worker", headers={"X-Poold-Line": line})).status == status


async def test_names_and_presets_share_one_engine_and_change_without_a_restart(nodes):
    node = await nodes(router={"admin_key": "admin-key"})
    words = f"{sys.executable} '{command()['command'][1]}' {{port}}"
    await poold(node, "models", "add", "coder", "engine=command", f"command={words}", "memory_gib=0")
    pid = (await node.instance("coder"))["pid"]
    untouched = b'{ "model" : "coder",\n "n": 1.50 }'
    assert (await node.post("/v1/completions", data=untouched))["body"] == untouched.decode()

    presets = ["defaults.temperature=0.2", "defaults.kwargs.effort=low", "overrides.top_p=0.9"]
    await poold(node, "models", "set", "coder", "aliases=gpt-4o", "description=For <code>", *presets)
    await poold(node, "splits", "set", "coder:think", "coder=1", "--override", "kwargs.think=true")

    async def sent(model, **fields):
        reply = await node.post("/v1/completions", {"model": model, **fields})
        return reply.status == 200 and json.loads(reply["body"])

    assert await until(lambda: sent("coder:think", kwargs={"think": False, "own": 1})) == {
        "model": "coder",
        "temperature": 0.2,
        "top_p": 0.9,
        "kwargs": {"effort": "low", "think": True, "own": 1},
    }
    own = await sent("gpt-4o", temperature=0, top_p=0.1)
    assert own == {"model": "coder", "temperature": 0, "top_p": 0.9, "kwargs": {"effort": "low"}}
    form = aiohttp.FormData({"model": "gpt-4o", "top_p": "0.1"}, default_to_multipart=True)
    posted = (await node.post("/v1/audio/transcriptions", data=form))["body"]
    assert '"temperature"\r\n\r\n0.2\r\n' in posted and '"top_p"\r\n\r\n0.9\r\n' in posted and "\n0.1\r" not in posted
    cards = {card["id"]: card for card in (await node.get("/v1/models"))["data"]}
    assert cards.keys() == {"coder", "gpt-4o", "coder:think"} and cards["gpt-4o"]["description"] == "For <code>"
    assert (await node.instance("coder"))["pid"] == pid

    clash = await node.post("/admin/models/register", {"alias": "gpt-4o", "fake": True})
    assert "an alias of 'coder'" in clash.message
    (file := node.folder / "export.toml").write_text((await poold(node, "export")).out)
    assert tomllib.loads(file.read_text())["splits"]["coder:think"]["overrides"] == {"kwargs": {"think": True}}
    assert "Nothing to change" in (await poold(node, "apply", file)).out
