"""Streams of real vLLM are carried on with the same text."""

import os
import signal

import pytest

from tests.support.killed_streams import check_killed_streams
from tests.support.pool import say
from tests.support.real import CHAT, START_TIMEOUT_S, real_spec
from tests.support.stand_ins.cutter import Cutter, check_every_cut
from tests.support.stand_ins.models.scripted_model import VLLM_FLAGS, Script

STORY = "Write a long story about a lighthouse."
USAGE = {"include_usage": True}
COUNTING_TEXT = {"path": "/v1/completions", "text": "1\n2\n3\n4"}
COUNTING_CHAT = {
    "messages": [*say("Count to 20, one number on each line."), {"role": "assistant", "content": "1\n2\n3\n4"}],
    "continue_final_message": True,
    "add_generation_prompt": False,
}


@pytest.fixture
async def two_replicas(real):
    """The replica that was killed is the one that goes again, so nothing waits for its restart."""

    async def scale(replicas):
        real.write_config(models={CHAT: {"min_replicas": replicas}})
        real.process.send_signal(signal.SIGHUP)
        return (await real.running(CHAT, replicas, START_TIMEOUT_S))["instances"]

    try:
        yield {each["id"]: each["pid"] for each in await scale(2)}
    finally:
        await scale(1)


async def test_a_replica_is_killed_mid_stream(real, two_replicas):
    async def ask(kill_after=None):
        chunks = []
        async with real.openai() as client:
            stream = await client.chat.completions.create(
                model=CHAT, messages=say(STORY), temperature=0, max_tokens=60, stream=True, stream_options=USAGE
            )
            async for chunk in stream:
                chunks.append(chunk)
                if len(chunks) == kill_after:
                    os.kill(two_replicas.pop(stream.response.headers["X-Poold-Instance"]), signal.SIGKILL)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        assert len({chunk.id for chunk in chunks}) == 1
        return (
            text,
            chunks[-2].choices[0].finish_reason,
            chunks[-1].usage.prompt_tokens,
            chunks[-1].usage.completion_tokens,
        )

    undisturbed = await ask()
    assert undisturbed[-1] > 30
    assert await ask(kill_after=10) == undisturbed

    # It was the survivor that finished it.
    await real.model_when(
        CHAT, lambda model: sorted(each["status"] for each in model["instances"]) == ["RUNNING", "STARTING"]
    )


@pytest.mark.both_builds
async def test_agents_streams_survive_their_engine_and_cached_tokens_are_reported(real, build, tmp_path):
    # The official wheel takes a large part of a second for each step.
    script, kills = (Script(40, 80, 160), 2) if build == "cpu" else (Script(4, 6, 10), 1)
    spec = real_spec(script.write_for_vllm(tmp_path, ballast=32_768), *VLLM_FLAGS)
    await real.register("agent", fake=False, wait=False, **spec)
    try:
        await real.running("agent", 1, START_TIMEOUT_S)
        await check_killed_streams(real, "agent", script, kills, START_TIMEOUT_S)
        replies = [await real.chat("agent", "a" * 300, max_tokens=1) for _ in range(2)]
        assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 200
    finally:
        await real.call("DELETE", "/admin/models/agent")


@pytest.mark.parametrize("asking", [COUNTING_CHAT, COUNTING_TEXT], ids=["chat", "completions"])
async def test_every_cut_gives_the_same_text_and_usage(real, nodes, asking):
    assert (await real.admin(CHAT, "wake")).status == 200
    head = await nodes(role="router,manager", cluster={"heartbeat_timeout_s": 3600})
    [socket] = [each["socket"] for each in real.records() if each["assignment"]["spec"]["alias"] == CHAT]
    async with Cutter(head, CHAT, None, socket) as cutter:
        whole = await check_every_cut(head, cutter, **asking, max_tokens=6, temperature=0, stream_options=USAGE)
    assert "\n" in whole.text.strip(), "no cut fell after whitespace"
