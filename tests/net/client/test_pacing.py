"""Which streams are left unread for a moment, and that nothing of them is lost."""

import asyncio
import socket
import ssl

import pytest
import trustme
import uvloop

from poold.domain.endpoints import CHAT
from poold.domain.inference import Call, Sink
from poold.net.client import pacing
from poold.net.client.pacing import HOLD_S, LONGEST_HOLD_S, Pacer
from poold.net.client.relay import relay
from poold.net.client.upstream import Upstream
from poold.protocols import sse
from tests.net.client.test_relay import STREAM, chunks
from tests.support.waiting import until

TOKENS = [sse.event_of({"choices": [{"delta": {"content": str(number)}}]}) for number in range(6)]


class Clock:
    """The part of an event loop that a pacer uses."""

    def __init__(self):
        self.now, self.timers = 0.0, []

    def time(self):
        return self.now

    def call_at(self, when, callback):
        self.timers.append((when, callback))

    def call_later(self, delay, callback):
        self.call_at(self.now + delay, callback)


def hold_of(rate, chunks, gap_s, busy=0):
    """For how long a stream is held after a second at this rate."""
    clock, released = Clock(), []
    pacer, clock.now = Pacer(clock, lambda: clock.now * busy), 1
    pacer.holds(rate, 1e9, 1, None)
    if not pacer.holds(chunks, gap_s, 1, lambda: released.append(clock.now)):
        return 0
    while clock.timers:
        clock.now, callback = clock.timers.pop()
        callback()
    return released[0] - 1


def test_the_hold_grows_with_the_load_from_nothing_to_a_bound():
    quiet, some, more, full, overfull = (hold_of(rate, 1, 0.001) for rate in (4000, 15_000, 30_000, 10**5, 10**7))
    assert 0 == quiet < some < more < full == overfull == pytest.approx(HOLD_S)


def test_it_grows_further_only_on_a_core_that_many_tokens_fill():
    half, more, full = (hold_of(10**5, 1, 0.001, busy) for busy in (0.5, 0.6, 1))
    assert (half, full) == pytest.approx((HOLD_S, LONGEST_HOLD_S)) and half < more < full
    assert not hold_of(4000, 1, 0.001, busy=1)


def test_only_a_stream_that_would_gain_is_held():
    assert hold_of(10**5, 9, HOLD_S)
    assert not hold_of(10**5, 1, 1 / 30), "a slow engine"
    assert not hold_of(10**5, 1, HOLD_S), "a worker has paced it already"


class Reader(Sink):
    def __init__(self):
        self.writes = []

    def attach(self, source):
        self.source = source

    def write(self, events):
        self.writes.append([event.data for event in events])


@pytest.fixture
async def held_stream(monkeypatch):
    """A relayed stream that is held after its first token, until the test calls `release`."""
    releases, engine = [], asyncio.get_running_loop().create_future()
    monkeypatch.setattr(pacing.Pacer, "holds", lambda _, *call: not releases and not releases.append(call[-1]))

    async def serve(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(STREAM + chunks(TOKENS[0]))
        engine.set_result(writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        upstream, sink = Upstream("the engine", *server.sockets[0].getsockname()), Reader()
        relaying = asyncio.create_task(relay(upstream, Call(CHAT, b"{}", b""), sink))
        await until(lambda: releases)
        writer = await engine
        for token in (*TOKENS[1:], sse.DONE, b""):
            writer.write(chunks(token))
            await turns_of_the_loop()
        yield sink, releases[0], relaying
        writer.close()
        upstream.close()


async def turns_of_the_loop():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_the_tokens_of_a_hold_go_on_together(held_stream):
    sink, release, relaying = held_stream
    release()
    await relaying
    assert sink.writes == [TOKENS[:1], [*TOKENS[1:], sse.DONE]]


@pytest.mark.parametrize("first", ["pacer", "sink"])
async def test_a_stream_is_read_on_only_once_both_the_pacer_and_a_slow_client_allow_it(held_stream, first):
    sink, release, relaying = held_stream
    sink.source.pause()
    one, other = (release, sink.source.resume) if first == "pacer" else (sink.source.resume, release)
    one()
    await turns_of_the_loop()
    assert sink.writes == [TOKENS[:1]]
    other()
    await relaying
    assert len(sink.writes[1]) == len(TOKENS)


def test_a_held_stream_loses_nothing_when_its_tls_peer_closes(monkeypatch):
    """On the daemon's own event loop, whose TLS differs from asyncio's."""
    authority, serving, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    releases, sink = [], Reader()
    monkeypatch.setattr(pacing.Pacer, "holds", lambda _, *call: not releases and not releases.append(call[-1]))

    def begin(listening):
        peer = serving.wrap_socket(listening.accept()[0], server_side=True)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.recv(4096)
        peer.sendall(STREAM + chunks(TOKENS[0]))
        return peer

    async def stream(listening):
        upstream = Upstream("the service", *listening.getsockname(), trusting)
        relaying = asyncio.create_task(relay(upstream, Call(CHAT, b"{}", b""), sink))
        with await asyncio.to_thread(begin, listening) as peer:
            await until(lambda: releases)
            peer.sendall(chunks(*TOKENS[1:], sse.DONE, b""))
        await turns_of_the_loop()
        releases[0]()
        await relaying
        upstream.close()

    with socket.create_server(("127.0.0.1", 0)) as listening:
        uvloop.run(stream(listening))
    assert sink.writes == [TOKENS[:1], [*TOKENS[1:], sse.DONE]]
