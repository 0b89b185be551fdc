"""What a real llama-server has room for, and what poold says of it."""

import asyncio
import os
import signal

import psutil
import pytest

from poold.engines.flags import value_of
from tests.support.pool import say
from tests.support.programs import program
from tests.support.stand_ins.batch_files import Batch, lines
from tests.support.stand_ins.models.tiny_gguf import write_encoder, write_model
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(nodes, tmp_path):
    server = program("llama-server", "run scripts/install-llama-cpp")

    async def start(context=2048, command=(), host_env=None, write=write_model, **fields):
        node = await nodes(llamacpp={"command": [server, "--threads", "1", *command]}, env=host_env or {})
        path = write(tmp_path / "m.gguf", context=context)
        await node.register("m", fake=False, model_path=str(path), **fields)
        return node

    return start


@pytest.mark.parametrize(
    ("given", "context", "slots", "cache"),
    [
        ({"max_model_len": 8192}, 2048, 4, 2048),
        ({"max_model_len": 1000}, 1024, 4, 1000),
        ({"max_model_len": 4096, "args": ["--override-kv", "llama.context_length=int:4096"]}, 4096, 4, 4096),
        ({"env": {"LLAMA_ARG_N_PARALLEL": "8"}}, 2048, 8, 16_384),
        ({"env": {"LLAMA_ARG_N_PARALLEL": "8", "LLAMA_ARG_KV_UNIFIED": "1", "LLAMA_ARG_CTX_SIZE": "512"}}, 512, 8, 512),
        ({"env": {"LLAMA_ARG_N_PARALLEL": "8"}, "args": ["-np", "2"]}, 2048, 2, 4096),
        ({"host_env": {"LLAMA_ARG_N_PARALLEL": "6"}}, 2048, 6, 12_288),
        ({"command": ["--parallel", "3"], "capacity": 2}, 2048, 2, 6144),
    ],
)
async def test_the_context_and_the_slots_are_the_servers_own(serve, given, context, slots, cache):
    node = await serve(**given)
    report = await node.instance("m")
    assert (await node.chat("m", "a" * 9000))["error"]["n_ctx"] == context
    assert ((await node.get("/v1/models"))["data"][0]["max_model_len"], report["capacity"]) == (context, slots)
    assert value_of(psutil.Process(report["pid"]).cmdline(), "--ctx-size") == str(cache)


@pytest.mark.parametrize(
    "given",
    [
        {"args": ["--embeddings", "--pooling", "mean"]},
        {"env": {"LLAMA_ARG_EMBEDDINGS": "1", "LLAMA_ARG_POOLING": "last"}},
    ],
)
async def test_every_input_within_the_context_gets_its_vector(serve, given):
    node = await serve(**given)
    assert (await node.get("/v1/models"))["data"][0]["capabilities"] == ["embeddings"]
    texts = ["a" * 600, "b" * 1500, "c" * 900, "d" * 2040]
    replies = await asyncio.gather(*(node.post("/v1/embeddings", {"model": "m", "input": x}) for x in [*texts, texts]))
    assert [len(reply["data"]) for reply in replies] == [1, 1, 1, 1, 4]
    too_long = await node.post("/v1/embeddings", {"model": "m", "input": "a" * 3000})
    assert too_long.status == 400 and "context" in too_long["error"]["message"]


@pytest.mark.parametrize(("args", "context"), [([], 2048), (["-ub", "1024"], 1024)])
async def test_an_encoder_keeps_its_slots_and_takes_the_context_that_is_listed(serve, args, context):
    async def embed(tokens):
        return await node.post("/v1/embeddings", {"model": "m", "input": "a " * (tokens - 2)})

    node = await serve(write=write_encoder, args=["--embeddings", *args])
    assert (await node.get("/v1/models"))["data"][0]["max_model_len"] == context
    assert (await node.instance("m"))["capacity"] == 4
    sizes = [602, context, 900, 1000]
    assert [reply["usage"]["prompt_tokens"] for reply in await asyncio.gather(*map(embed, sizes))] == sizes
    assert (await embed(context + 1)).status == 400


@pytest.mark.parametrize(
    ("path", "stream", "limit"),
    [
        ("/v1/chat/completions", False, {"max_tokens": 100}),
        ("/v1/chat/completions", True, {"max_tokens": 100}),
        ("/v1/chat/completions", True, {"max_tokens": None}),
        ("/v1/completions", False, {"max_tokens": 100}),
        ("/v1/messages", True, {"max_tokens": 100}),
        ("/v1/responses", True, {"max_output_tokens": 100}),
    ],
)
async def test_requests_that_each_fit_are_all_answered(serve, path, stream, limit):
    async def ask(text):
        if stream:
            answer = await (await node.stream("m", text, path=path, **limit)).rest()
            return not answer.errors and len(answer.events) >= 100
        prompt = {"prompt": text} if path == "/v1/completions" else {"messages": say(text)}
        return (await node.post(path, {"model": "m", **prompt, **limit})).status == 200

    node = await serve()
    assert await asyncio.gather(*(ask(letter * 700) for letter in "abcd")) == [True] * 4


async def test_a_request_may_follow_a_stream_at_once(serve):
    node = await serve()
    streams = await asyncio.gather(*(node.stream("m", "a" * 1100, max_tokens=1) for _ in range(60)))
    assert all([(await each.rest()).done for each in streams])
    assert "broke" not in node.log


async def test_requests_that_fit_together_run_together_and_the_others_wait(serve):
    node = await serve(context=65_536)
    long = await (await node.stream("m", max_tokens=60_000)).read(2)
    assert (await node.chat("m", max_tokens=5)).status == 200
    waiting = asyncio.create_task(node.chat("m", "b" * 6000, max_tokens=5))
    await node.instance_when("m", inflight_requests=2)
    await long.read(200)
    assert not waiting.done()
    long.close()
    assert (await waiting).status == 200


async def test_a_request_that_waits_for_room_outlives_a_crash(serve):
    node = await serve(context=65_536)
    long = await (await node.stream("m")).read(2)
    waiting = asyncio.create_task(node.chat("m", max_tokens=5))
    os.kill((await node.instance_when("m", inflight_requests=2))["pid"], signal.SIGKILL)
    await node.instance_when("m", crashes=1)
    # It would be resumed, and would fill the context again.
    long.close()
    assert (await waiting).status == 200


async def test_the_room_of_an_abandoned_request_is_reused_only_once_the_server_has_dropped_it(serve):
    node = await serve(context=8192)
    port = (await node.instance("m"))["port"]

    async def is_generating():
        async with node.direct("GET", port, "/metrics") as page:
            return "llamacpp:requests_processing 1" in await page.text()

    abandoned = asyncio.create_task(node.chat("m", "a" * 2500))
    await until(is_generating)
    abandoned.cancel()
    assert (await node.chat("m", "b" * 6000, max_tokens=5)).status == 200
    (log,) = node.state_dir.glob("logs/*.log")
    assert "Context size has been exceeded" not in log.read_text()


async def test_a_hang_up_frees_its_room_while_another_request_still_runs(serve):
    node = await serve(context=65_536)
    long = await (await node.stream("m", max_tokens=40_000)).read(2)
    (await (await node.stream("m", max_tokens=20_000)).read(2)).close()

    (await (await node.stream("m", max_tokens=20_000)).read(2)).close()

    assert (await node.instance("m"))["inflight_requests"] >= 1
    long.close()


async def test_a_batch_line_that_fills_the_cache_gives_way_to_a_client(serve):
    node = await serve(context=65_536)
    batch = await Batch.submit(node, lines(1, max_tokens=65_000))
    await node.instance_when("m", batch_requests=1)

    assert (await node.chat("m", "b" * 2000, max_tokens=5)).status == 200

    assert (await batch.get())["request_counts"]["completed"] == 0
