"""What passes between a client and an engine."""

import asyncio
import hashlib
import json
import socket
from urllib.parse import quote

import openai
import pytest

from tests.support.pool import say
from tests.support.waiting import until

MB = 1 << 20


def raw_request(body, version="1.1", headers=""):
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/chat/completions HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n{headers}\r\n"
    )
    return head.encode() + data


async def connect(node):
    return await asyncio.open_connection("127.0.0.1", node.config["router"]["port"])


async def test_the_openai_client_gets_chat_completions_embeddings_and_errors(host):
    node = await host(models={"m": {"fake": True, "fake_response": "Hello there, world."}})
    async with node.openai() as client:
        raw = await client.chat.completions.with_raw_response.create(model="m", messages=say("Hi"))
        chunks = [
            each async for each in await client.chat.completions.create(model="m", messages=say("Hi"), stream=True)
        ]
        completion = await client.completions.create(model="m", prompt="Hi")
        embedding = await client.embeddings.create(model="m", input=["a", "b"])
        assert [each.id async for each in client.models.list()] == ["m"]
        with pytest.raises(openai.NotFoundError, match="no model 'n'"):
            await client.chat.completions.create(model="n", messages=say("Hi"))

    assert raw.parse().choices[0].message.content == completion.choices[0].text == "Hello there, world."
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello there, world."
    assert len(embedding.data) == 2
    instance = await node.instance("m")
    assert (raw.headers["X-Poold-Worker"], raw.headers["X-Poold-Instance"]) == (node.name, instance["id"])
    assert raw.headers["X-Request-Id"]
    assert 0 < instance["ttft_avg"] <= instance["e2e_avg"]


async def test_the_body_reaches_the_engine_byte_for_byte_and_the_clients_headers_do_not(host):
    node = await host(router={"api_keys": ["client-key"]})
    await node.register("m")
    body = b'{ "invented_field": [1.10, 1e3],\n "model":"m", "messages":[{"role":"user","content":"\\u00e9"}]}'
    headers = {
        "Authorization": "Bearer client-key",
        "X-Vllm-Priority": "-9",
        "traceparent": "00-1",
        "X-Request-Id": "r1",
    }

    reply = await node.post("/v1/chat/completions", data=body, headers=headers)

    seen = (await node.engine("m"))["last"]
    assert (reply.status, reply.headers["X-Request-Id"]) == (200, "r1")
    assert seen["body_sha256"] == hashlib.sha256(body).hexdigest()
    assert set(seen["headers"]) == {"host", "content-length", "content-type", "traceparent", "x-request-id"}
    assert (seen["headers"]["content-type"], seen["headers"]["x-request-id"]) == ("application/json", "r1")


async def test_large_requests_replies_and_events_arrive_whole(host):
    node = await host()
    await node.register("m")
    port = (await node.instance("m"))["port"]

    async def direct(body):
        async with node.direct("POST", port, "/v1/chat/completions", json=body) as reply:
            return await reply.json()

    large = {"model": "m", "messages": say("Hi"), "max_tokens": 20, "fake": {"token_bytes": MB}}
    expected = (await direct(large))["choices"][0]["message"]["content"]
    assert len(expected) >= 20 * MB - MB
    digests = [
        (await node.post("/v1/chat/completions", large)).text,
        (await (await node.stream("m", "Hi", max_tokens=20, fake=large["fake"])).rest()).text,
    ]
    assert {hashlib.sha256(text.encode()).digest() for text in digests} == {hashlib.sha256(expected.encode()).digest()}

    body = json.dumps({"model": "m", "messages": say("Hi"), "padding": "x" * (30 * MB)}).encode()
    assert (await node.post("/v1/chat/completions", data=body)).status == 200
    assert (await node.engine("m"))["last"]["body_sha256"] == hashlib.sha256(body).hexdigest()


async def test_each_event_is_passed_on_before_the_next_exists(host):
    node = await host()
    await node.register("m")
    stream = await node.stream("m", fake={"hold_after": 1})
    await stream.read(2)
    assert stream.text
    assert (await node.engine("m"))["running"] == 1
    assert stream.response.headers["X-Accel-Buffering"] == "no"
    await node.release("m")
    assert (await stream.rest()).done


async def test_a_slash_in_a_name_works_on_every_route(host):
    node, name = await host(), "org/name:v1"
    quoted = quote(name, safe="")
    await node.register(name)
    assert (await node.chat(name))["model"] == name
    async with node.openai() as client:
        assert (await client.models.retrieve(name)).id == name
    for path in (quoted, name):
        assert (await node.get(f"/v1/models/{path}"))["id"] == name
        assert (await node.get(f"/admin/models/{path}"))["alias"] == name
        assert (await node.get(f"/models/{path}", role="manager"))["alias"] == name
        assert (await node.post(f"/instances/{path}/sleep", role="worker"))["level"] == 1
        assert (await node.post(f"/admin/models/{path}/wake")).status == 200
    body = {"model": name, "messages": say("Hi")}
    assert (await node.post(f"/proxy/{quoted}/v1/chat/completions", body, role="worker")).text
    assert [path.name.partition(".")[0] for path in (node.state_dir / "logs").iterdir()] == [quoted]
    assert (await node.call("DELETE", f"/admin/models/{quoted}")).status == 200


async def test_300_streams_run_at_once_and_probes_still_pass(host):
    node = await host(worker={"hang_timeout_s": 2})
    await node.register("m", capacity=1000)
    pid = (await node.instance("m"))["pid"]
    streams = await asyncio.gather(*(node.stream("m", fake={"hold_after": 1}) for _ in range(300)))
    probes = (await node.engine_when("m", running=300))["probes"]

    async def probed():
        return (await node.engine("m"))["probes"] > probes

    await until(probed)
    await node.release("m")
    assert all(stream.done for stream in await asyncio.gather(*(stream.rest() for stream in streams)))
    assert (await node.instance("m"))["pid"] == pid


async def test_a_client_that_leaves_at_any_point_frees_the_engine(host):
    node = await host()
    await node.register("m", capacity=1)
    cases = [
        {"stream": True, "fake": {"hold_after": 0}},
        {"stream": True, "fake": {"hold_after": 3}},
        {"fake": {"hold_after": 3}},
    ]
    for aborted, fields in enumerate(cases, 1):
        _, running = await connect(node)
        running.write(raw_request({"model": "m", "messages": say("Hi"), **fields}))
        await node.engine_when("m", held=1)
        _, queued = await connect(node)
        queued.write(raw_request({"model": "m", "messages": say("Hi")}))
        await node.instance_when("m", queued_requests=1)

        queued.close()
        await node.instance_when("m", queued_requests=0, inflight_requests=1)
        running.close()
        await node.engine_when("m", running=0, aborted=aborted, requests=aborted)
        await node.instance_when("m", inflight_requests=0)


async def test_a_client_that_reads_nothing_holds_the_engine_back_and_is_dropped(host):
    node = await host(router={"client_stall_timeout_s": 1.5}, worker={"hang_timeout_s": 1})
    await node.register("m")
    pid = (await node.instance("m"))["pid"]
    with socket.create_connection(("127.0.0.1", node.config["router"]["port"])) as client:
        endless = {
            "model": "m",
            "messages": say("Hi"),
            "stream": True,
            "max_tokens": 5000,
            "fake": {"token_bytes": 50_000},
        }
        client.sendall(raw_request(endless))
        state = await node.engine_when("m", aborted=1)
    assert state["finished"] == 0
    assert (await node.instance_when("m", inflight_requests=0))["pid"] == pid
    assert (await node.chat("m")).status == 200


async def test_a_client_that_pauses_gets_everything_and_the_connection_is_used_again(host):
    node = await host()
    await node.register("m")
    fields = {"max_tokens": 600, "fake": {"token_bytes": 50_000}}
    paused = await node.stream("m", **fields)
    whole = await node.chat("m", **fields)
    assert (await node.engine("m"))["running"] == 1
    assert (await paused.rest()).text == whole.text
    assert (await node.chat("m")).status == 200


async def test_http_1_0_gets_no_chunks_and_pipelined_requests_get_their_replies(host):
    node = await host()
    await node.register("m")
    body = {"model": "m", "messages": say("Hi"), "max_tokens": 2}

    reader, writer = await connect(node)
    writer.write(raw_request(body | {"stream": True}, "1.0", "Connection: keep-alive\r\n"))
    head, _, events = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert b"chunked" not in head
    assert events.startswith(b"data: {")
    assert events.endswith(b"data: [DONE]\n\n")

    reader, writer = await connect(node)
    writer.write(raw_request(body | {"stream": True}) + raw_request(body, headers="Connection: close\r\n"))
    assert (await reader.read()).count(b"HTTP/1.1 200 OK\r\n") == 2
    writer.close()


async def test_a_configured_timeout_is_an_explicit_error_before_and_during_a_stream(host):
    node = await host()
    await node.register("m", request_timeout_s=1)
    before, during = await asyncio.gather(
        node.chat("m", fake={"hold_after": 0}), node.stream("m", fake={"hold_after": 2})
    )
    assert before.error == (504, "request_timeout")
    assert [error["code"] for error in (await during.rest()).errors] == ["request_timeout"]
    await node.engine_when("m", running=0, aborted=2)


async def test_bad_requests_get_the_contracts_errors_and_reach_no_engine(host):
    node = await host(router={"max_body_mb": 1})
    await node.register("m")

    async def endless():
        for _ in range(40):
            yield b" " * 65536

    cases = [
        (b"{", (400, "invalid_request")),
        (b"", (400, "invalid_request")),
        (b"[]", (400, "invalid_request")),
        (b'{"model": "\xff"}', (400, "invalid_request")),
        (b'{"model": 5}', (400, "invalid_request")),
        (b'{"messages": []}', (400, "invalid_request")),
        (b'{"model": "m", "x": ' + b"[" * 200_000, (400, "invalid_request")),
        (b'{"model": "../m"}', (404, "model_not_found")),
        (b" " * (MB + 1), (413, "request_too_large")),
        (endless(), (413, "request_too_large")),
    ]
    assert [(await node.post("/v1/chat/completions", data=body)).error for body, _ in cases] == [
        each for _, each in cases
    ]
    assert "Did you mean '/v1/chat/completions'?" in (await node.post("/v1/chat/completion", {"model": "m"})).message
    assert (await node.get("/v1/chat/completions")).status == 405
    assert (await node.engine("m"))["requests"] == 0

    refused = await node.post("/v1/chat/completions", {"model": "m", "messages": 5})
    assert (refused.status, refused["error"]["code"]) == (400, 400)


async def test_keys_guard_their_own_routes(host):
    node = await host(router={"api_keys": ["user-key"], "admin_key": "admin-key"})
    await node.register("m")

    async def status(path, headers, role="router"):
        return (await node.get(path, headers=headers, role=role)).status

    user, admin = {"Authorization": "Bearer user-key"}, {"x-api-key": "admin-key"}
    assert [await status("/v1/models", each) for each in ({}, {"x-api-key": "wrong"}, user)] == [401, 401, 200]
    assert [await status("/admin/models", each) for each in ({}, user, admin)] == [401, 401, 200]
    for role, path in (("manager", "/workers"), ("worker", "/info")):
        assert [await status(path, each, role) for each in ({}, user, admin)] == [401, 401, 200]
        assert await status("/health", {}, role) == 200
    assert (await node.chat("m", headers={})).error == (401, "invalid_api_key")
    assert (await node.post("/proxy/m/v1/completions", {}, role="worker", headers=user)).status == 401


async def test_a_web_page_cannot_drive_an_open_poold(host):
    node = await host()
    for role, path in (
        ("router", "/admin/models"),
        ("router", "/v1/models"),
        ("manager", "/models"),
        ("worker", "/info"),
    ):
        for headers in ({"Origin": "https://elsewhere.example"}, {"Host": "rebound.example:8000"}):
            assert (await node.get(path, role=role, headers=headers)).error == (403, "forbidden")
        assert (await node.get(path, role=role, headers={"Origin": node.url(role)})).status == 200
