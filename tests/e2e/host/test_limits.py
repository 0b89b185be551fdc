"""Requests that are too large, too deep or too slow are refused, and others are served meanwhile."""

import asyncio
import gzip

import pytest

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"


async def answer_to(node, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", node.config["router"]["port"])
    writer.write(data)
    try:
        return await reader.read(4096)
    finally:
        writer.close()


async def test_an_oversized_body_is_refused_before_it_is_sent(nodes):
    node = await nodes()
    assert (await answer_to(node, HEAD + b"Content-Length: 999999999999\r\n\r\n")).startswith(b"HTTP/1.1 413")


async def test_a_compressed_body_is_limited_by_its_real_size(nodes):
    node = await nodes(router={"max_body_mb": 1})
    headers = {"Content-Encoding": "gzip"}
    bomb = await node.post("/v1/completions", data=gzip.compress(b" " * (200 << 20), 1), headers=headers)
    assert bomb.error == (413, "request_too_large")
    assert (await node.post("/v1/completions", data=gzip.compress(b'{"model":"m"}'), headers=headers)).status == 404


@pytest.mark.parametrize(
    "headers",
    [b"X-Long: " + b"x" * 9000 + b"\r\n", b"X-Many: x\r\n" * 200, b"no colon\r\n"],
    ids=["long", "many", "bad"],
)
async def test_bad_headers_are_refused_without_a_traceback(nodes, headers):
    node = await nodes()
    assert b" 400 " in (await answer_to(node, HEAD + headers + b"\r\n"))[:20]


async def test_deep_json_is_refused_on_admin_routes_too(nodes):
    node = await nodes()
    for body in (b"[" * 100_000, b'{"alias": "m", "sleep": ' + b'{"a":' * 400 + b"1" + b"}" * 401):
        assert (await node.post("/admin/models/register", data=body)).error == (400, "invalid_request")


async def test_a_sender_that_stops_is_refused_and_holds_nobody_up(nodes):
    node = await nodes(router={"client_stall_timeout_s": 1})
    await node.register("m", capacity=1)
    stalled = asyncio.gather(*(answer_to(node, HEAD + b"Content-Length: 100\r\n\r\n{") for _ in range(50)))
    assert (await node.chat("m")).status == 200
    assert all(b"The body stopped arriving" in answer for answer in await stalled)
