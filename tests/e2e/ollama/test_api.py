"""Ollama's API meets the pool's other features, on fake engines and a scripted service."""

import asyncio
import json
import os
import signal

import ollama
import pytest
from aiohttp import web

from tests.e2e.servers.conftest import command
from tests.support.peers.ollama import lines_of, run_ollama
from tests.support.pool import Node, say
from tests.support.stand_ins.models.tiny_gguf import write_model

PNG = "iVBORw0KGgo="
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "required": None}}}]
MODELS = {
    "a": {"fake": True, "aliases": ["Other:7b"], "min_replicas": 2},
    "b": {"fake": True, "system_prompt": "Be terse.", "defaults": {"temperature": 0.5, "top_k": 7}},
    "thinker": {"fake": True, "fake_response": "<think> Let me see. </think> Yes."},
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    router = {"api_keys": ["key-from-the-config"], "admin_key": "admin-key-for-tests", "keep_alive_s": 0.2}
    splits = {"either": {"targets": {"a": 1, "b": 1}}}
    node = Node(tmp_path_factory.mktemp("ollama"), router=router, models=MODELS, splits=splits)
    node.launch()
    yield node
    asyncio.run(node.close())


@pytest.fixture
async def pool(node):
    async with node.visit(("b", "thinker")):
        await node.running("a", 2)
        yield node
    assert "Traceback" not in node.log


async def chat(pool, model, headers=None, **fields):
    return await pool.post("/api/chat", {"model": model, "messages": say("Hello"), **fields}, headers=headers)


async def sent_to(pool, model):
    return (await pool.engine(model))["last"]["body"]


def text_of(lines, member="content"):
    return "".join(each["message"].get(member, "") for each in lines)


async def test_names_have_tags_on_every_api_and_need_no_v1(pool):
    listed = [each["name"] for each in (await pool.get("/api/tags"))["models"]]
    assert {"a:latest", "Other:7b", "either:latest"} <= set(listed)
    for name in (*listed, "other:7B", "registry.ollama.ai/library/a"):
        assert (await chat(pool, name, stream=False))["model"] == name
    assert b"Ollama is running" in (await pool.get("/", headers={})).body
    assert (await pool.get("/models")).json == (await pool.get("/v1/models")).json
    assert (await pool.get("/models/a:latest"))["id"] == "a"
    for path, fields in {
        "/chat/completions": {"messages": say("Hi")},
        "/completions": {"prompt": "Hi"},
        "/responses": {"input": "Hi"},
    }.items():
        assert (await pool.post(path, {"model": "a:latest", **fields}))["model"] == "a"


async def test_keys_limits_and_usage_apply(pool):
    made = await pool.post("/admin/keys", {"name": "limited", "models": ["a"], "rpm": 2})
    key = {"Authorization": f"Bearer {made['key']}"}
    assert [each["name"] for each in (await pool.get("/api/tags", headers=key))["models"]] == ["Other:7b", "a:latest"]
    replies = [await chat(pool, "b:latest", key), await pool.post("/api/show", {"model": "b"}, headers=key)]
    replies += [await chat(pool, "a", {}), await pool.get("/api/ps", headers={})]
    last = [lines_of(await chat(pool, "a:latest", key))[-1], (await chat(pool, "a", key, stream=False)).json]
    replies.append(await chat(pool, "a", key))
    assert [(each.status, type(each["error"])) for each in replies] == [(s, str) for s in (403, 403, 401, 401, 429)]
    (row,) = (await pool.get("/admin/usage?key=limited"))["usage"]
    assert row["prompt_tokens"] == sum(each["prompt_eval_count"] for each in last) > 0
    assert row["completion_tokens"] == sum(each["eval_count"] for each in last) > 0


async def test_a_client_can_wake_a_model_but_not_unload_pin_or_restart_it(pool):
    async def running():
        return "b:latest" in [each["name"] for each in (await pool.get("/api/ps"))["models"]]

    before = await pool.instance("b")
    assert (await pool.post("/api/generate", {"model": "b", "keep_alive": "0s"}))["done_reason"] == "unload"
    for keep_alive in (0, -1):
        assert (await chat(pool, "b", keep_alive=keep_alive, options={"num_ctx": 99})).status == 200
    assert await running()
    await pool.admin("b", "sleep")
    await pool.post("/api/chat", {"model": "b", "keep_alive": 0})
    assert (await pool.instance("b"))["level_name"] != "ACTIVE"
    assert (await pool.post("/api/chat", {"model": "b", "keep_alive": -1}))["done_reason"] == "load"
    await pool.instance_when("b", timeout=0.5, level_name="ACTIVE", pid=before["pid"])


async def test_a_models_system_prompt_and_defaults_give_way_to_the_clients(pool):
    await chat(pool, "b", options={"top_k": 3, "num_predict": -1})
    sent = await sent_to(pool, "b")
    assert sent["messages"] == [{"role": "system", "content": "Be terse."}, *say("Hello")]
    assert (sent["temperature"], sent["top_k"], "max_tokens" in sent) == (0.5, 3, False)
    await pool.post("/api/generate", {"model": "b", "prompt": "Hello", "system": "Mine."})
    assert [each["content"] for each in (await sent_to(pool, "b"))["messages"]] == ["Mine.", "Hello"]
    for path, fields, member in (
        ("/v1/responses", {"input": "Hello"}, "instructions"),
        ("/v1/messages", {"messages": say("Hello"), "max_tokens": 5}, "system"),
    ):
        for given, wanted in (({}, "Be terse."), ({member: "Mine."}, "Mine.")):
            await pool.post(path, {"model": "b", **fields, **given})
            assert (await sent_to(pool, "b"))[member] == wanted


async def test_tools_images_and_thoughts(pool):
    whole = await chat(pool, "b", tools=TOOLS, stream=False)
    (streamed,) = [each["message"] for each in lines_of(await chat(pool, "b", tools=TOOLS))[:-1]]
    for message in (whole["message"], streamed):
        (call,) = message["tool_calls"]
        assert call["function"] == {"index": 0, "name": "weather", "arguments": {"city": "Paris", "unit": "celsius"}}

    calls = [{"function": {"name": name, "arguments": {"n": 1}}} for name in ("weather", "time")]
    results = [{"role": "tool", "tool_name": "time", "content": "9"}, {"role": "tool", "content": "warm"}]
    history = [{"role": "user", "images": [PNG]}, {"role": "assistant", "tool_calls": calls}, *results]
    assert (await chat(pool, "b", messages=history)).status == 200
    _, user, assistant, *sent = (await sent_to(pool, "b"))["messages"]
    assert user["content"][0]["image_url"]["url"] == f"data:image/png;base64,{PNG}"
    assert [each["tool_call_id"] for each in sent] == [each["id"] for each in reversed(assistant["tool_calls"])]

    for think, thoughts in ((None, "Let me see. "), (False, "")):
        lines = lines_of(await chat(pool, "thinker", think=think))
        assert (text_of(lines, "thinking"), text_of(lines)) == (thoughts, "Yes.")
    assert (await sent_to(pool, "thinker"))["chat_template_kwargs"]["enable_thinking"] is False


async def test_a_stream_is_kept_alive_and_resumed(pool):
    async def ask(kill=False):
        body, lines = {"model": "slow", "messages": say("Hello"), "options": {"num_predict": 30}}, []
        async with pool.session.post(pool.url() + "/api/chat", json=body, headers=pool.headers("")) as reply:
            async for line in reply.content:
                lines.append(json.loads(line))
                if kill and len(text_of(lines).split()) > 2:
                    os.kill(pids.pop(), signal.SIGKILL)
                    kill = False
        return lines

    model = await pool.register("slow", defaults={"fake": {"token_ms": 30, "first_token_ms": 600}})
    pids = [each["pid"] for each in model["instances"]]
    whole, resumed = await ask(), await ask(kill=True)
    assert whole[0]["message"]["content"] == "" and not pids
    assert (text_of(resumed), resumed[-1]["eval_count"]) == (text_of(whole), 30)
    assert [each["done"] for each in resumed].count(True) == 1


async def test_a_remote_fallback_gets_only_openais_members_and_its_failure_is_the_last_line(pool, aiohttp_server):
    bodies = []

    async def answer(request):
        bodies.append(await request.json())
        events = [{"choices": [{"delta": {"reasoning_content": "Hm", "content": "Hi"}}]}, {"error": {"message": "Oh"}}]
        text = "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in events)
        return web.Response(text=text, content_type="text/event-stream")

    (app := web.Application()).router.add_post("/v1/chat/completions", answer)
    await pool.register("far", fake=False, engine="remote", url=str((await aiohttp_server(app)).make_url("/v1")))
    await pool.register("near", fallbacks=["far"], wait=False, min_replicas=0)
    await pool.admin("near", "stop")
    *_, said, last = lines_of(await chat(pool, "near", think=True, format="json", options={"top_k": 3, "seed": 1}))
    assert said["message"] == {"role": "assistant", "content": "Hi", "thinking": "Hm"} and list(last) == ["error"]
    assert set(bodies[0]) == {"model", "messages", "stream", "stream_options", "response_format", "seed"}
    for alias in ("near", "far"):
        await pool.call("DELETE", f"/admin/models/{alias}")


async def test_bad_requests_and_changes_are_refused_with_their_cause(pool):
    for fields, cause in (
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": {"temperature": -1}}, "temperature must be non-negative"),
        ({"format": "xml"}, "format"),
        ({"context": [1, 2, 300]}, "context"),
        ({"template": "{{ .System }}"}, "raw"),
    ):
        reply = await pool.post("/api/generate", {"model": "a", "prompt": "Hello", **fields})
        assert reply.status == 400 and cause in reply["error"], reply
    assert (await pool.post("/api/chat", data=b"{")).status == 400
    assert (await chat(pool, "a", messages=[[]] * 600_000)).status == 413
    for method, path in (("POST", "create"), ("POST", "copy"), ("POST", "push"), ("DELETE", "delete")):
        reply = await pool.call(method, f"/api/{path}", {"model": "a"})
        assert reply.status == 403 and "`poold " in reply["error"]
    assert lines_of(await pool.post("/api/pull", {"name": "a:latest"})) == [{"status": "success"}]
    assert "poold models add" in (await pool.post("/api/pull", {"model": "llama3.1:8b"}))["error"]


async def test_the_ollama_program_gets_in_by_its_network_and_a_client_by_a_password(pool, tmp_path):
    await run_ollama(pool.url(), tmp_path, "list", code=1)
    made = await pool.post("/admin/keys", {"name": "desks", "models": ["thinker"], "networks": ["127.0.0.0/8"]})
    assert "Yes." in await run_ollama(pool.url(), tmp_path, "run", "thinker", "Hello")
    assert (await chat(pool, "thinker", {"Origin": "https://elsewhere.example"})).status in (401, 403)
    client = ollama.AsyncClient(pool.url(), auth=("any", "key-from-the-config"))
    assert (await client.generate("b", "Hello")).response
    await client.close()
    assert [row["requests"] for row in (await pool.get("/admin/usage?key=desks"))["usage"]] == [1]
    await pool.call("DELETE", f"/admin/keys/{made['name']}")


async def test_a_command_serves_a_keyless_client_behind_a_trusted_proxy(nodes):
    router = {"admin_key": "admin-key-for-tests", "trusted_proxies": ["127.0.0.1"]}
    node = await nodes(router=router, models={"any": command()})
    await node.post("/admin/keys", {"name": "desks", "networks": ["10.1.0.0/16", "127.0.0.0/8"]})
    await node.running("any")
    desk = {"X-Forwarded-For": "10.1.2.3"}
    assert (await chat(node, "any:latest", desk, stream=False))["message"]["content"] == "from any server"
    assert lines_of(await chat(node, "any", desk))[-1]["done"]
    assert (await node.post("/api/show", {"model": "any"}, headers=desk))["capabilities"] == ["completion", "tools"]
    for others in ({}, {"X-Forwarded-For": "10.2.0.1"}, {"X-Forwarded-For": "10.1.2.3, 10.2.0.1"}):
        for reply in (await chat(node, "any", others), await node.get("/api/tags", headers=others)):
            assert (reply.status, type(reply["error"])) == (401, str)


async def test_the_first_list_has_the_sizes_of_models_that_have_never_started(nodes, tmp_path):
    write_model(file := tmp_path / "tiny.gguf")
    paths = {"there": file, "missing": tmp_path / "missing.gguf"}
    node = await nodes(models={name: {"model_path": str(path), "min_replicas": 0} for name, path in paths.items()})
    sizes = {each["name"]: each["size"] for each in (await node.get("/api/tags"))["models"]}
    assert sizes == {"there:latest": file.stat().st_size, "missing:latest": 0}
