"""Keep-alive connections to an engine or a worker. Data goes from the socket to its handler with no task switch."""

import asyncio
import math
import ssl
from collections import deque
from typing import ClassVar, Protocol, cast

import httptools

from poold.domain.errors import shortage
from poold.domain.inference import NotDelivered, Source, UpstreamFailed
from poold.net.client.pacing import pacer_of
from poold.net.descriptors import descriptor_shares
from poold.net.writes import writes_of
from poold.protocols import sse
from poold.util.errors import is_shortage
from poold.util.sockets import unacknowledged_bytes

CONNECT_TIMEOUT_S = 5
# vLLM closes a connection after 5 idle seconds.
_MAX_IDLE_S = 4
# A read of this size is cheap enough for what it brings, and its stream may have more waiting.
_LARGE_READ = 32 * 1024


class Exchange(Protocol):
    def write_to(self, transport: asyncio.Transport) -> None:
        """Write the request. This is called again if the first connection provably did not take it."""

    def on_head(self, status: int, headers: dict[bytes, bytes], source: Source) -> None:
        """Called for each interim reply too. Names are in lower case."""

    def on_data(self, data: bytes) -> None:
        """May raise `UpstreamFailed` to end the exchange."""


class Destination(Protocol):
    """What the relay needs of an `Upstream`."""

    name: str
    host_header: bytes
    is_peer: bool

    async def send(self, exchange: Exchange) -> None: ...


class _NotTaken(NotDelivered):
    """The peer closed the connection before it had read the whole request."""


def pause_socket_too(transport: asyncio.BaseTransport) -> None:
    """A paused TLS transport reads on into a buffer, which uvloop discards when it then finds that the peer has closed.

    With these limits, it leaves the socket alone as soon as that buffer holds anything.
    """
    if set_limits := getattr(transport, "set_read_buffer_limits", None):
        set_limits(high=1, low=0)


class Upstream:
    """The connections to one address."""

    _idle_in_process: ClassVar[set["_Connection"]] = set()

    def __init__(
        self, name: str, host: str, port: int, tls: ssl.SSLContext | None = None, *, socket: str | None = None
    ) -> None:
        """`socket` is the path of a Unix socket, which is used in place of the host and the port."""
        self.name = name
        self.is_peer = True
        """False for a foreign server. That may be another pool, whose errors must not pass for this one's."""
        self.reads = 0
        """Increases whenever bytes of a body arrive. It is a cheap sign that the peer is working."""
        self._address = host, port
        self._socket = socket
        self._tls = tls
        self.host_header = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()
        self._idle: deque[_Connection] = deque()
        self._max_idle = descriptor_shares().idle_upstreams
        self._busy: set[_Connection] = set()
        self._loop = asyncio.get_running_loop()
        self._sweep: asyncio.TimerHandle | None = None

    async def send(self, exchange: Exchange) -> None:
        """Send one request and feed its reply to `exchange`. Cancelling closes the connection."""
        while self._idle:
            connection = self._idle.pop()
            self._idle_in_process.remove(connection)
            if connection.usable:
                try:
                    return await self._use(connection, exchange)
                except _NotTaken:
                    break
        return await self._use(await self._connect(), exchange)

    def close(self) -> None:
        """Close every connection, which fails the exchanges in flight."""
        if self._sweep:
            self._sweep.cancel()
            self._sweep = None
        for connection in (*self._idle, *self._busy):
            connection.abort()
        self._idle_in_process.difference_update(self._idle)
        self._idle.clear()

    async def _connect(self) -> "_Connection":
        connection = _Connection(self)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await self._open(connection)
        except OSError as error:
            if is_shortage(error):
                raise shortage(error) from None
            cause = str(error) or "timed out"
            raise NotDelivered(f"Cannot connect to {self.name}: {cause}.") from None
        return connection

    async def _open(self, connection: asyncio.Protocol) -> None:
        if self._socket:
            await self._loop.create_unix_connection(lambda: connection, self._socket)
        else:
            await self._loop.create_connection(lambda: connection, *self._address, ssl=self._tls)

    async def _use(self, connection: "_Connection", exchange: Exchange) -> None:
        self._busy.add(connection)
        try:
            reusable = await connection.send(exchange, self._loop.create_future())
        except BaseException:
            connection.abort()
            raise
        finally:
            self._busy.discard(connection)
        if not reusable or len(self._idle_in_process) >= self._max_idle:
            connection.abort()
            return
        connection.idle_since = self._loop.time()
        self._idle.append(connection)
        self._idle_in_process.add(connection)
        if self._sweep is None:
            self._sweep = self._loop.call_later(1, self._close_idle)

    def _close_idle(self) -> None:
        oldest = self._loop.time() - (_MAX_IDLE_S - 1)
        while self._idle and self._idle[0].idle_since < oldest:
            self._idle_in_process.remove(connection := self._idle.popleft())
            connection.abort()
        self._sweep = self._loop.call_later(1, self._close_idle) if self._idle else None


class _Connection(asyncio.Protocol):
    def __init__(self, upstream: Upstream) -> None:
        self.idle_since = 0.0
        self._upstream = upstream
        self._transport: asyncio.Transport
        self._listener: Exchange | None = None
        self._done: asyncio.Future[bool]
        self._headers: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self._status = 0
        self._complete = self._is_stream = False
        self._keep_alive = False
        self._paused = self._held = False
        """It is not read while its sink has paused it, or the pacer holds it."""
        self._read_at = -math.inf
        self._is_unread = False
        """The peer is known not to have the whole request."""
        loop = asyncio.get_running_loop()
        self._now, self._writes, self._pacer = loop.time, writes_of(loop), pacer_of(loop)
        # The parser looks its callbacks up once, as it is made.
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)

    @property
    def usable(self) -> bool:
        return not self._transport.is_closing()

    def send(self, exchange: Exchange, done: asyncio.Future[bool]) -> asyncio.Future[bool]:
        """`done` will say whether the connection can be used again."""
        self._listener, self._done = exchange, done
        self._status, self._complete, self._read_at = 0, False, -math.inf
        self._is_unread = True
        self._writes.soon(self._write)
        return done

    def _write(self) -> None:
        if self._listener is None or self._done.done():
            return
        if self._transport.is_closing():
            self.connection_lost(None)
            return
        self._is_unread = False
        try:
            self._listener.write_to(self._transport)
        except Exception as error:
            self._fail(error)

    def abort(self) -> None:
        self._transport.abort()

    def pause(self) -> None:
        if self._listener:
            self._paused = True
            self._transport.pause_reading()

    def resume(self) -> None:
        self._paused = False
        self._read_on()

    def _release(self) -> None:
        self._held = False
        self._read_on()

    def _read_on(self) -> None:
        if not (self._paused or self._held or self._transport.is_closing()):
            self._transport.resume_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        pause_socket_too(transport)

    def data_received(self, data: bytes) -> None:
        listener = self._listener
        if listener is None or self._is_unread or self._done.done():
            self.abort()
            return
        pieces = self._pieces
        try:
            self._parser.feed_data(data)
            if chunks := len(pieces):
                self._upstream.reads += 1
                body = b"".join(pieces)
                pieces.clear()
                listener.on_data(body)
        except httptools.HttpParserCallbackError as error:
            self._fail(error.__context__ if isinstance(error.__context__, Exception) else error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(UpstreamFailed(f"The reply of {self._upstream.name} is not valid HTTP: {error}."))
        except Exception as error:
            self._fail(error)
        else:
            if self._complete:
                sent_all = not self._transport.get_write_buffer_size()
                self._finish(reusable=self._keep_alive and sent_all and not self._paused)
            elif chunks and len(data) < _LARGE_READ and self._is_stream:
                now = self._now()
                if self._pacer.holds(chunks, now - self._read_at, now, self._release):
                    self._held = True
                    self._transport.pause_reading()
                self._read_at = now

    def eof_received(self) -> None:
        # A peer that closes after reading a request has acknowledged all of it.
        self._is_unread |= self._listener is not None and unacknowledged_bytes(self._transport) > 0

    def connection_lost(self, exc: Exception | None) -> None:
        if self._listener is None:
            return
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._status >= 200 and not framed and exc is None:
            self._finish(reusable=False)
        elif self._status == 0 and (self._is_unread or isinstance(exc, ConnectionError)):
            # The kernel resets a connection that is closed with unread data. A process that had read the request would
            # close normally, even if it was killed.
            self._fail(_NotTaken(f"The connection to {self._upstream.name} was reset before the request was read."))
        else:
            message = f"The connection to {self._upstream.name} broke before the reply was whole."
            self._fail(UpstreamFailed(message, in_doubt=self._status < 300))

    def on_message_begin(self) -> None:
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self._is_stream = self._headers.get(b"content-type", b"").startswith(sse.CONTENT_TYPE)
        if self._listener:
            self._listener.on_head(self._status, self._headers, self)

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self._complete = True
            self._keep_alive = self._parser.should_keep_alive()

    def _finish(self, *, reusable: bool) -> None:
        self._listener = None
        if not self._done.done():
            self._done.set_result(reusable)

    def _fail(self, error: Exception) -> None:
        self._listener = None
        if not self._done.done():
            self._done.set_exception(error)
