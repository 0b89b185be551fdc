"""The reply to the client of a relayed call. One reply can span several upstream attempts.

It writes to the transport directly, so it handles framing, keep-alive and back-pressure in place of aiohttp.
"""

import asyncio
import fcntl
import math
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import msgspec
from aiohttp import HttpVersion11, web

from poold.domain.endpoints import Dialect
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Source
from poold.net import sse
from poold.net.headers import OWN_ERROR_HEADER
from poold.util.interruptible import Interruptible
from poold.util.tasks import ChangeSignal, first_of, set_within, within

_REASONS = {status.value: status.phrase.encode() for status in HTTPStatus}
_STREAM_HEADERS = (
    b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
)
_JOIN_BELOW = 64 * 1024
_QUIET_S = 0.1
_QUIET_WITH_CLIENTS_S = 1


def error_headers(error: PoolError) -> dict[str, str]:
    headers = {OWN_ERROR_HEADER: error.code.value}
    if error.status in (429, 503):
        headers["Retry-After"] = str(max(math.ceil(error.retry_after_s), 1))
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return headers


def header_lines(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class OpenReplies:
    """The open replies of one listener, so that a shutdown can wait for them and then end them."""

    def __init__(self, stall_timeout_s: float) -> None:
        self.stall_timeout_s = stall_timeout_s
        self.closing = False
        self._replies: set[Reply] = set()
        self._changes = ChangeSignal()

    def add(self, reply: "Reply") -> None:
        self._replies.add(reply)

    def remove(self, reply: "Reply") -> None:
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
            reply.end(PoolError(Code.MODEL_NOT_READY, message))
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


class Reply(Interruptible[PoolError]):
    """Use it as a context manager, and end it with `send` or `fail`."""

    def __init__(self, request: web.BaseRequest, dialect: Dialect, traffic: OpenReplies) -> None:
        self.headers = b""
        """Further header lines. They can change until the first byte is sent."""
        self.begun = False
        self._request = request
        self._protocol = request.protocol
        self._dialect = dialect
        self._traffic = traffic
        self._modern = request.version >= HttpVersion11
        self._keep_alive = request.keep_alive
        self._source: Source | None = None
        self._throttle: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._traffic.add(self)

    def __exit__(self, *_: object) -> None:
        self._traffic.remove(self)
        if self._throttle:
            self._throttle.cancel()

    def _attempt_ended(self) -> None:
        self._source = None

    def inform(self, header: str, value: str) -> None:
        self._put(b"HTTP/1.1 102 Processing\r\n%b\r\n" % header_lines({header: value}))

    def attach(self, source: Source) -> None:
        self._source = source
        if self._throttle:
            source.pause()

    def write(self, events: bytes) -> None:
        data = b"%x\r\n%b\r\n" % (len(events), events) if self._modern else events
        if not self.begun:
            # Without chunks, only closing the connection can mark the end.
            self._keep_alive &= self._modern
            framing = b"Transfer-Encoding: chunked\r\n" if self._modern else b""
            data = self._head(200, _STREAM_HEADERS + framing) + data
        self._put(data)
        if self._protocol.writing_paused and self._throttle is None and self._source:
            self._source.pause()
            self._throttle = asyncio.create_task(self._resume_when_read())

    async def send(self, answer: Answer) -> web.StreamResponse:
        if answer.body is None:
            self._end_stream()
        else:
            self._send_whole(answer.status, b"Content-Type: %b\r\n" % answer.content_type, answer.body)
        return await self._finish(answer.status)

    async def fail(self, error: PoolError) -> web.StreamResponse:
        if self.begun:
            Reply.write(self, sse.error_events(error, self._dialect))
            self._end_stream()
        else:
            headers = header_lines({"Content-Type": "application/json"} | error_headers(error))
            self._send_whole(error.status, headers, msgspec.json.encode(error.as_json()))
        return await self._finish(error.status)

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
        if self._modern:
            self._put(b"0\r\n\r\n")

    def _put(self, data: bytes) -> None:
        transport = self._protocol.transport
        if transport is not None and not transport.is_closing():
            transport.write(data)

    async def _finish(self, status: int) -> web.StreamResponse:
        if self._throttle:
            await self._throttle
        if self._protocol.writing_paused:
            await self._until_read()
        return _AlreadySent(status, self._keep_alive)

    async def _resume_when_read(self) -> None:
        await self._until_read()
        self._throttle = None
        if self._source:
            self._source.resume()

    async def _until_read(self) -> None:
        """Wait until the client has read the buffered data.

        A client that reads nothing for too long is disconnected.
        """
        drained = asyncio.ensure_future(self._drained())
        try:
            while (transport := self._protocol.transport) and not drained.done():
                before = _unread(transport)
                await asyncio.wait([drained], timeout=self._traffic.stall_timeout_s)
                if not drained.done() and _unread(transport) >= before:
                    transport.abort()
                    return
        finally:
            drained.cancel()

    async def _drained(self) -> None:
        with suppress(ConnectionError):
            await self._request.writer.drain()


def _unread(transport: asyncio.Transport) -> int:
    """The bytes that the client has not read.

    This includes the kernel's large buffer, which would hide slow progress.
    """
    try:
        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except (OSError, ValueError, AttributeError):
        queued = b""
    return transport.get_write_buffer_size() + int.from_bytes(queued, sys.byteorder)
