"""The connections that a daemon has accepted, which must stay within its limit on open files."""

import asyncio
import select
import socket
import ssl
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

from aiohttp import web

from poold.net.identity import HostIdentity
from poold.util.tasks import within

# A connection gets this long to send a request before it can be closed to make room.
_GRACE_S = 0.5
_ANSWERED_GRACE_S = 0.01
_HANDSHAKE_TIMEOUT_S = 30


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, owner: object, connections: "Connections", **options: Any) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self.owner = owner
        self._connections = connections
        self._opening: asyncio.Task[None] | None = None
        self.has_received = False
        self.was_spared = False

    def data_received(self, data: bytes) -> None:
        self.has_received = True
        if self._close and self.transport:
            self._connections.discard_in_turn(self.transport)
        else:
            super().data_received(data)

    def is_sending(self) -> bool:
        """Whether bytes have arrived since it became idle, read or not."""
        if self.has_received or self.transport is None:
            return self.has_received
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def open(self, sock: socket.socket, usual: ssl.SSLContext | None, identity: HostIdentity | None) -> None:
        async def handshake() -> None:
            with suppress(OSError):
                tls = identity.context_for(await _first_bytes(sock), usual) if identity else usual
                options: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": _HANDSHAKE_TIMEOUT_S} if tls else {}
                await asyncio.get_running_loop().connect_accepted_socket(lambda: self, sock, **options)

        def opened(_: object) -> None:
            self._opening = None
            if self.transport is None:
                sock.close()
                self._connections.remove(self)

        self._connections.add(self)
        self._opening = asyncio.create_task(handshake())
        self._opening.add_done_callback(opened)

    def hang_up(self, *, flush: bool) -> None:
        self._connections.remove(self)
        if self.transport is None and self._opening:
            self._opening.cancel()
        elif flush:
            self.force_close()
        elif self.transport:
            self.transport.abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.remove(self)
        super().connection_lost(exc)


async def _first_bytes(sock: socket.socket) -> bytes:
    """They stay in the socket."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await within(readable.wait(), _HANDSHAKE_TIMEOUT_S)
    finally:
        loop.remove_reader(sock.fileno())
    return sock.recv(1024, socket.MSG_PEEK | socket.MSG_DONTWAIT)


class Connections:
    """Listeners share one of these, since they share the process's descriptors."""

    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self.idle: dict[Connection, float] = {}
        """The connections with no request being handled, each with the time since when, the longest idle first."""
        self._answered: dict[Connection, float] = {}
        """Those of them that have had their last reply, and only wait for their client to stop sending."""
        self._discarding: deque[asyncio.Transport] = deque()

    def add(self, connection: Connection) -> None:
        self.open.add(connection)
        self.mark_idle(connection)

    def remove(self, connection: Connection) -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)
        self._answered.pop(connection, None)

    def mark_idle(self, connection: Connection, *, for_good: bool = False) -> None:
        if connection in self.open:
            self.idle[connection] = time.monotonic()
            connection.has_received = connection.was_spared = False
            if for_good:
                self._answered[connection] = time.monotonic()

    def discard_in_turn(self, transport: asyncio.Transport) -> None:
        """Refused bodies are read one piece in each turn of the event loop, however many there are.

        The loop would otherwise read megabytes from each in every turn, and a request needs about a dozen turns.
        """
        transport.pause_reading()
        self._discarding.append(transport)
        if len(self._discarding) == 1:
            asyncio.get_running_loop().call_soon(self._discard_next)

    def _discard_next(self) -> None:
        if not (transport := self._discarding.popleft()).is_closing():
            transport.resume_reading()
        if self._discarding:
            asyncio.get_running_loop().call_soon(self._discard_next)

    def make_room(self, *, close_idle: bool) -> bool:
        """Close a connection that has had its last reply, or else the longest idle. Return whether one was closed."""
        connection = _first_due(self._answered, _ANSWERED_GRACE_S)
        while not connection and close_idle and (idlest := _first_due(self.idle, _GRACE_S)):
            if idlest.was_spared or not idlest.is_sending():
                connection = idlest
            else:
                # Its request is on the way. It gets more time only once, or a client that trickles would stay for ever.
                idlest.was_spared = True
                del self.idle[idlest]
                self.idle[idlest] = time.monotonic()
        if connection:
            connection.hang_up(flush=False)
        return connection is not None


def _first_due(connections: dict[Connection, float], grace_s: float) -> Connection | None:
    for connection, since in islice(connections.items(), 1):
        if time.monotonic() - since >= grace_s:
            return connection
    return None
