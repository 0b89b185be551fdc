"""When the bytes of a reply are written."""

import asyncio
import socket

import pytest
from aiohttp import web

from poold.domain.admission import Admission
from poold.domain.endpoints import CHAT
from poold.domain.errors import invalid
from poold.net.server.listener import Listener
from poold.net.server.reply import OpenReplies, Reply
from poold.protocols.registry import protocol_at

NEXT = b"GET /next HTTP/1.1\r\nHost: h\r\n\r\n"


@pytest.mark.parametrize(
    "asked",
    [
        pytest.param(b"GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n", id="closing"),
        pytest.param(b"GET / HTTP/1.0\r\n\r\n", id="HTTP/1.0"),
        pytest.param(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n" + NEXT, id="pipelined"),
        pytest.param(
            b"GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n" + NEXT,
            id="pipelined behind an upgrade",
        ),
    ],
)
async def test_a_refusal_is_written_before_aiohttp_goes_on(asked):
    async def refuse(request):
        reply = Reply(request, protocol_at(CHAT.path), OpenReplies(1, Admission(1, 1)))
        with reply:
            response = await reply.fail(invalid("Refused."))
        # Before Python 3.12, aiohttp itself would act only in the next turn.
        request.transport.close()
        return response

    app, sock = web.Application(), socket.create_server(("127.0.0.1", 0))
    app.router.add_get("/", refuse)
    await (listener := Listener(app, sock, None)).start()
    reader, writer = await asyncio.open_connection(*sock.getsockname())
    writer.write(asked)
    received = await reader.read()
    writer.close()
    await listener.close()

    assert received.startswith(b"HTTP/1.1 400") and b"Refused." in received
