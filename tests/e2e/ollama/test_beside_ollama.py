"""The real Ollama, and a poold with real llama.cpp that has imported its store, get the same requests."""

import asyncio
import json
import tomllib
from contextlib import suppress

import aiohttp
import pytest

from tests.support.commands import poold
from tests.support.peers.ollama import check_clients, lines_of, real_ollama, run_ollama
from tests.support.pool import Reply, say
from tests.support.programs import program
from tests.support.stand_ins.models.tiny_gguf import write_encoder, write_model
from tests.support.waiting import until

pytestmark = pytest.mark.slow

CHAT, EMBED = "tiny:1b", "team/encoder:latest"
# The template is the GGUF file's own, in Go.
MODELFILE = '''FROM ./tiny.gguf
TEMPLATE """{{ range .Messages }}{{ .Role }}: {{ .Content }}
{{ end }}assistant:"""
SYSTEM be terse
PARAMETER temperature 0
PARAMETER num_predict 6
PARAMETER num_ctx 256
PARAMETER repeat_penalty 1
PARAMETER num_thread 1
'''
CHATTING, PROMPTING = {"model": CHAT, "messages": say("hello")}, {"model": CHAT, "prompt": "hello"}
WHOLE = {"stream": False}
SAME_REQUESTS = [
    *(("/api/chat", CHATTING | more) for more in ({}, WHOLE, {"options": {"num_predict": 2, "unknown": 1}})),
    ("/api/chat", CHATTING | WHOLE | {"model": "TINY:1b", "logprobs": True, "top_logprobs": 2}),
    ("/api/chat", CHATTING | WHOLE | {"messages": [{"role": "system", "content": "be long"}, *say("hello")]}),
    *(("/api/generate", PROMPTING | more) for more in ({}, WHOLE, {"raw": True}, WHOLE | {"system": "be long"})),
    ("/api/embed", {"model": EMBED, "input": ["a", "a a"]}),
    ("/api/embed", {"model": "team/encoder", "input": "a", "dimensions": 3}),
    ("/api/embeddings", {"model": EMBED, "prompt": "a"}),
    # These only load a model.
    *((path, {"model": CHAT}) for path in ("/api/chat", "/api/generate")),
    *((path, {"model": EMBED}) for path in ("/api/embed", "/api/embeddings")),
    *((path, None) for path in ("/api/tags", "/api/ps", "/api/version")),
    # These are refused.
    *((path, {"model": "other"}) for path in ("/api/chat", "/api/generate", "/api/embed", "/api/show")),
    ("/api/chat", {}),
    ("/api/chat", CHATTING | {"messages": "hello"}),
    ("/api/chat", CHATTING | {"think": True}),
    ("/api/chat", CHATTING | {"tools": [{"type": "function", "function": {"name": "look"}}]}),
    ("/api/generate", PROMPTING | {"suffix": "world"}),
    ("/api/generate", PROMPTING | {"raw": True, "system": "be long"}),
    ("/api/embed", {"model": EMBED, "input": "a " * 100, "truncate": False}),
    ("/api/chat", {"model": CHAT, "keep_alive": 0}),
]
SAME_VALUES = ("model", "done", "done_reason", "message", "response", "eval_count", "prompt_eval_count")


def shape_of(value):
    if isinstance(value, dict):
        return {name: shape_of(each) for name, each in value.items()}
    return [shape_of(each) for each in value[:1]] if isinstance(value, list) else type(value).__name__


async def ask(node, url, path, body):
    async with node.session.request("GET" if body is None else "POST", url + path, json=body) as reply:
        return Reply(reply.status, reply.headers, await reply.read())


def objects_in(reply):
    return lines_of(reply) if "ndjson" in reply.headers["Content-Type"] else [reply.json]


@pytest.fixture
async def both(nodes, tmp_path):
    """poold, and Ollama's URL."""
    server = program("llama-server", "run scripts/install-llama-cpp")
    write_model(tmp_path / "tiny.gguf")
    write_encoder(tmp_path / "encoder.gguf", context=64)

    async def is_up():
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("HEAD", url):
                return True

    with real_ollama(tmp_path) as url:
        await until(is_up)
        for name, text in ((CHAT, MODELFILE), (EMBED, "FROM ./encoder.gguf\nPARAMETER num_thread 1")):
            (tmp_path / "Modelfile").write_text(text)
            await run_ollama(url, tmp_path, "create", name, "-f", tmp_path / "Modelfile")
        imported = tomllib.loads((await poold(None, "import", "ollama", tmp_path / ".ollama/models")).out)
        yield await nodes(llamacpp={"command": [server]}, **imported), url


async def test_an_imported_store_answers_as_ollama_does(both, tmp_path):
    node, url = both
    for path, body in SAME_REQUESTS:
        theirs, ours = await asyncio.gather(*(ask(node, each, path, body) for each in (url, node.url())))
        about = path, body, theirs, ours
        assert (ours.status, ours.headers["Content-Type"].split(";")[0]) == (
            theirs.status,
            theirs.headers["Content-Type"].split(";")[0],
        ), about
        got, wanted = objects_in(ours), objects_in(theirs)
        assert list(map(shape_of, got)) == list(map(shape_of, wanted)), about
        for mine, other in zip(got, wanted, strict=True):
            assert [mine.get(name) for name in SAME_VALUES] == [other.get(name) for name in SAME_VALUES], about
            for name in {"embedding", "embeddings"} & mine.keys():
                flat = [json.loads(f"[{str(each[name]).replace('[', '').replace(']', '')}]") for each in (mine, other)]
                assert flat[0] == pytest.approx(flat[1], abs=0.002), about

    theirs, ours = [(await ask(node, each, "/api/show", {"model": CHAT})).json for each in (url, node.url())]
    assert {name: type(value) for name, value in ours.items()} == {name: type(value) for name, value in theirs.items()}
    assert (ours["system"], ours["capabilities"]) == (theirs["system"], theirs["capabilities"])
    assert shape_of(ours["details"]) == shape_of(theirs["details"])
    for name in ("format", "family", "families"):
        assert ours["details"][name] == theirs["details"][name]
    assert ours["model_info"]["llama.context_length"] and ours["details"]["quantization_level"] == "F32"
    too_long = await node.post("/api/embed", {"model": EMBED, "input": ["a " * 100, "a"]})
    assert len(too_long["embeddings"]) == 2 and 60 < too_long["prompt_eval_count"] <= 64 + 3
    turns = [{"role": role, "content": "old " * 9} for role in ("user", "assistant") * 20]
    long_chat = CHATTING | WHOLE | {"messages": [*turns, *say("hello")]}
    assert 100 < (await node.post("/api/chat", long_chat))["prompt_eval_count"] < 256
    assert (await node.post("/api/chat", long_chat | {"truncate": False})).status == 400
    assert (await node.post("/api/generate", PROMPTING | {"prompt": "long " * 99})).status == 400

    text = await check_clients(node.url(), tmp_path, CHAT, EMBED, "hello")
    said = await run_ollama(node.url(), tmp_path, "run", CHAT, "hello")
    assert said == await run_ollama(url, tmp_path, "run", CHAT, "hello") and said.strip() == text[:6].strip()
    assert "100% CPU" in await run_ollama(node.url(), tmp_path, "ps")
    assert "poold models add" in await run_ollama(node.url(), tmp_path, "run", "other", "hello", code=1)
    assert "poold models rm" in await run_ollama(node.url(), tmp_path, "rm", CHAT, code=1)

    # The system prompt and the parameters hold on the other APIs too.
    text = text[:6]
    assert (await node.chat(CHAT, "hello")).text == text
    response = await node.post("/responses", {"model": CHAT, "input": "hello"})
    assert response["output"][0]["content"][0]["text"] == text
    assert (await node.post("/v1/messages", CHATTING | {"max_tokens": 6}))["content"][0]["text"] == text


async def test_a_suffix_is_filled_in_and_counted(nodes, tmp_path):
    node = await nodes(llamacpp={"command": [program("llama-server", "run scripts/install-llama-cpp"), "-t", "1"]})
    marks = ",".join(
        f"tokenizer.ggml.fim_{name}_token_id=int:{3 + at}" for at, name in enumerate(("pre", "suf", "mid"))
    )
    await node.register(
        "code", fake=False, model_path=str(write_model(tmp_path / "m.gguf")), args=["--override-kv", marks]
    )
    asked = {"model": "code", "prompt": "def", "suffix": "end", "options": {"temperature": 0, "num_predict": 4}}
    whole, lines = await node.post("/api/generate", asked | WHOLE), lines_of(await node.post("/api/generate", asked))
    assert whole["response"] == "".join(each["response"] for each in lines) != ""
    assert [(each["done_reason"], each["eval_count"]) for each in (whole, lines[-1])] == [("length", 4)] * 2
    (row,) = (await node.get("/admin/usage"))["usage"]
    assert (row["prompt_tokens"], row["completion_tokens"]) == (2 * whole["prompt_eval_count"], 8)


async def test_a_file_that_only_ollama_can_load_fails_with_a_way_out(nodes, tmp_path):
    node = await nodes(llamacpp={"command": [program("llama-server", "run scripts/install-llama-cpp")]})
    (blob := tmp_path / "sha256-0").write_bytes(write_model(tmp_path / "m").read_bytes().replace(b"llama", b"olmo3"))
    await node.register("own", fake=False, engine="llamacpp", model_path=str(blob), wait=False)
    error = (await node.model_when("own", lambda model: model["status"] == "ERROR"))["error"]
    assert "unknown model architecture" in error and "Hugging Face" in error
