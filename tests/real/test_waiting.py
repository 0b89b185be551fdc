"""Pauses, keep-alives and spills, with real vLLM beside a fake model."""

import asyncio
import re
import subprocess
import sys

import anthropic
import openai
import pytest

from tests.support.pool import say
from tests.support.real import CHAT
from tests.support.stand_ins import forwarder
from tests.support.waiting import free_port, until

STORY = "Write a long story about a lighthouse."
GREEDY = {"max_tokens": 30, "temperature": 0}


@pytest.fixture
async def contended(real, nodes):
    """Returns a daemon whose model is the shared real engine. `sleep_ram_gib = 0` makes that one use level 2."""
    assert (await real.admin(CHAT, "wake")).status == 200
    [socket] = [each["socket"] for each in real.records() if each["assignment"]["spec"]["alias"] == CHAT]
    made = []

    async def start(**worker):
        node = await nodes(
            worker={"simulated_gpus": [24], **worker},
            vllm={"command": [sys.executable, forwarder.__file__, socket]},
            sleep={"min_awake_s": 0, "pause_after_s": 0.01},
            router={"keep_alive_s": 0.2},
        )
        made.append(node)
        await node.register("rival", memory_gib=20, sleep={"min_awake_s": 600})
        path = real.config["models"][CHAT]["model_path"]
        await node.register(CHAT, fake=False, model_path=path, memory_gib=20, wait=False)
        await node.running(CHAT, timeout=300)
        return node

    yield start
    for node in made:
        await node.release("rival")
        assert (await node.admin(CHAT, "wake")).status == 200


async def take_gpu(node):
    return await node.stream("rival", max_tokens=2, fake={"hold_after": 1})


async def in_engine(real):
    page = (await real.get(f"/instances/{CHAT}/metrics", role="worker")).body.decode()
    return sum(map(float, re.findall(r"^vllm:num_requests_(?:running|waiting)\{.*\} (\S+)$", page, re.MULTILINE)))


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.both_builds
async def test_paused_requests_end_with_the_text_of_an_undisturbed_run(real, contended, level):
    node = await contended(**({"sleep_ram_gib": 0} if level == 2 else {}))
    await node.admin(CHAT, "sleep", {"level": level})
    expected, pid = (await node.chat(CHAT, STORY, **GREEDY)).text, (await node.instance(CHAT))["pid"]
    whole = asyncio.create_task(node.chat(CHAT, STORY, **GREEDY))
    leaves = await node.stream(CHAT, STORY, max_tokens=900, ignore_eos=True)
    stream = await (await node.stream(CHAT, STORY, **GREEDY)).read(4)

    rival = await take_gpu(node)
    await node.instance_when(CHAT, paused_requests=3, sleep_level=level)
    reading = asyncio.create_task(stream.rest())
    leaves.close()
    before = stream.keep_alives
    await until(lambda: stream.keep_alives > before + 5)
    assert not whole.done() and stream.text != expected
    await node.release("rival")

    assert [(await reading).text, (await whole).text] == [expected, expected]
    assert (await rival.rest()).done and (await node.instance(CHAT))["pid"] == pid

    async def is_idle():
        return await in_engine(real) == 0

    # The request that was abandoned would run for minutes.
    await until(is_idle, 20)


async def test_both_clients_read_keep_alives_and_raise_on_the_error_event(contended):
    node = await contended()
    ask = {"model": CHAT, "max_tokens": 12}

    async def with_openai(text):
        async with node.openai() as client:
            stream = await client.chat.completions.create(**ask, messages=say(text), temperature=0, stream=True)
            begun.append(stream.response.status_code)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async def with_anthropic(text):
        async with (
            anthropic.AsyncAnthropic(base_url=node.url(), api_key="none", max_retries=0) as client,
            client.messages.stream(**ask, messages=say(text), extra_body={"temperature": 0}) as stream,
        ):
            begun.append(stream.response.status_code)
            return await stream.get_final_text()

    rival, begun = await take_gpu(node), []
    await rival.read(1)
    texts = "What is the capital of France?", "word " * 2000
    asking = [client(text) for text in texts for client in (with_openai, with_anthropic)]
    results = asyncio.gather(*asking, return_exceptions=True)
    await until(lambda: begun == [200] * 4)
    await node.release("rival")

    first, second, *errors = await results
    assert "Paris" in first and "Paris" in second
    assert [type(each) for each in errors] == [openai.APIError, anthropic.APIStatusError]
    assert all("1024" in str(each) for each in errors)


async def test_real_vllm_is_a_remote_model_for_both_clients_and_takes_a_spill(real, nodes):
    assert (await real.admin(CHAT, "wake")).status == 200
    [socket] = [each["socket"] for each in real.records() if each["assignment"]["spec"]["alias"] == CHAT]
    port = free_port()
    # The shared engine listens on a socket, so its bytes are copied to a port.
    with subprocess.Popen([sys.executable, forwarder.__file__, socket, "--port", str(port)]) as forwarding:
        try:
            remote = {"engine": "remote", "url": f"http://127.0.0.1:{port}/v1", "served_name": CHAT}
            remote["overrides"] = {"temperature": 0}
            local = {"fake": True, "capacity": 1, "fallbacks": ["far"], "spill_after_s": 0.1}
            node = await nodes(models={"far": remote, "local": local})
            await node.running("local")
            asked = {"model": "far", "messages": say(STORY), "max_tokens": 8}
            expected = (await real.chat(CHAT, STORY, max_tokens=8, temperature=0)).text
            await until(lambda: says(node, "far", expected))

            chat = node.openai().chat.completions
            assert (await chat.create(**asked)).choices[0].message.content == expected
            chunks = [each async for each in await chat.create(**asked, stream=True)]
            assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
            async with anthropic.AsyncAnthropic(base_url=node.url(), api_key="none", max_retries=0) as client:
                assert (await client.messages.create(**asked)).content[0].text == expected
                async with client.messages.stream(**asked) as stream:
                    assert await stream.get_final_text() == expected

            held = await node.stream("local", fake={"hold_after": 1})
            assert await says(node, "local", expected)
            held.close()
        finally:
            forwarding.kill()


async def says(node, model, text):
    return (await node.chat(model, STORY, max_tokens=8)).text == text
