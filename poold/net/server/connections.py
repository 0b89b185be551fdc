"""The connections that a daemon has accepted, which must stay within its limit on open files."""

import asyncio
import socket
import ssl
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

# A connection gets this long to send a request before it can be closed to make room.
_GRACE_S = 0.5
_HANDSHAKE_TIMEOUT_S = 30


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, owner: object, connections: "Connections", **options: Any) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self.owner = owner
        self._connections = connections
        self._opening: asyncio.Task[None] | None = None

    def open(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        async def handshake() -> None:
            options: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": _HANDSHAKE_TIMEOUT_S} if tls else {}
            with suppress(OSError):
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


class Connections:
    """Listeners share one of these, since they share the process's descriptors."""

    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self.idle: dict[Connection, float] = {}
        """The connections with no request being handled, each with the time since when, the longest idle first."""

    def add(self, connection: Connection) -> None:
        self.open.add(connection)
        self.mark_idle(connection)

    def remove(self, connection: Connection) -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)

    def mark_idle(self, connection: Connection) -> None:
        if connection in self.open:
            self.idle[connection] = time.monotonic()

    def make_room(self) -> bool:
        """Close the connection that has been idle longest. Return False if none can be closed yet."""
        for connection, since in self.idle.items():
            if time.monotonic() - since < _GRACE_S:
                break
            connection.hang_up(flush=False)
            return True
        return False
