"""What coding agents and chat front ends need from a pool."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
import yaml
from aiohttp import web

from tests.support.commands import poold
from tests.support.stand_ins import agents
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, QWEN_SMALL_BYTES, model_folder, published
from tests.support.waiting import until

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


async def cards_of(node):
    fields = ("max_model_len", "capabilities", "state", "description")
    return {card["id"]: tuple(card[name] for name in fields) for card in (await node.get("/v1/models"))["data"]}


async def test_the_list_of_models_tells_each_ones_context_capabilities_and_state_and_wakes_nothing(nodes, tmp_path):
    thinker = model_folder(tmp_path / "thinker", published("gemma-4-26B-A4B"), QWEN_SMALL_BYTES)
    (tmp_path / "thinker/chat_template.jinja").write_text("<|tool_call><|think|>")
    plain = model_folder(tmp_path / "plain", QWEN_SMALL, QWEN_SMALL_BYTES)
    (tmp_path / "plain/chat_template.jinja").write_text("{{ messages }}")
    models = {
        "coder": {"max_model_len": 8192, "description": "For code.", "aliases": ["gpt"], "loras": {"tuned": "org/a"}},
        "cold": {"model_path": thinker, "min_replicas": 0, "max_model_len": 4096},
        "plain": {"model_path": plain, "min_replicas": 0},
        "embed": {"args": ["--fake-task", "embed"]},
        "nowhere": {"labels": {"rack": "z"}},
    }
    node = await nodes(
        worker={"simulated_gpus": [24]},
        models={alias: {"fake": True} | fields for alias, fields in models.items()},
        splits={"mix": {"targets": {"coder": 1, "plain": 1, "embed": 0}}},
    )
    await node.running("embed")
    await node.running("coder")
    await node.admin("coder", "sleep")
    coder = 8192, ["chat", "tools"], "asleep", "For code."
    expected = dict.fromkeys(("coder", "gpt", "tuned"), coder) | {
        "cold": (4096, ["chat", "tools", "reasoning", "vision"], "unloaded", None),
        "plain": (32768, ["chat"], "unloaded", None),
        "embed": (131072, ["embeddings"], "awake", None),
        "nowhere": (None, ["chat", "tools"], "unavailable", None),
        "mix": (8192, ["chat"], "unloaded", None),
    }

    async def has_read_the_files():
        cards = await cards_of(node)
        return cards["plain"][0] and "vision" in cards["cold"][1]

    await until(has_read_the_files)
    assert await cards_of(node) == expected
    assert [
        event["model"] for event in await node.events("woke", "placed") if event["model"] not in ("coder", "embed")
    ] == []


async def test_an_output_limit_is_lowered_to_the_context(nodes):
    small = {"fake": True, "max_model_len": 8192, "fake_response": "Done."}
    models = {"auto": small, "on": small | {"fit_max_tokens": True}, "off": small | {"fit_max_tokens": False}}
    node = await nodes(models=models)
    for alias, on_messages, on_chat in (("auto", 200, 400), ("on", 200, 200), ("off", 400, 400)):
        body, headers = agents.claude_code(alias, "session")
        assert (await node.post("/v1/messages", body, headers=headers)).status == on_messages
        assert (await node.chat(alias, max_completion_tokens=32_000)).status == on_chat
    assert (await node.engine("on"))["last"]["body"]["max_completion_tokens"] == 8192

    body, headers = agents.claude_code("auto", "session", "word " * 9000)
    refusal = await node.post("/v1/messages", body, headers=headers)
    assert (refusal.status, refusal["type"], refusal["error"]["type"]) == (400, "error", "invalid_request_error")
    assert refusal.message.startswith("prompt is too long: 9") and "> 8192 maximum" in refusal.message
    assert (await node.chat("on", "word " * 9000, max_tokens=9))["error"]["code"] == "context_length_exceeded"


async def test_a_server_that_counts_the_prompt_against_the_limit_gets_what_is_left(nodes, aiohttp_server):
    async def answer(request):
        if (limit := (await request.json())["max_tokens"]) <= 7000:
            return web.json_response({"limit": limit})
        asked = f"you requested {1192 + limit} tokens (1192 in the messages, {limit} in the completion)"
        return web.json_response({"message": f"The maximum context length is 8192 tokens, but {asked}."}, status=400)

    app = web.Application()
    app.router.add_post("/v1/messages", answer)
    node = await nodes(models={"old": {"engine": "remote", "url": str((await aiohttp_server(app)).make_url("/v1"))}})
    assert (await node.post("/v1/messages", agents.claude_code("old", "session")[0])).json == {"limit": 7000}


async def test_a_conversation_stays_on_its_replica(nodes):
    node = await nodes(models={"m": {"fake": True, "fake_response": "Yes.", "min_replicas": 2}})
    await node.running("m", 2)
    for named in (False, True):
        replicas = {name: set() for name in "abcdef"}
        for turn in range(7):
            for name, used in replicas.items():
                # Without a session, only the prompt behind the changing block can tell.
                instructions = f"The project {turn if named else name}. " * 200
                body, headers = agents.claude_code("m", name if named else None, "Go on.", turn, instructions)
                used.add((await node.post("/v1/messages", body, headers=headers)).headers["X-Poold-Instance"])
        assert [len(used) for used in replicas.values()] == [1] * 6
        assert named or len(set().union(*replicas.values())) == 2
    for header in ("session-id", "x-session-affinity", "X-OpenWebUI-Chat-Id"):
        replies = [await node.chat("m", f"Turn {turn}", headers={header: header}) for turn in range(4)]
        assert len({reply.headers["X-Poold-Instance"] for reply in replies}) == 1


async def test_a_foreign_bearer_a_zstd_body_and_anthropics_error_shape(pool, make_key):
    key = await make_key(pool)
    foreign = {"Authorization": "Bearer sk-ant-of-another-service"}
    assert (await pool.chat("a", headers=foreign | {"x-api-key": key.secret})).status == 200
    assert (await pool.get("/admin/keys", headers=foreign | {"x-api-key": "admin-key-for-tests"})).status == 200
    assert (await pool.chat("a", headers=foreign | {"x-api-key": "wrong"})).status == 401

    body, headers = agents.codex("a", "session")
    packed = key.headers | headers | {"Content-Encoding": "zstd"}
    reply = await pool.post("/v1/responses", data=zstd.compress(json.dumps(body).encode()), headers=packed)
    got = (await pool.engine("a"))["last"]["body"]
    assert b"response.completed" in reply.body and got.pop("cache_salt") and got == body
    assert (await pool.post("/v1/responses", data=zstd.compress(bytes(200 << 20)), headers=packed)).status == 413

    refusal = await pool.post("/v1/messages", agents.claude_code("absent", "session")[0])
    assert (refusal["type"], refusal["error"]["type"], refusal.error) == (
        "error",
        "not_found_error",
        (404, "model_not_found"),
    )


async def test_names_that_do_not_exist_get_a_warning(nodes):
    node = await nodes(models={"coder": {"fake": True}}, splits={"typo": {"targets": {"Coder": 1}}})
    await until(lambda: "The target 'Coder' of the split 'typo' does not exist. Did you mean 'coder'?" in node.log)
    for command in ("splits", "reload", "check"):
        assert "Did you mean 'coder'?" in (await poold(node, command)).err
    added = await poold(node, "models", "add", "m", "--fake", "--no-wait", "fallbacks=Coder")
    assert "The fallback 'Coder' of 'm' does not exist" in added.err
    await poold(node, "splits", "set", "only", "m=1")
    assert "The split 'only' has no target that can serve" in (await poold(node, "models", "rm", "m")).err
    key = await node.post("/admin/keys", {"name": "k", "models": ["all", "Coder", "typo"], "expires_at": "2020-01-01"})
    for warning, words in zip(key["warnings"], ("leave models out", "'coder'?", "lies in the past"), strict=True):
        assert words in warning


async def test_commands_and_settings_work_behind_a_path_prefix(pool, aiohttp_server):
    async def forward(request):
        headers = {name: value for name, value in request.headers.items() if name == "Authorization"}
        reply = await pool.get("/" + request.match_info["rest"], headers=headers, params=request.query)
        return web.Response(status=reply.status, body=reply.body)

    app = web.Application()
    app.router.add_get("/llm/{rest:.*}", forward)
    base = str((await aiohttp_server(app)).make_url("/llm"))
    for url in (f"{base}/", f"{base}/v1", base.removeprefix("http://")):
        assert "narrow" in (await poold(pool, "models", "--url", url)).out
        assert f"ANTHROPIC_BASE_URL={base}\n" in (await poold(pool, "connect", "claude-code", "--url", url)).out


@pytest.fixture
async def team_pool(nodes):
    models = {
        "small": {"fake": True, "max_model_len": 8192},
        "org/coder:30b": {"fake": True, "max_model_len": 65536},
        "talker": {"fake": True, "max_model_len": 100_000, "capabilities": ["chat"]},
        "embed": {"fake": True, "capabilities": ["embeddings"]},
    }
    router = {"api_keys": ["a-clients-key"], "admin_key": "the-admins-key", "queue_timeout_s": 1800}
    return await nodes(router=router, models={alias: spec | {"min_replicas": 0} for alias, spec in models.items()})


async def test_connect_prints_each_clients_settings_and_no_secret(team_pool):
    node, url = team_pool, team_pool.url()
    clients = ("claude-code", "codex", "opencode", "continue", "open-webui", "openai")
    printed = {client: await poold(node, "connect", client) for client in clients}
    assert not [each for each in printed.values() if "s-key" in each.out + each.err]

    def variables(client):
        script = f"{printed[client].out}\n{sys.executable} -c 'import json, os; print(json.dumps(dict(os.environ)))'"
        return json.loads(subprocess.check_output(["sh", "-c", script], env=os.environ | {"POOLD_API_KEY": "mine"}))

    assert (
        variables("claude-code").items()
        >= {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "mine",
            "ANTHROPIC_MODEL": "org/coder:30b",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "org/coder:30b",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
            "API_TIMEOUT_MS": "3000000",
        }.items()
    )
    assert variables("openai").items() >= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "mine"}.items()
    assert variables("open-webui").items() >= {"AIOHTTP_CLIENT_TIMEOUT": "3000", "RAG_EMBEDDING_MODEL": "embed"}.items()
    codex = tomllib.loads(printed["codex"].out)
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model_context_window"], provider["base_url"], provider["env_key"]) == (
        65536,
        f"{url}/v1",
        "POOLD_API_KEY",
    )
    opencode = json.loads(printed["opencode"].out)["provider"]["poold"]["models"]
    assert {name: each["limit"]["context"] for name, each in opencode.items()} == {
        "org/coder:30b": 65536,
        "small": 8192,
    }
    roles = {each["model"]: each["roles"][0] for each in yaml.safe_load(printed["continue"].out)["models"]}
    assert roles == {"org/coder:30b": "chat", "small": "chat", "talker": "chat", "embed": "embed"}
    assert not await node.events("placed")


async def test_connect_with_a_developers_own_key_offers_only_that_keys_models(team_pool):
    async def connect(key, *words, code=0):
        return await poold(
            None, "connect", "codex", "--url", team_pool.url(), *words, env={"POOLD_API_KEY": key}, code=code
        )

    small, talker = [
        (await team_pool.post("/admin/keys", {"name": name, "models": [name]}))["key"] for name in ("small", "talker")
    ]
    assert "8,192 tokens, which is little" in (await connect(small)).err
    assert "No model lists tools" in (await connect(talker, code=1)).err
    assert "does not list tools" in (await connect(talker, "--model", "talker")).err
    assert "has no model 'talker'" in (await connect(small, "--model", "talker", code=1)).err
    assert "Set POOLD_API_KEY" in (await connect("", code=4)).err
