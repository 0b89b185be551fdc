"""`poold import llama-swap`."""

import codecs
import json
import re
import sys
import tomllib

import pytest
from aiohttp import web

from tests.support.commands import poold
from tests.support.pool import ROOT
from tests.support.programs import program
from tests.support.stand_ins import any_server
from tests.support.stand_ins.models.tiny_gguf import write_model

FULL = (ROOT / "tests/fixtures/llama-swap.yaml").read_text()
ENV = {
    "CLIENT_KEY": "sk-client",
    "LLAMA_SERVER": "/opt/llama/llama-server",
    "PYTHON": sys.executable,
    "ANY_SERVER": any_server.__file__,
    "PEER": "http://127.0.0.1:1/api",
    "PEER_KEY": "sk-of-the-peer",
}


async def imported(folder, source, **env):
    (file := folder / "config.yaml").write_bytes(source if isinstance(source, bytes) else source.encode())
    outcome = await poold(None, "import", "llama-swap", file, env=ENV | env)
    (result := folder / "imported.toml").write_text(outcome.out)
    await poold(None, "check", result)
    return tomllib.loads(outcome.out), outcome.err


async def test_each_feature_is_carried_over_or_named(tmp_path):
    config, notes = await imported(tmp_path, FULL)
    models = config.pop("models")
    assert config == {
        "router": {"api_keys": ["sk-client"]},
        "worker": {"start_timeout_s": 300},
        "log": {"level": "warning"},
        "vllm": {"python": "/opt/vllm/bin/python"},
        "llamacpp": {"command": ["/opt/llama/llama-server"], "runtimes": {"llamacpp-2": {}}},
        "splits": {"tiny-3.1:short": {"targets": {"tiny-3.1": 1}, "overrides": {"max_tokens": 2}}},
    }
    assert models["tiny-3.1"] == {
        "engine": "llamacpp",
        "model_path": str(tmp_path / "tiny model.gguf"),
        "args": ["-np", "2", "--seed", "-1"],
        "max_model_len": 512,
        "gpu_layers": 99,
        "env": {"LLAMA_LOG_COLORS": "off"},
        "gpu_id": "1",
        "description": "Tiny: Says letters",
        "capacity": 2,
        "min_replicas": 1,
        "always_on": True,
        "sleep": {"unload_after_s": 60},
        "defaults": {"max_tokens": 8},
        "overrides": {"temperature": 0.5},
        "aliases": ["gpt-4o-mini"],
    }
    assert models["qwen"] == {
        "engine": "vllm",
        "model_name": "Qwen/Qwen3-8B",
        "args": ["--hf-overrides", '{"note": "a # b"}'],
        "tensor_parallel_size": 2,
        "max_model_len": 32768,
        "gpu_memory_utilization": 0.8,
        "min_replicas": 0,
        "sleep": {"unload_after_s": 0},
    }
    assert models["Speech-en"] == {
        "engine": "command",
        "command": [sys.executable, any_server.__file__, "{port}", "--rate", "18999"],
        "stop_command": ["kill", "-TERM", "{pid}"],
        "served_name": "kokoro",
        "health_path": "/ready",
        "gpu_memory_utilization": 0.9,
        "min_replicas": 0,
        "sleep": {"unload_after_s": 600},
    }
    assert (models["from-hub"]["model_name"], models["uneven"]["engine"]) == ("org/model-GGUF:latest", "command")
    assert (models["images"]["health_path"], models["images"]["min_replicas"]) == ("", 1)
    assert " ".join(models["boxed"]["command"]).endswith("--name boxed -p {port}:8080 org/image --port 8080")
    assert models["cloud/qwen"] == {
        "engine": "remote",
        "url": "http://127.0.0.1:1/api/v1",
        "api_key": "sk-of-the-peer",
        "served_name": "qwen",
        "overrides": {"provider": {"zdr": True}},
    }
    named = "startPort stripParams 'stop' --api-key --tensor-split unlisted metadata 'gone' swap Speech-en cloud/qwen"
    assert [word for word in named.split() if word not in notes] == []
    assert "sk-" not in notes


@pytest.mark.parametrize(
    "saved",
    [codecs.BOM_UTF8 + FULL.replace("\n", "\r\n").encode(), FULL.encode("utf-16"), FULL.rstrip().encode()],
    ids=["a BOM and CRLF", "UTF-16", "no last newline"],
)
async def test_a_file_as_it_is_really_saved_gives_the_same(tmp_path, saved):
    assert await imported(tmp_path, saved) == await imported(tmp_path, FULL)


async def test_values_that_poold_would_refuse_are_named_and_the_rest_passes_the_check(tmp_path):
    source = """
models:
  3.10: {cmd: "env CUDA_VISIBLE_DEVICES= A=1 run ${PORT}", ttl: 5m, concurrencyLimit: -3, aliases: [on, twice]}
  on: {cmd: run, env: [CUDA_VISIBLE_DEVICES=GPU-1a2b, nonsense], aliases: twice}
  far: {cmd: ssh gpu-2 serve, proxy: "http://gpu-2:8080"}
"""
    config, notes = await imported(tmp_path, source)
    assert list(config["models"]) == ["3.10", "on", "far"]
    assert (
        config["models"]["3.10"].items() >= {"command": ["run", "{port}"], "memory_gib": 0, "env": {"A": "1"}}.items()
    )
    assert config["models"]["far"] == {"engine": "remote", "url": "http://gpu-2:8080/v1"}
    named = ("unload_after_s", "capacity", "'on' is in use", "'twice' is in use", "gpu_id", "Item 2", "names no port")
    assert [words for words in named if words not in notes] == []


FIXED = "http://localhost:22401"
SERVER = "llama-server --port ${PORT} -m /m.gguf"
CASES = {
    "shell": (
        {"cmd": 'bash -c "run --seed 22401 --port 22401 --quiet"', "proxy": FIXED, "cmdStop": "curl h:22401/quit"},
        {
            "command": ["bash", "-c", "run --seed 22401 --port {port} --quiet"],
            "stop_command": ["curl", "h:{port}/quit"],
        },
        "",
    ),
    "variable": ({"cmd": "sh -c 'PORT=22401; run'", "proxy": FIXED}, {"command": ["sh", "-c", "PORT={port}; run"]}, ""),
    "boxed": (
        {"cmd": "sh -c 'docker run -p 22401:22401 i --port 22401'", "proxy": FIXED},
        {"command": ["sh", "-c", "docker run -p {port}:22401 i --port 22401"]},
        "",
    ),
    "host": ({"cmd": "run ${PORT}", "proxy": "http://127.0.0.2:${PORT}"}, {"engine": "command"}, "127.0.0.2"),
    "fixed-host": ({"cmd": "run 81", "proxy": "http://[::1]:81"}, {"command": ["run", "{port}"]}, "[::1]"),
    "both": ({"cmd": "run ${PORT}", "aliases": ["small", "large"]}, {"served_name": "*"}, ""),
    "moe": ({"cmd": f"{SERVER} --cpu-moe"}, {"args": ["--cpu-moe"]}, "Set memory_gib"),
    "tensors": ({"cmd": SERVER + r" -ot '\.ffn_.*=CPU'"}, {"args": ["-ot", r"\.ffn_.*=CPU"]}, "Set memory_gib"),
    "nice": ({"cmd": f"nice -n 5 env CUDA_VISIBLE_DEVICES=1 {SERVER}"}, {"engine": "llamacpp", "gpu_id": "1"}, ""),
    "nice-vllm": ({"cmd": "nice vllm serve org/m --port ${PORT}"}, {"engine": "command"}, "started through 'nice'"),
    "windows": ({"cmd": r"run ${PORT} C:\m\a.bin"}, {"command": ["run", "{port}", r"C:\m\a.bin"]}, "Windows"),
    "escaped": ({"cmd": r"run ${PORT} a\.b"}, {"command": ["run", "{port}", "a.b"]}, "backslash"),
    "quoted": ({"cmd": r"""run ${PORT} "\$A \d" 'a \ b'"""}, {"command": ["run", "{port}", r"$A \d", r"a \ b"]}, ""),
    "numbers": ({"cmd": SERVER, "ttl": "30", "concurrencyLimit": "2"}, {"sleep": {"unload_after_s": 30}}, ""),
    "sees": (
        {"cmd": "run ${PORT}", "capabilities": {"in": ["text", "image"], "out": ["text"], "tools": True}},
        {"capabilities": ["chat", "tools", "vision"]},
        "",
    ),
    "speaks": (
        {"cmd": "run ${PORT}", "capabilities": {"in": ["text"], "out": ["audio"], "context": 9}},
        {"capabilities": ["speech"]},
        "capabilities.context",
    ),
}


async def test_commands_as_people_write_them_are_carried_over_or_get_a_true_note(tmp_path):
    config, notes = await imported(tmp_path, json.dumps({"models": {name: case[0] for name, case in CASES.items()}}))
    for name, (_, fields, said) in CASES.items():
        assert config["models"][name].items() >= fields.items(), name
        own = " ".join(line for line in notes.splitlines() if re.search(rf"models\.{name}[,:]", line))
        assert said in own if said else not own, name
    assert config["llamacpp"]["runtimes"]["llamacpp-2"] == {"command": ["nice", "-n", "5", "llama-server"]}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("models:\n\ta: {}", "not valid YAML on line 2"),
        ("models:\n  a: {cmd: x}\n  a: {cmd: y}", "line 3: 'a' is given twice"),
        ("", "has neither models nor peers"),
        ("models: [a]", "models must be a table"),
        ("models: {a: {ttl: 1}}", "models.a has no cmd"),
        ('models: {a: {cmd: "x ${y}"}}', "models.a.cmd uses ${y}, which is not among the macros"),
        ('models: {a: {cmd: "x ${env.NOT_SET}"}}', "Set NOT_SET in the environment"),
        ('macros: {y: "${y} ${y}"}\nmodels: {a: {cmd: "${y}"}}', "refers to itself"),
        ('models: {a: {cmd: "x \'y"}}', "cannot be split into words"),
        ("models: {a: {cmd: x, ttl: !!int x}}", "line 1: a value is no !!int"),
        ("models: {a: {cmd: x, ttl: !!timestamp x}}", "a value is no !!timestamp"),
        ("models: {a: {cmd: x, ttl: !!bool x}}", "a value is no !!bool"),
        ("models: &a {a: {cmd: x, metadata: *a}}", "an anchor refers to itself"),
        ("0: &0 [1]\n" + "".join(f"{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(40)), "far too many values"),
        ("models: {a: {cmd: !!python/name:os.system }}", "not valid YAML"),
        ('apiKeys: [""]\nmodels: {a: {cmd: x}}', "Each of apiKeys"),
    ],
)
async def test_a_bad_file_names_its_cause_and_prints_no_config(tmp_path, source, cause):
    (file := tmp_path / "config.yaml").write_text(source)
    outcome = await poold(None, "import", "llama-swap", file, code=2)
    assert cause in " ".join(outcome.err.split()) and not outcome.out


async def test_the_imported_config_serves(tmp_path, nodes, aiohttp_server):
    async def peer(request):
        return web.json_response({"sent": await request.json(), "key": request.headers["Authorization"][-4:]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", peer)
    write_model(tmp_path / "tiny model.gguf")
    server = program("llama-server", "run scripts/install-llama-cpp")
    config, _ = await imported(tmp_path, FULL, LLAMA_SERVER=server, PEER=str((await aiohttp_server(app)).make_url("")))
    config["worker"]["simulated_gpus"] = [24, 24]
    config["models"]["both"] = config["models"]["Speech-en"] | {"aliases": ["small", "large"], "served_name": "*"}
    config["models"]["both"] |= {"gpu_memory_utilization": 0.05}
    node = await nodes(**config | {"log": {}})
    for name, tokens in (("gpt-4o-mini", 8), ("tiny-3.1:short", 2)):
        assert (await node.chat(name))["usage"]["completion_tokens"] == tokens
    for name in ("Speech-en", "images"):
        assert json.loads((await node.chat(name))["body"])["model"] == "kokoro"
    for name in ("both", "small", "large"):
        assert json.loads((await node.chat(name))["body"])["model"] == name
    reply = await node.chat("cloud/qwen")
    assert (reply["sent"]["model"], reply["sent"]["provider"], reply["key"]) == ("qwen", {"zdr": True}, "peer")
    assert (await node.chat("images", headers={})).status == 401
