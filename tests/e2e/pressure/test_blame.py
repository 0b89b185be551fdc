"""A request that crashes its engine is refused, and nobody else pays for it."""

import asyncio
import hashlib
import signal

import openai
import pytest

from tests.support.cluster import signal_engine
from tests.support.pool import say
from tests.support.waiting import until

ARGS = ["--fake-crash-on", "poison"]


async def crashes(node, count):
    async def seen():
        return len(events := await node.events("crashed", "crash_loop")) >= count and events

    return [event["kind"] for event in await until(seen)]


async def test_the_official_client_with_its_retries_causes_two_crashes_that_do_not_count(nodes):
    node = await nodes(worker={"crash_limit": 3})
    await node.register("m", args=ARGS)
    async with node.openai().with_options(max_retries=2) as client:
        for prompt in ("poison", "poison", "more poison"):
            with pytest.raises(openai.InternalServerError, match="crashed twice while it ran this request"):
                await client.chat.completions.create(model="m", messages=say(prompt))
            assert (await node.chat("m")).text

    assert await crashes(node, 4) == ["crashed"] * 4
    await node.instance_when("m", crashes=0, status="RUNNING")

    await node.call("PATCH", "/admin/models/m", {"args": []})

    async def is_served():
        return (await node.chat("m", "poison")).status == 200

    await until(is_served)


@pytest.mark.parametrize("remote", [False, True], ids=["one host", "two hosts"])
@pytest.mark.slow
async def test_bystanders_are_served(nodes, remote):
    router, worker = await nodes.cluster(1) if remote else [await nodes()] * 2
    await router.register("m", args=ARGS)
    slow = {"max_tokens": 40, "fake": {"token_ms": 40}}
    prompts = ("One", "Two", "Three")
    expected = [(await router.chat("m", prompt, max_tokens=40)).text for prompt in prompts]
    streams = [await router.stream("m", prompt, **slow) for prompt in prompts]
    wholes = [asyncio.create_task(router.chat("m", prompt, **slow)) for prompt in prompts]
    await worker.instance_when("m", inflight_requests=6)

    assert (await router.chat("m", "poison")).error == (502, "engine_failed")

    assert [(await each.rest()).text for each in streams] == [(await each).text for each in wholes] == expected
    assert await crashes(router, 2) == ["crashed"] * 2
    await worker.instance_when("m", crashes=0)


async def test_a_form_is_recognised_under_another_boundary(nodes):
    node = await nodes()
    await node.register("m", args=["--fake-crash-on", hashlib.sha256(b"poison").hexdigest()])
    async with node.openai() as client:
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match="crashed twice"):
                await client.audio.transcriptions.create(model="m", file=("a.wav", b"poison"))
    await node.running("m")
    assert await crashes(node, 2) == ["crashed"] * 2


async def test_a_request_that_was_answered_between_two_crashes_is_not_suspected(nodes):
    node = await nodes()
    await node.register("m")
    for count in (1, 2, 3):
        instance = await node.instance_when("m", status="RUNNING")
        asking = asyncio.create_task(node.chat("m", fake={"first_token_ms": 500}))
        await node.engine_when(instance, running=1)
        signal_engine(instance, signal.SIGKILL)
        assert (await asking).text
        assert (await node.instance("m"))["crashes"] == count
