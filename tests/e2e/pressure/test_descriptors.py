"""Clients cannot use up the open files, and a shortage is never held against an engine."""

import asyncio
import resource
import socket
import sys
from contextlib import ExitStack

from tests.support.pool import say


async def key(node, name):
    return {"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name}))['key']}"}


async def test_streams_and_idle_connections_beyond_the_limit_harm_nobody_else(nodes):
    command = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "-", sys.executable, "-m", "poold"]
    node = await nodes(command=command, models={"m": {"fake": True}, "other": {"fake": True}})
    greedy, modest = await key(node, "greedy"), await key(node, "modest")
    pid = (await node.running("m"))["instances"][0]["pid"]
    body = {"model": "m", "messages": say("Hi"), "stream": True, "fake": {"hold_after": 1}}
    url = node.url() + "/v1/chat/completions"

    responses = await asyncio.gather(*(node.session.post(url, json=body, headers=greedy) for _ in range(250)))
    served = [each for each in responses if each.status == 200]
    refusals = {(await each.json())["error"]["message"] for each in responses if each.status != 200}
    assert len(served) > 70 and len(refusals) == 1 and "ulimit -n" in refusals.pop()

    with ExitStack() as stack:
        for sent in [b""] * 200 + [b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n", b"GET /he"] * 50:
            stack.enter_context(socket.create_connection(("127.0.0.1", node.config["router"]["port"]))).sendall(sent)
        replies = await asyncio.gather(*(node.chat(alias, headers=modest) for alias in ("m", "other") * 2))
        assert [each.status for each in replies] == [200] * 4
        await node.register("added")

    await node.release("m")
    assert all(b"[DONE]" in each for each in await asyncio.gather(*(each.read() for each in served)))
    assert (await node.instance("m"))["pid"] == pid and await node.events("crashed") == []


async def test_with_no_descriptor_left_poold_waits_and_blames_no_engine(nodes):
    node = await nodes(worker={"hang_timeout_s": 1}, models={"m": {"fake": True}, "asleep": {"fake": True}})
    pids = [(await node.running(alias))["instances"][0]["pid"] for alias in ("m", "asleep")]
    await node.admin("asleep", "sleep")
    await asyncio.gather(*(node.get("/health") for _ in range(4)))
    limits = resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))

    refused = await node.chat("m")
    assert refused.error == (429, "worker_busy") and "poold itself is short" in refused.message
    waking = asyncio.create_task(node.chat("asleep"))
    for alias in ("m", "asleep"):
        await node.model_when(alias, lambda model: "short of descriptors" in (model["instances"][0]["detail"] or ""))
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, limits)

    assert (await waking).text and (await node.chat("m")).text
    assert sorted(node.recorded_pids()) == sorted(pids) and await node.events("crashed") == []
