"""The real Ollama, on loopback and without its cloud, and its clients."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import contextmanager

import ollama
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

from tests.support.pool import say
from tests.support.programs import TOOLS, missing
from tests.support.waiting import free_port

PROGRAM = TOOLS / "ollama/bin/ollama"


def _environ(url, home):
    if not PROGRAM.exists():
        missing("Ollama", "run scripts/install-ollama")
    return {"OLLAMA_HOST": url, "HOME": str(home), "OLLAMA_NO_CLOUD": "1", "OLLAMA_VULKAN": "0"}


@contextmanager
def real_ollama(home):
    """Gives its URL. Its store is `.ollama/models` in `home`."""
    url = f"http://127.0.0.1:{free_port()}"
    with (home / "ollama.log").open("wb") as log:
        options = {"env": _environ(url, home), "stdout": log, "stderr": log, "start_new_session": True}
        server = subprocess.Popen([PROGRAM, "serve"], **options)
    try:
        yield url
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


async def run_ollama(url, home, *args, code=0):
    """What the `ollama` program prints: on stdout, or on stderr if it is to fail."""
    options = {"env": _environ(url, home), "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = await asyncio.to_thread(subprocess.run, [PROGRAM, *map(str, args)], timeout=300, **options)
    assert done.returncode == code, done
    return done.stderr if code else done.stdout


def lines_of(reply):
    assert reply.headers["Content-Type"] == "application/x-ndjson" and reply.body.endswith(b"\n"), reply
    return [json.loads(line) for line in reply.body[:-1].split(b"\n")]


async def check_clients(url, home, chat, embed, question):
    """Uses two models through each client, and returns the chat model's answer. Ollama's names have tags."""
    brief = {"temperature": 0, "num_predict": 8}
    client = ollama.AsyncClient(url)
    whole = await client.chat(chat, say(question), options=brief)
    text = whole.message.content
    assert text and whole.done and whole.eval_count and whole.prompt_eval_count
    parts = [each async for each in await client.chat(chat, say(question), options=brief, stream=True)]
    assert ("".join(each.message.content for each in parts), parts[-1].eval_count) == (text, whole.eval_count)
    assert (await client.generate(chat, question, options=brief)).response == text
    vectors = (await client.embed(embed, ["a", "a a"])).embeddings
    assert len(vectors) == 2 and len((await client.embeddings(embed, "a")).embedding) == len(vectors[0])
    assert {chat, embed} <= {each.model for each in (await client.list()).models}
    assert chat in {each.model for each in (await client.ps()).models}
    assert "completion" in (await client.show(chat)).capabilities
    assert (await client.show(embed)).capabilities == ["embedding"]
    assert (await client.pull(chat)).status == "success"
    await client.close()

    def through_langchain():
        settings = {"model": chat, "base_url": url, "validate_model_on_init": True, **brief}
        message = ChatOllama(**settings).invoke(question)
        assert (message.content, message.usage_metadata["output_tokens"]) == (text, whole.eval_count)
        assert OllamaLLM(**settings).invoke(question) == text
        assert len(OllamaEmbeddings(model=embed, base_url=url).embed_query("a")) == len(vectors[0])

    await asyncio.to_thread(through_langchain)
    for command in ("list", "ps"):
        assert chat in (await run_ollama(url, home, command)).split()
    assert "context length" in await run_ollama(url, home, "show", chat)
    assert len(json.loads(await run_ollama(url, home, "run", embed, "a"))) == len(vectors[0])
    return text
