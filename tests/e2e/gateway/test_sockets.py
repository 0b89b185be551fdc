"""WebSockets through real daemons: the fake engine's `/v1/realtime`, and a command made with `websockets`."""

import asyncio
import base64
import json
import os
import signal
import sys
from contextlib import asynccontextmanager

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.commands import poold
from tests.support.stand_ins import socket_server
from tests.support.waiting import until

SERVER = {
    "engine": "command",
    "command": [sys.executable, socket_server.__file__, "{socket}"],
    "env": {"KEY": "{key}"},
    "memory_gib": 0,
    "paths": ["/ws/"],
}
KEYS = {"api_keys": ["key-from-the-config"], "admin_key": "admin-key-for-tests"}
COMMIT = {"type": "input_audio_buffer.commit"}
AUDIO = {"type": "input_audio_buffer.append", "audio": base64.b64encode(bytes(3200)).decode()}


def open_at(node, path, headers=None, **options):
    headers = node.headers(path) if headers is None else headers
    return connect("ws" + node.url()[4:] + path, additional_headers=headers, proxy=None, max_size=None, **options)


async def refusal(*args, **options):
    with pytest.raises(InvalidStatus) as refused:
        await open_at(*args, **options)
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]["message"]


async def ending(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            await socket.recv()
    return closed.value.rcvd.code, closed.value.rcvd.reason


async def tell(socket, *events):
    for event in events:
        await socket.send(json.dumps(event))


@asynccontextmanager
async def realtime(node, model, headers=None):
    async with open_at(node, f"/v1/realtime?model={model}", headers) as socket:
        assert json.loads(await socket.recv())["type"] == "session.created"
        await tell(socket, {"type": "session.update", "model": model})
        yield socket


async def transcribe(socket, pieces=3):
    await tell(socket, COMMIT, *[AUDIO] * pieces, COMMIT | {"final": True})
    events = [json.loads(await socket.recv()) for _ in range(pieces + 1)]
    assert [each["type"] for each in events] == ["transcription.delta"] * pieces + ["transcription.done"]
    return events[-1]["text"]


async def usage_becomes(key, expected):
    async def matches():
        return await key.usage() == expected

    await until(matches, 20)


async def test_the_official_client_transcribes_through_a_split_and_each_turn_is_in_the_books(pool, make_key, audited):
    key = await make_key(pool, models=["declared"])
    async with pool.openai(key.secret) as client, client.realtime.connect(model="declared") as session:
        assert (await session.recv()).type == "session.created"
        await session.send({"type": "session.update", "model": "declared"})
        for turn in (1, 2):
            for event in (COMMIT, AUDIO, AUDIO, COMMIT | {"final": True}):
                await session.send(event)
            *deltas, done = [await session.recv() for _ in range(3)]
            assert done.text == "".join(each.delta for each in deltas) != ""
            await usage_becomes(key, {"b": (turn, 9 * turn, 2 * turn)})
        # A client that leaves before the usage comes is charged for what it has got.
        for event in (COMMIT, AUDIO):
            await session.send(event)
        await session.recv()

    async def last_turn():
        requests, _, written = (await key.usage())["b"]
        return requests == 3 and written > 4

    await until(last_turn, 20)
    assert (await audited(pool, key=key.name))["path"] == "/v1/realtime"


async def test_a_refusal_is_an_http_error_with_its_cause(pool, make_key):
    key = await make_key(pool, models=["b"], rpm=1)
    assert (await refusal(pool, "/v1/realtime?model=b", {}))[0] == 401
    assert (await refusal(pool, "/v1/realtime?model=a", key.headers))[0] == 403
    assert (await refusal(pool, "/v1/realtime?model=none"))[0] == 404
    assert "?model=NAME" in (await refusal(pool, "/v1/realtime"))[1]
    assert "not among the paths" in (await refusal(pool, "/upstream/b/sleep"))[1]
    assert "is a WebSocket" in (await pool.get("/v1/realtime?model=b")).message
    async with realtime(pool, "b", key.headers) as socket:
        assert (await refusal(pool, "/v1/realtime?model=b", key.headers))[0] == 429
        await transcribe(socket)
        await tell(socket, COMMIT)
        assert (await ending(socket))[0] == 1013


async def test_a_session_ends_with_its_keys_budget_or_with_its_key(pool, make_key):
    poor, revoked = await make_key(pool, budget={"tokens": 10, "period": "day"}), await make_key(pool)
    async with realtime(pool, "b", poor.headers) as socket:
        # This one waits, since the first turn has reserved the whole budget.
        second = asyncio.create_task(refusal(pool, "/v1/realtime?model=b", poor.headers))
        assert not (await asyncio.wait([second], timeout=0.3))[0]
        await transcribe(socket)
        assert (await second)[0] == 429
        await tell(socket, COMMIT, AUDIO)
        code, reason = await ending(socket)
        assert code == 1008 and "budget" in reason

    # As a browser sends it.
    offers = ["realtime", f"openai-insecure-api-key.{revoked.secret}"]
    async with open_at(pool, "/v1/realtime?model=b", {}, subprotocols=offers) as socket:
        assert socket.subprotocol == "realtime"
        await pool.call("DELETE", f"/admin/keys/{revoked.name}")
        assert (await ending(socket))[0] == 1008
    assert revoked.secret not in pool.log


@pytest.mark.parametrize("hosts", [1, 2])
async def test_a_commands_sockets_pass_whole_bounded_and_at_the_readers_pace(nodes, hosts):
    router = KEYS | {"max_body_mb": 2}
    node, *others = await nodes.cluster(1, router=router) if hosts == 2 else [await nodes(router=router)]
    worker = others[0] if others else node
    await node.register("ws", fake=False, **SERVER)
    await node.register("text", args=["--fake-task=generate"])
    await node.register("speech")

    async def state():
        async with open_at(node, "/upstream/ws/ws/a%20b?x=1", subprotocols=["other", "echo"]) as socket:
            assert socket.subprotocol == "echo"
            await socket.send("state")
            return json.loads(await socket.recv())

    seen = await state()
    assert seen["path"] == "/ws/a%20b?x=1" and KEYS["api_keys"][0] not in json.dumps(seen)
    assert "answered 302" in (await refusal(node, "/upstream/ws/ws/moved"))[1]
    assert "serves no WebSocket at /v1/realtime" in (await refusal(node, "/v1/realtime?model=text"))[1]
    async with open_at(node, "/upstream/ws/ws/") as socket:
        for message in ("", "grüß dich", os.urandom(1 << 20), *[bytes(1 << 20)] * 3):
            await socket.send(message)
            assert await socket.recv() == message
        await socket.send("bye")
        assert await ending(socket) == (4001, "as asked")
    async with open_at(node, "/upstream/ws/ws/") as socket:
        await socket.close(4002)
    async with open_at(node, "/upstream/ws/ws/") as socket:
        with pytest.raises(ConnectionClosed):
            await socket.send(bytes(3 << 20))
            await socket.recv()

    async with open_at(node, "/upstream/ws/ws/", max_queue=1, close_timeout=0) as socket:
        await socket.send("flood")
        counts = []

        async def has_stalled():
            counts.append((await state())["flooded"])
            return len(counts) > 5 and counts[-1] == counts[-5] > 0

        await until(has_stalled, every=0.1)
        assert counts[-1] < 50
    assert {4001, 4002} <= set((await state())["closes"])
    await worker.instance_when("ws", inflight_requests=0)

    async with realtime(node, "speech") as socket:
        await transcribe(socket)
        os.kill((await worker.instance("speech"))["pid"], signal.SIGKILL)
        assert (await ending(socket))[0] == 1011


@pytest.mark.slow
async def test_a_silent_session_lets_its_model_sleep_and_a_busy_one_has_to_make_way(nodes):
    each = {"fake": True, "memory_gib": 20, "min_replicas": 0}
    # Its start outlasts the handshake's timeout.
    models = {"speech": each | {"args": ["--fake-start-s=6"]}, "rival": each}
    node = await nodes(worker={"simulated_gpus": [24]}, sleep={"min_awake_s": 0}, models=models)

    async def chatter(socket):
        while True:
            await transcribe(socket)
            await asyncio.sleep(0.2)

    async with realtime(node, "speech") as socket:
        text = await transcribe(socket)
        assert (await node.instance("speech"))["inflight_requests"] == 1
        await node.instance_when("speech", inflight_requests=0)
        assert (await node.chat("rival")).status == 200
        assert (await node.instance("speech"))["sleep_level"] > 0
        assert await transcribe(socket) == text

        rival = asyncio.create_task(node.chat("rival"))
        with pytest.raises(ConnectionClosed, match=r"1013.*give up its GPU"):
            await chatter(socket)
        assert (await rival).status == 200


async def test_an_unload_a_restart_and_a_stop_close_a_session_and_do_not_wait_for_it(nodes):
    node = await nodes(node={"drain_timeout_s": 600}, models={"m": {"fake": True}})
    async with realtime(node, "m") as socket:
        assert (await node.admin("m", "sleep", {"level": 3}))["level"] == 3
        assert (await ending(socket))[0] == 1013
    async with realtime(node, "m") as socket:
        text, pid = await transcribe(socket), (await node.instance("m"))["pid"]
        await poold(node, "restart")
        assert (await ending(socket))[0] == 1012
    await node.instance_when("m", inflight_requests=0, pid=pid)
    async with realtime(node, "m") as socket:
        assert await transcribe(socket) == text
        assert await node.exit(signal.SIGTERM) == 0
        assert (await ending(socket))[0] == 1012
