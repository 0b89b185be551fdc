"""Ollama's clients against real vLLM, through poold."""

import json

import ollama

from tests.support.peers.ollama import check_clients, run_ollama
from tests.support.pool import say
from tests.support.real import CHAT, EMBED

QUESTION = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": CITY}}


async def with_overrides(node, overrides):
    node.config["models"][CHAT]["overrides"] = overrides
    node.write_config()
    assert (await node.post("/admin/reload"))["refused"] == []


async def test_ollamas_clients(real, tmp_path):
    assert "Paris" in await check_clients(real.url(), tmp_path, f"{CHAT}:latest", f"{EMBED}:latest", QUESTION)
    assert json.loads(await run_ollama(real.url(), tmp_path, "run", EMBED, QUESTION))
    # The program sets no limit, and this small model may write until its context is full.
    await with_overrides(real, {"max_tokens": 8})
    try:
        assert (await run_ollama(real.url(), tmp_path, "run", CHAT, QUESTION)).strip()
    finally:
        await with_overrides(real, {})


async def test_options_formats_tools_and_contexts(real):
    client = ollama.AsyncClient(real.url())
    options = {"temperature": 0, "top_k": 40, "repeat_penalty": 1.1, "seed": -1, "num_ctx": 99_999, "num_predict": 20}
    chosen = await client.chat(CHAT, say(QUESTION), format=CITY, options=options | {"num_predict": 99_999}, think=False)
    assert json.loads(chosen.message.content)["city"] in ("Paris", "Rome")

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Rome"}}}]}
    history = [*say("Is it warm in Rome?"), call, {"role": "tool", "tool_name": "weather", "content": "30 degrees"}]
    assert (await client.chat(CHAT, history, tools=[TOOL], options=options)).done

    turns = [{"role": role, "content": "old " * 99} for role in ("user", "assistant") * 20]
    assert 300 < (await client.chat(CHAT, [*turns, *say(QUESTION)], options=options)).prompt_eval_count < 1024

    first = await client.generate(CHAT, QUESTION, options=options, logprobs=True, top_logprobs=2)
    assert len(first.logprobs[0].top_logprobs) == 2
    second = await client.generate(CHAT, "Why?", context=first.context, options=options)
    assert second.prompt_eval_count > first.prompt_eval_count + first.eval_count
    # vLLM's own limit for a completion is 16 tokens.
    raw = await client.generate(CHAT, "1, 2, 3, 4,", raw=True, options={"temperature": 0, "stop": ["15"]})
    assert raw.response.rstrip().endswith("14,")

    cut = await client.embed(EMBED, "word " * 2000, dimensions=8)
    assert len(cut.embeddings[0]) == 8 and cut.prompt_eval_count <= 512
    await client.close()
