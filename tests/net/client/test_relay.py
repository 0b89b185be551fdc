"""The relay against servers that misbehave, byte by byte."""

import asyncio
import select
import socket

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from poold.domain.endpoints import CHAT
from poold.domain.inference import Call, NotDelivered, Sink, UpstreamFailed
from poold.net.client.relay import relay
from poold.net.client.upstream import Upstream
from poold.protocols import sse
from tests.support.waiting import free_port, until

CALL = Call(CHAT, b"{}", b"")
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = b'data: {"choices":[{"delta":{"content":"error"}}]}\n\n'
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CLOSE = None


def chunks(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


class Kept(Sink):
    def __init__(self):
        self.written = b""

    def attach(self, source):
        self.source = source

    def write(self, events):
        self.written += b"".join(event.data for event in events)


@pytest.fixture
async def upstream_that():
    """Each script is one connection's: after each request it sends the next entry, and at CLOSE it hangs up."""
    opened = []

    async def start(*scripts):
        scripts = list(scripts)

        async def serve(reader, writer):
            for reply in scripts.pop(0):
                await reader.readuntil(b"\r\n\r\n{}")
                if reply is CLOSE:
                    break
                writer.write(reply)
            writer.close()

        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        opened.extend([server, Upstream("the engine", *server.sockets[0].getsockname())])
        return opened[-1]

    yield start
    for each in opened:
        each.close()


async def test_a_connection_is_reused_and_a_request_that_was_read_on_it_is_not_sent_again(upstream_that):
    upstream = await upstream_that([OK, OK, CLOSE], [OK])
    assert [(await relay(upstream, CALL, Kept())).body for _ in range(2)] == [b"ok"] * 2
    with pytest.raises(UpstreamFailed):
        await relay(upstream, CALL, Kept())


@pytest.mark.parametrize("family", ["tcp", "unix"])
@pytest.mark.parametrize("closes", ["before the request", "with the request unread"])
async def test_a_connection_that_was_closed_just_as_it_was_reused_is_replaced(family, closes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = ("127.0.0.1", free_port()) if family == "tcp" else "engine.sock"
    with socket.create_server(address, family=socket.AF_INET if family == "tcp" else socket.AF_UNIX) as listener:
        tcp = address if family == "tcp" else ("localhost", 80)
        upstream = Upstream("the engine", *tcp, socket=None if family == "tcp" else address)

        async def answer(relaying):
            await until(lambda: select.select([listener], [], [], 0)[0])
            connection = listener.accept()[0]
            await until(lambda: select.select([connection], [], [], 0)[0])
            connection.recv(4096)
            connection.sendall(OK)
            assert (await relaying).body == b"ok"
            return connection

        async def reuse():
            # Nothing is awaited in between, so the event loop cannot notice the close first.
            if closes == "before the request":
                first.close()
            return await relay(upstream, CALL, Kept())

        first = await answer(asyncio.create_task(relay(upstream, CALL, Kept())))
        reusing = asyncio.create_task(reuse())
        await until(lambda: first.fileno() < 0 or select.select([first], [], [], 0)[0])
        first.close()
        (await answer(reusing)).close()
        upstream.close()


async def test_a_paused_connection_is_not_reused(upstream_that):
    class Pausing(Kept):
        def write(self, events):
            self.source.pause()

    upstream = await upstream_that([STREAM + chunks(sse.DONE, b""), b"must not be asked"], [OK])
    await relay(upstream, CALL, Pausing())
    assert (await relay(upstream, CALL, Kept())).body == b"ok"


async def test_a_reply_that_ends_with_its_connection_is_whole(upstream_that):
    upstream = await upstream_that([b"HTTP/1.0 200 OK\r\n\r\nall of it"])
    assert (await relay(upstream, CALL, Kept())).body == b"all of it"


@pytest.mark.parametrize(
    ("reply", "written"),
    [
        (CLOSE, b""),
        (b"not HTTP at all\r\n", b""),
        (OK[:-1], b""),
        (b"HTTP/1.1 500 Oops\r\nContent-Length: 0\r\n\r\n", b""),
        (STREAM + chunks(TOKEN, TOKEN[:20]), TOKEN),
        (STREAM + chunks(TOKEN, b""), TOKEN),
        (STREAM + chunks(TOKEN + b'data: {"error": {"message": "died", "code": 500}}\n\n' + sse.DONE, b""), TOKEN),
        (STREAM + chunks(TOKEN, b'data: {"choices":[{"finish_reason":"abort"}]}\n\n', sse.DONE, b""), TOKEN),
    ],
    ids=["silence", "garbage", "short", "500", "half an event", "no last event", "error event", "abort"],
)
async def test_every_failure_is_broken_and_only_whole_good_events_get_through(upstream_that, reply, written):
    sink = Kept()
    with pytest.raises(UpstreamFailed):
        await relay(await upstream_that([reply]), CALL, sink)
    assert sink.written == written


async def test_an_error_event_that_blames_the_request_passes_through(upstream_that):
    events, sink = b'data: {"error": {"message": "too long", "code": 400}}\n\n' + sse.DONE, Kept()
    await relay(await upstream_that([STREAM + chunks(events, b"")]), CALL, sink)
    assert sink.written == events


async def test_a_request_that_a_dying_server_never_read_was_not_delivered():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relaying = asyncio.create_task(relay(Upstream("the worker", *listener.getsockname()), CALL, Kept()))
        await until(lambda: select.select([listener], [], [], 0)[0])
        with listener.accept()[0] as unread:
            await until(lambda: select.select([unread], [], [], 0)[0])
    with pytest.raises(NotDelivered, match="reset before the request was read"):
        await relaying


async def test_a_refused_connection_was_not_delivered():
    with pytest.raises(NotDelivered):
        await relay(Upstream("the engine", "127.0.0.1", free_port()), CALL, Kept())


lines = st.binary(min_size=1, max_size=12).map(lambda data: b"data: " + data.translate(None, b"\r\n"))
events = st.tuples(st.lists(lines, min_size=1, max_size=3), st.sampled_from([b"\n", b"\r\n"])).map(
    lambda event: event[1].join(event[0]) + event[1] * 2
)


@seed(5)
@settings(max_examples=300, database=None, deadline=None)
@given(st.lists(events, max_size=6), st.lists(st.integers(1, 30), min_size=1))
def test_however_a_stream_is_cut_each_event_comes_whole_and_at_once(sent, sizes):
    data, framer, passed, fed = b"".join(sent), sse.Framer(), [], 0
    ends = [len(b"".join(sent[:count])) for count in range(len(sent) + 1)]
    for size in (*sizes, len(data)):
        passed += framer.feed(data[fed : fed + size])
        fed += size
        assert b"".join(passed) == data[: max(end for end in ends if end <= fed)]
    assert passed == sent
