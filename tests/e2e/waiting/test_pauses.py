"""A model that must yield pauses its requests, through real daemons and fake engines."""

import asyncio
import json
import socket

import pytest

from tests.support.commands import poold
from tests.support.pool import say
from tests.support.waiting import until

QUICK = {"min_awake_s": 0, "pause_after_s": 0.2}
HELD = {"max_tokens": 20, "fake": {"hold_after": 5}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


async def rivals(node, **fields):
    await node.register("b", memory_gib=20)
    await node.register("a", memory_gib=20, **fields)
    return node


async def hold_gpu(node):
    """`b` then keeps the GPU, with `a` paused, until its stream is released."""
    stream = await node.stream("b", **HELD)
    await node.instance_when("a", paused_requests=lambda count: count > 0, level_name="SLEEP_1")
    return stream


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}], ids=["reasoning", "a tool call"])
async def test_both_models_are_served_and_paused_requests_end_whole(host, fields):
    node = await rivals(await host(sleep=QUICK), args=["--fake-reasoning"])
    asked = {"max_tokens": 20, "fake": {"hold_after": 1}} | fields
    plain = await node.chat("a", **asked | {"fake": {}})
    deltas = [each["choices"] for each in (await (await node.stream("a", **asked | {"fake": {}})).rest()).events]
    stream, whole = await node.stream("a", **asked), asyncio.create_task(node.chat("a", **asked))
    before = await node.engine_when("a", held=2)

    assert (await node.chat("b")).status == 200

    await node.engine_when("a", level=0)
    await node.release("a")

    def without_ids(value):
        return json.loads(json.dumps(value), object_hook=lambda members: members | {"id": None})

    assert without_ids([each["choices"] for each in (await stream.rest()).events]) == without_ids(deltas)
    assert without_ids((await whole)["choices"]) == without_ids(plain["choices"])
    after = await node.engine("a")
    assert (after["pauses"], after["requests"], after["aborted"]) == (1, before["requests"], 0)


async def test_a_pause_is_no_hang_and_a_client_that_leaves_is_dropped(host):
    node = await rivals(await host(sleep=QUICK, worker={"hang_timeout_s": 1}, router={"keep_alive_s": 0.2}))
    await poold(node, "models", "set", "b", "sleep.min_awake_s=600")
    stays, leaves = await node.stream("a", **HELD), await node.stream("a", **HELD)
    pid = (await node.instance("a"))["pid"]
    other, reading = await hold_gpu(node), asyncio.create_task(stays.rest())

    leaves.close()
    await node.engine_when("a", running=1, aborted=1, level=1)
    # Keep-alives come while it is paused. So many take longer than hang_timeout_s.
    await until(lambda: stays.keep_alives > 15)
    await node.release("a")
    await node.release("b")

    assert (await reading).text == (await node.chat("a", max_tokens=20)).text
    assert (await other.rest()).done
    assert (await node.instance("a"))["pid"] == pid


async def test_a_restart_of_poold_loses_no_paused_request(host):
    node = await host(sleep=QUICK)
    await node.register("b", memory_gib=20, sleep={"min_awake_s": 600})
    await node.register("a", memory_gib=20)
    expected = (await node.chat("a", max_tokens=20)).text
    stream, whole = await node.stream("a", **HELD), asyncio.create_task(node.chat("a", **HELD))
    await node.engine_when("a", held=2)
    other = await hold_gpu(node)

    await poold(node, "restart")

    await node.instance_when("a", paused_requests=2)
    await node.release("a")
    await node.release("b")
    assert [(await stream.rest()).text, (await whole).text] == [expected, expected]
    assert (await other.rest()).done


async def test_an_engine_that_is_to_be_replaced_serves_on_while_a_long_request_holds_its_gpu(host):
    node = await host(sleep=QUICK)
    await node.register("m", memory_gib=20, fake_response="The old engine says this and more")
    long = await node.stream("m", **HELD)
    old = await node.instance("m")

    await poold(node, "models", "set", "m", "fake_response=new", "--no-wait")
    await node.model_when("m", lambda model: any(each["still_serving"] for each in model["instances"]))

    assert (await node.chat("m")).text.startswith("The old")
    await node.release(old)
    assert (await long.rest()).done
    assert (await node.chat("m")).text == "new"
    [*_, unloaded] = [each["message"] for each in await node.events("unloaded", "evicted")]
    assert "since its spec changed" in unloaded


@pytest.mark.parametrize("remote", [False, True])
async def test_a_slow_reader_holds_no_gpu(host, nodes, remote):
    tables = {"sleep": {"min_awake_s": 0, "pause_after_s": 0}, "router": {"client_stall_timeout_s": 600}}
    if remote:
        node, worker = await nodes.cluster(1, worker={"simulated_gpus": [24]}, **tables)
    else:
        node = worker = await host(**tables)
    await rivals(node)
    request = {"model": "a", "messages": say("Hi"), "stream": True, "max_tokens": 500, "fake": {"token_bytes": 60_000}}
    body = json.dumps(request).encode()
    with socket.create_connection(("127.0.0.1", node.config["router"]["port"])) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        await worker.engine_when("a", running=1)

        assert (await node.chat("b")).status == 200

        reply = await asyncio.to_thread(client.makefile("rb").read)
    assert len(reply) > 500 * 60_000 and reply.endswith(b"data: [DONE]\n\n")
