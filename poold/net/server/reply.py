"""The reply to the client of a relayed call. One reply can span several upstream attempts.

It writes to the transport directly, so it handles framing, keep-alive and back-pressure in place of aiohttp.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Any, Protocol

import msgspec
from aiohttp import HttpVersion11, web

from poold.domain.admission import Admission, Ticket
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Event, Sink, Source
from poold.net.headers import OWN_ERROR_HEADER
from poold.net.server.requests import arrived_body, discard_body, read_body
from poold.net.writes import writes_of
from poold.util.cancel_scope import CancelScope
from poold.util.sockets import unacknowledged_bytes
from poold.util.tasks import ChangeSignal, first_of, set_within, within

_REASONS = {status.value: status.phrase.encode() for status in HTTPStatus}
_STREAM_HEADERS = b"Content-Type: %b\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n%b"
_JOIN_BELOW = 64 * 1024
_QUIET_S = 0.1
_QUIET_WITH_CLIENTS_S = 1


def error_headers(error: PoolError) -> dict[str, str]:
    headers = {OWN_ERROR_HEADER: error.code.value}
    if error.status in (429, 503):
        headers["Retry-After"] = str(max(math.ceil(error.retry_after_s), 1))
    if error.final:
        headers["x-should-retry"] = "false"
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return headers


def header_lines(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class Wording(Protocol):
    """How an API writes keep-alives and errors. See `ApiProtocol`."""

    @property
    def keep_alive(self) -> bytes: ...

    def error_body(self, reply: dict[str, Any]) -> dict[str, Any]: ...

    def error_events(self, reply: dict[str, Any]) -> bytes: ...

    def refusal_events(self, status: int, body: bytes) -> bytes: ...


class OpenWork(Protocol):
    """A reply, or a background response that has taken its place."""

    scope: CancelScope[PoolError]


class OpenReplies:
    """The open replies of one listener, so that a shutdown can wait for them and then end them."""

    def __init__(self, stall_timeout_s: float, admission: Admission) -> None:
        self.stall_timeout_s = stall_timeout_s
        self.admission = admission
        self.closing = False
        """Every reply closes its connection."""
        self.refusing = False
        """New requests are turned away."""
        self._replies: set[OpenWork] = set()
        self._changes = ChangeSignal()

    def add(self, reply: OpenWork) -> None:
        self._replies.add(reply)

    def remove(self, reply: OpenWork) -> None:
        self._replies.discard(reply)
        if self.closing:
            self._changes.announce()

    async def drain(
        self, timeout_s: float, hurry: asyncio.Event, has_clients: Callable[[], bool] = lambda: False
    ) -> None:
        """Wait for the open replies.

        Each now closes its connection, so that no client reuses one after the shutdown.
        """
        self.closing = True
        await first_of(self._emptied(has_clients), set_within(hurry, timeout_s))
        for reply in list(self._replies):
            message = "poold is stopping, and the request outlasted drain_timeout_s. Send it again."
            reply.scope.cancel(PoolError(Code.MODEL_NOT_READY, message))
        with suppress(TimeoutError):
            await within(self._emptied(), 1)

    async def _emptied(self, has_clients: Callable[[], bool] = lambda: False) -> bool:
        """Also waits for a quiet moment, since a request may be arriving on a keep-alive connection."""
        quiet_s = 0.0
        while quiet_s < (_QUIET_WITH_CLIENTS_S if has_clients() else _QUIET_S):
            quiet_s = 0 if await self._changes.next(_QUIET_S) or self._replies else quiet_s + _QUIET_S
        return True


class _AlreadySent(web.StreamResponse):
    """Tells aiohttp only whether to keep the connection."""

    def __init__(self, status: int, keep_alive: bool) -> None:
        self._status = status
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_already_sent = cache(_AlreadySent)


class Reply(Sink):
    """Use it as a context manager, and end it with `send` or `fail`."""

    takes_body = True
    stream_type = b"text/event-stream; charset=utf-8"
    ticket: Ticket | None = None
    fell_behind = False
    """The client has read more slowly than the engine wrote."""
    _is_stream = True

    def __init__(self, request: web.BaseRequest, api: Wording, traffic: OpenReplies) -> None:
        self.scope: CancelScope[PoolError] = CancelScope()
        """The work on the request runs in it, so that a shutdown or an eviction can end that."""
        self.headers = b""
        """Further header lines. They can change until the first byte is sent."""
        self.begun = False
        self.wrote = False
        """Set by each write. `KeepAlives` clears it."""
        self._request = request
        self._protocol = request.protocol
        self._writes = writes_of(self._protocol._loop)
        self._unsent: list[bytes] = []
        self._api = api
        self._traffic = traffic
        self._modern = self._chunked = request.version >= HttpVersion11
        self._keep_alive = request.keep_alive
        self._source: Source | None = None
        self._throttle: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._traffic.add(self)

    def __exit__(self, *_: object) -> None:
        self._traffic.remove(self)
        self._source = None
        if self._throttle:
            self._throttle.cancel()
        if self.ticket:
            self.ticket.close()
            self.ticket = None

    def admit(self, key: str, priority: int) -> Ticket:
        """Raises `PoolError` if the daemon can hold no more requests."""
        try:
            self.ticket = self._traffic.admission.admit(key, priority, self)
        except PoolError:
            self._keep_alive = False
            raise
        return self.ticket

    async def read_body(self, limit_mb: float, stall_timeout_s: float) -> bytes:
        if self._request.content.is_eof():
            return arrived_body(self._request, limit_mb, self.ticket)
        with self.scope:
            return await read_body(self._request, limit_mb, stall_timeout_s, self.ticket)

    def evict(self, error: PoolError) -> None:
        if self.ticket and self.ticket.unread_bytes:
            self._abort()
        else:
            self.scope.cancel(error)

    def read_ahead(self) -> None:
        if self._source:
            self._source.resume()

    def inform(self, header: str, value: str) -> None:
        self._put(b"HTTP/1.1 102 Processing\r\n%b\r\n" % header_lines({header: value}))

    def attach(self, source: Source) -> None:
        self._source = source
        if self._throttle:
            self._hold_source()

    def write_body(self, data: bytes) -> None:
        self.write((Event(data),))

    def write(self, events: Sequence[Event]) -> None:
        data = events[0].data if len(events) == 1 else b"".join([each.data for each in events])
        if not data:
            return
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if not self.begun:
            data = self._head(200, _STREAM_HEADERS % (self.stream_type, self._framing())) + data
        self.wrote = True
        self._put(data)

    def keep_alive(self) -> None:
        if self._is_stream and not self._protocol.writing_paused:
            self.write_body(self._api.keep_alive)

    def _fall_behind(self) -> None:
        ticket, transport = self.ticket, self._protocol.transport
        if self._throttle is None:
            self.fell_behind = True
            self._hold_source()
            self._throttle = asyncio.create_task(self._resume_when_read())
        if ticket and ticket.reads_ahead and transport:
            ticket.set_unread(transport.get_write_buffer_size())
            if ticket.is_over_limit:
                transport.abort()

    def _hold_source(self) -> None:
        if self._source and not (self.ticket and self.ticket.reads_ahead):
            self._source.pause()

    def begin_body(self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes) -> None:
        if self.begun:
            raise PoolError(Code.INVALID_REQUEST, f"The engine answered {status}, and not with a stream.")
        self._is_stream = False
        self._chunked &= length is None
        framing = self._framing() if length is None else b"Content-Length: %d\r\n" % length
        headers += b"X-Accel-Buffering: no\r\n" if length is None else b""
        self._put(self._head(status, b"Content-Type: %b\r\n%b%b" % (content_type, framing, headers)))
        self.attach(source)

    def send(self, answer: Answer) -> Awaitable[web.StreamResponse]:
        if answer.body is None:
            self._end_stream()
        elif self.begun:
            # Keep-alives have used up the status.
            self.write_body(self._api.refusal_events(answer.status, answer.body))
            self._end_stream()
        else:
            self._send_whole(answer.status, b"Content-Type: %b\r\n" % answer.content_type, answer.body)
        return self._finish(answer.status)

    async def fail(self, error: PoolError) -> web.StreamResponse:
        if not self.begun:
            self._keep_alive &= not discard_body(self._request)
            headers = header_lines({"Content-Type": "application/json"} | error_headers(error))
            self._send_whole(error.status, headers, msgspec.json.encode(self._api.error_body(error.as_json())))
        elif self._is_stream:
            self.write_body(self._api.error_events(error.as_json()))
            self._end_stream()
        else:
            # A half-sent body has no place for an error, so only a broken connection can show one.
            self._abort()
        return await self._finish(error.status)

    def _framing(self) -> bytes:
        # Without chunks, only closing the connection can mark the end.
        self._keep_alive &= self._chunked
        return b"Transfer-Encoding: chunked\r\n" if self._chunked else b""

    def _abort(self) -> None:
        self._flush()
        if self._protocol.transport:
            self._protocol.transport.abort()

    def _head(self, status: int, headers: bytes) -> bytes:
        self.begun = True
        if self._traffic.closing or not self._keep_alive:
            self._keep_alive = False
            headers += b"Connection: close\r\n"
        elif not self._modern:
            headers += b"Connection: keep-alive\r\n"
        return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (status, _REASONS.get(status, b""), headers, self.headers)

    def _send_whole(self, status: int, headers: bytes, body: bytes) -> None:
        head = self._head(status, b"%bContent-Length: %d\r\n" % (headers, len(body)))
        if len(body) < _JOIN_BELOW:
            self._put(head + body)
        else:
            self._put(head)
            self._put(body)

    def _end_stream(self) -> None:
        if self._chunked:
            self._put(b"0\r\n\r\n")

    def _put(self, data: bytes) -> None:
        self._unsent.append(data)
        if len(data) >= _JOIN_BELOW:
            # More may be read in this very turn, so a slow client must show at once.
            self._flush()
        elif len(self._unsent) == 1:
            self._writes.soon(self._flush)

    def _flush(self) -> None:
        protocol, unsent, self._unsent = self._protocol, self._unsent, []
        transport = protocol.transport
        if transport is not None and not transport.is_closing():
            for data in unsent:
                transport.write(data)
            if self._source and protocol.writing_paused:
                self._fall_behind()

    async def _finish(self, status: int) -> web.StreamResponse:
        protocol = self._protocol
        if not self._keep_alive or protocol._messages or protocol._message_tail:
            # From Python 3.12, aiohttp can close the connection or answer the next request in this very turn.
            self._flush()
        if self._throttle or protocol.writing_paused:
            await self._wait_for_slow_client()
        return _already_sent(status, self._keep_alive)

    async def _wait_for_slow_client(self) -> None:
        self._flush()
        if self.ticket:
            self.ticket.drop_body()
        if self._throttle:
            await self._throttle
        if self._protocol.writing_paused:
            await self._until_read()

    async def _resume_when_read(self) -> None:
        await self._until_read()
        self._throttle = None
        self.read_ahead()

    async def _until_read(self) -> None:
        """Wait until the client has read the buffered data.

        A client that reads nothing for too long is disconnected.
        """
        drained = asyncio.ensure_future(self._drained())
        try:
            while (transport := self._protocol.transport) and not drained.done():
                self._count_unread(transport.get_write_buffer_size())
                # The kernel's large buffer is included, since it would hide slow progress.
                before = unacknowledged_bytes(transport)
                await asyncio.wait([drained], timeout=self._traffic.stall_timeout_s)
                if not drained.done() and unacknowledged_bytes(transport) >= before:
                    transport.abort()
                    return
        finally:
            drained.cancel()
            self._count_unread(0)

    def _count_unread(self, size: int) -> None:
        if self.ticket:
            self.ticket.set_unread(size)

    async def _drained(self) -> None:
        with suppress(ConnectionError):
            await self._request.writer.drain()
