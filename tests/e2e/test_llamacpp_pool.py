"""A real llama-server behind a real poold."""

import asyncio
import os
import signal

import anthropic
import psutil
import pytest

from poold.engines.flags import value_of
from tests.support.killed_streams import check_killed_streams
from tests.support.pool import say
from tests.support.programs import program
from tests.support.stand_ins.models.scripted_model import Script
from tests.support.stand_ins.models.tiny_gguf import write_model
from tests.support.waiting import alive, children_with, until

LONG = 32_768


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny model.gguf", context=LONG)


@pytest.fixture
def pool(nodes):
    server = program("llama-server", "run scripts/install-llama-cpp")
    return lambda **tables: nodes(llamacpp={"command": [server, "--threads", "1"]}, **tables)


async def serve(node, alias, path, **fields):
    await node.register(alias, fake=False, model_path=str(path), **fields)
    return await node.instance(alias)


async def error_of(node, alias, path, **fields):
    await node.register(alias, fake=False, model_path=str(path), wait=False, **fields)
    return (await node.model_when(alias, lambda model: model["status"] == "ERROR"))["error"]


async def test_streams_a_chat_is_unloaded_when_idle_and_comes_back(pool, model):
    node = await pool(env={"LLAMA_API_KEY": "meant for another llama-server"})
    await serve(node, "org/tiny", model, max_model_len=512, sleep={"level1_after_s": 0.1, "unload_after_s": 1})

    async def streamed_chat():
        async with node.openai() as client:
            options = {"max_tokens": 20, "temperature": 0, "stream_options": {"include_usage": True}}
            stream = await client.chat.completions.create(model="org/tiny", messages=say("hi"), stream=True, **options)
            *chunks, last = [chunk async for chunk in stream]
        assert (last.model, last.usage.completion_tokens) == ("org/tiny", 20)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    text = await streamed_chat()
    assert len(text) == 20
    await node.instance_when("org/tiny", status="RUNNING", level_name="UNLOADED", pid=None, held_bytes=0)
    assert not children_with("llama-server", node.process.pid)
    assert await streamed_chat() == text
    report = await node.instance("org/tiny")
    assert (report["engine"], report["crashes"], report["tensor_split"]) == ("llamacpp", 0, None)
    assert report["engine_version"]


async def test_speaks_each_api_and_keeps_its_other_routes_closed(pool, model):
    node = await pool()
    report = await serve(node, "tiny", model, max_model_len=512)
    for path in ("/v1/chat/completions", "/v1/completions"):
        stream = await (await node.stream("tiny", path=path, max_tokens=5)).rest()
        assert stream.done and len(stream.text) == 5 and all(event["choices"] for event in stream.events)
    responses = await (await node.stream("tiny", path="/v1/responses", max_output_tokens=5)).rest()
    assert responses.events[-1]["type"] == "response.completed"
    async with (
        anthropic.AsyncAnthropic(base_url=node.url(), api_key="none") as client,
        client.messages.stream(model="tiny", messages=say("hi"), max_tokens=5) as messages,
    ):
        assert len(await messages.get_final_text()) == 5
    assert [row["completion_tokens"] for row in (await node.get("/admin/usage"))["usage"]] == [20]

    # It closes a connection after 100 requests, and after an error. More than its slots wait in poold.
    replies = await asyncio.gather(*(node.chat("tiny", max_tokens=1) for _ in range(450)))
    assert {reply.status for reply in replies} == {200}
    too_long = await node.chat("tiny", "a" * 600)
    assert (too_long.status, too_long["error"]["n_ctx"]) == (400, 512)
    assert (await node.post("/v1/embeddings", {"model": "tiny", "input": "a"})).status == 501

    for path in ("/props", "/slots", "/completion", "/lora-adapters", "/tools", "/apply-template"):
        assert (await node.post(path, {"model": "tiny"})).status == 404
        assert (await node.post(f"/proxy/tiny{path}", {}, role="worker")).status == 404
    for path, status in (("/", 404), ("/slots", 501)):
        async with node.direct("GET", report["port"], path) as direct:
            assert direct.status == status
    assert {each.laddr.ip for each in psutil.Process(report["pid"]).net_connections()} == {"127.0.0.1"}

    assert "cannot sleep" in (await node.post("/instances/tiny/sleep", {"level": 1}, role="worker"))["message"]
    assert (await node.chat("tiny", max_tokens=1)).status == 200


async def test_every_choice_and_every_prompt_is_charged(pool, model):
    node = await pool()
    await serve(node, "tiny", model, max_model_len=512)

    async def charged(path, **fields):
        async def totals():
            [row] = (await node.get("/admin/usage"))["usage"] or [{}]
            return row.get("prompt_tokens", 0), row.get("completion_tokens", 0)

        before, body = await totals(), {"model": "tiny", "max_tokens": 8, **fields}
        async with node.session.post(node.url() + path, json=body) as reply:
            assert reply.status == 200 and await reply.read()
        return tuple(after - earlier for after, earlier in zip(await totals(), before, strict=True))

    chat, text, prompts = "/v1/chat/completions", "/v1/completions", ["a" * 30, "b" * 70]
    of_chat, _ = await charged(chat, messages=say("hi"))
    of_both = sum([(await charged(text, prompt=each))[0] for each in prompts])
    for stream in (False, True):
        assert await charged(chat, messages=say("hi"), n=3, stream=stream) == (of_chat, 24)
        assert await charged(text, prompt=prompts, stream=stream) == (of_both, 16)


async def test_cached_tokens_have_their_own_price(pool, model):
    node = await pool()
    await serve(node, "tiny", model, max_model_len=512, price={"input": 1e6, "cached_input": 1e3})
    usages = [(await node.chat("tiny", max_tokens=1))["usage"] for _ in range(2)]
    cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    [row] = (await node.get("/admin/usage"))["usage"]
    assert cached and row["cost"] == pytest.approx(row["prompt_tokens"] - cached + cached / 1000)


async def test_shares_gpus_with_other_engines_and_is_adopted(pool, model):
    node = await pool(worker={"simulated_gpus": [24] * 4}, sleep={"min_awake_s": 0})
    report = await serve(node, "tiny", model, gpu_id="0,2,3", gpu_memory_utilization=0.6)
    assert report["tensor_split"] == "0.33,0.00,0.33,0.34"
    engine = psutil.Process(report["pid"])
    assert value_of(engine.cmdline(), "--tensor-split") == "0.33,0.33,0.34"
    assert engine.environ()["CUDA_VISIBLE_DEVICES"] == "0,2,3"

    await node.restart(signal.SIGKILL)
    assert (await node.chat("tiny", max_tokens=1)).status == 200
    assert (await node.instance("tiny"))["pid"] == engine.pid

    await node.register("other", gpu_id="2", gpu_memory_utilization=0.6, wait=False)
    assert (await node.chat("other")).status == 200
    assert (await node.instance("tiny"))["level_name"] == "UNLOADED" and not alive(engine.pid)
    assert (await node.chat("tiny", max_tokens=1)).status == 200
    assert (await node.instance("other"))["level_name"] == "SLEEP_1"

    pid = (await node.instance("tiny"))["pid"]
    assert await node.exit(signal.SIGTERM) == 0
    assert not alive(pid)


async def test_a_completion_without_a_limit_is_resumed_without_one(pool, tmp_path):
    node, script = await pool(), Script(thinks=150)
    report = await serve(node, "m", script.write_gguf(tmp_path / "m.gguf", ballast=16_384))
    stream = await (await node.stream("m", path="/v1/completions")).read(3)
    os.kill(report["pid"], signal.SIGKILL)
    assert ((await stream.rest()).text, stream.errors) == ("".join(script.tokens[:-1]), [])


@pytest.mark.slow
async def test_agents_streams_survive_two_kills(pool, tmp_path):
    node, script = await pool(), Script(thinks=60, says=100, writes=250)
    await serve(node, "agent", script.write_gguf(tmp_path / "agent.gguf", ballast=8192), args=["--parallel", "12"])
    await check_killed_streams(node, "agent", script, kills=2, timeout_s=150)


async def test_a_full_shared_cache_is_an_error_event_and_no_crash(pool, model):
    node = await pool()
    report = await serve(node, "tiny", model, max_model_len=256)
    stream = await (await node.stream("tiny", n=3, max_tokens=200)).rest()
    assert "Context size has been exceeded" in stream.errors[0]["message"]
    assert (await node.chat("tiny", max_tokens=1)).status == 200
    assert (await node.instance("tiny"))["pid"] == report["pid"]


@pytest.mark.slow
async def test_an_abandoned_stream_frees_its_slot_and_a_frozen_engine_is_replaced(pool, model):
    node = await pool(worker={"hang_timeout_s": 1})
    report = await serve(node, "tiny", model, args=["--parallel", "1"])
    (await (await node.stream("tiny")).read(2)).close()
    assert (await node.chat("tiny", max_tokens=1)).status == 200
    os.kill(report["pid"], signal.SIGSTOP)
    assert (await node.chat("tiny", max_tokens=1)).status == 200
    await until(lambda: not alive(report["pid"]))


async def test_split_files_and_embeddings(pool, tmp_path):
    node = await pool()
    first = write_model(tmp_path / "m.gguf", tensors_per_file=8)
    await serve(node, "vectors", first, args=["--embeddings", "--pooling", "mean"])
    reply = await node.post("/v1/embeddings", {"model": "vectors", "input": "abc"})
    assert len(reply["data"][0]["embedding"]) == 64


async def test_says_what_is_wrong(pool, model, tmp_path):
    node = await pool()
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:200_000])
    assert "page.gguf is not a GGUF file" in await error_of(node, "page", tmp_path / "page.gguf")
    assert "cut.gguf is incomplete" in await error_of(node, "cut", tmp_path / "cut.gguf")
    assert "refused its args: error: invalid argument: --x" in await error_of(node, "args", model, args=["--x"])
    assert "does not exist" in await error_of(node, "late", tmp_path / "late.gguf")
    (tmp_path / "late.gguf").symlink_to(model)
    await node.running("late")


async def test_says_that_the_program_is_missing(nodes, model):
    node = await nodes(llamacpp={"command": ["/nowhere/llama-server"]})
    error = await error_of(node, "tiny", model)
    assert "'/nowhere/llama-server' was not found" in error and "[llamacpp]" in error


async def test_it_serves_on_a_unix_socket_and_is_adopted_there(pool, model):
    node = await pool(worker={"engine_sockets": True})
    report = await serve(node, "tiny", model, max_model_len=512)
    assert report["port"] is None and psutil.Process(report["pid"]).net_connections("tcp") == []
    await node.restart()
    assert len((await (await node.stream("tiny", max_tokens=5)).rest()).text) == 5
    assert (await node.instance("tiny"))["pid"] == report["pid"]
