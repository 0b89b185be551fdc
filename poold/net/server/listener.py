"""Listening sockets, and the HTTP server on each."""

import asyncio
import errno
import logging
import socket
import ssl
import sys
import time
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from poold.config.schema import Config, Role
from poold.domain.errors import StartupError
from poold.net.identity import HostIdentity
from poold.net.server.connections import Connection, Connections
from poold.net.server.route_cache import ROUTE_CACHE, RouteCache
from poold.util.errors import is_shortage

_BACKLOG = 4096
# This is longer than clients and proxies keep idle connections, so that they close first and no request is lost.
_KEEP_ALIVE_S = 120
_ACCEPTS_AT_ONCE = 32
_PAUSE_S = 0.005


class PortInUse(StartupError):
    pass


def bind(config: Config, role: Role, *, reuse_port: bool = False) -> socket.socket:
    host, port = config.address_of(role)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::", reuse_port=reuse_port
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"{role}.port {port} is in use on {host}. Stop what listens there, or set another port"
            raise PortInUse(f"{config.origin}: {problem}.") from None
        if error.errno == errno.EACCES:
            problem = f"{role}.port {port} needs privileges. Set a port from 1024 up"
        else:
            key = f"{role}.host" if getattr(config, role).host else "node.host"
            problem = f"{key} {host!r} is not an address of this host. Set one that is, or 0.0.0.0 for all"
        raise StartupError(f"{config.origin}: {problem}.") from None


class _ServerLog(logging.LoggerAdapter[logging.Logger]):
    """Drops aiohttp's log lines about invalid HTTP, since they quote the request, which may hold a key."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if not isinstance(options.get("exc_info"), HttpProcessingError | web.RequestPayloadError):
            super().log(level, msg, *args, **options)


class Listener:
    """It accepts connections itself, since asyncio's server cannot stop at a limit."""

    def __init__(
        self,
        app: web.Application,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        connections: Connections | None = None,
        limit: int = sys.maxsize,
        identity: HostIdentity | None = None,
    ) -> None:
        """While `connections` holds `limit` that are in use, new ones wait in the kernel."""
        self.keeps_alive = True
        """If False, every reply closes its connection."""
        # A handler is cancelled when its client leaves, which closes the upstream connection.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.2)
        app.on_response_prepare.append(self._close_connection_when_stopping)
        self._socket = sock
        self._tls = tls
        self._identity = identity
        self._connections = connections or Connections()
        self._limit = limit
        self._log = _ServerLog(logging.getLogger("aiohttp.server"))
        self._accepting = False

    async def start(self) -> None:
        await self._runner.setup()
        server = self._runner.server
        assert server
        resolve_and_handle, connections = server.request_handler, self._connections
        app = self._runner.app
        # Middlewares, such as that for traces, run only for a request that aiohttp has resolved.
        routes = app[ROUTE_CACHE] if ROUTE_CACHE in app and not app.middlewares else RouteCache()

        async def handle_as_busy(request: Any) -> web.StreamResponse:
            connections.idle.pop(connection := request.protocol, None)
            # The hook that closes connections needs a resolved request too.
            handle = (self.keeps_alive and routes.find(request)) or resolve_and_handle
            response = None
            try:
                return (response := await handle(request))
            finally:
                connections.mark_idle(connection, for_good=response is not None and response.keep_alive is False)

        server.request_handler = handle_as_busy
        self._socket.setblocking(False)
        self._socket.listen(_BACKLOG)
        if self._socket.family != socket.AF_UNIX:
            # A connection then takes no descriptor until its client has sent something.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _KEEP_ALIVE_S)
        self._accepting = True
        self._watch_socket()

    def has_clients(self) -> bool:
        return any(each.owner is self for each in self._connections.open)

    def stop_accepting(self) -> None:
        self.keeps_alive = False
        if self._accepting:
            self._accepting = False
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()

    def close_idle(self, quiet_s: float) -> None:
        """Close the connections that have had no request for this long."""
        latest = time.monotonic() - quiet_s
        for connection, since in list(self._connections.idle.items()):
            if connection.owner is self and since <= latest:
                connection.hang_up(flush=True)

    async def close(self) -> None:
        self.stop_accepting()
        self.close_idle(0)
        if self._runner.server:
            await self._runner.cleanup()

    def _watch_socket(self) -> None:
        if self._accepting:
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        connections, server = self._connections, self._runner.server
        assert server
        for accepted in range(_ACCEPTS_AT_ONCE):
            # Only the first turn is sure to find a newcomer, for which an idle connection is worth closing.
            if len(connections.open) >= self._limit and not connections.make_room(close_idle=not accepted):
                if not accepted:
                    self._pause()
                return
            try:
                sock, _ = self._socket.accept()
            except OSError as error:
                if is_shortage(error):
                    self._pause()
                return
            connection = Connection(
                server, self, connections, access_log=None, logger=self._log, keepalive_timeout=_KEEP_ALIVE_S
            )
            connection.open(sock, self._tls, self._identity)

    def _pause(self) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._socket.fileno())
        loop.call_later(_PAUSE_S, self._watch_socket)

    async def _close_connection_when_stopping(self, _: web.Request, response: web.StreamResponse) -> None:
        if not self.keeps_alive:
            response.force_close()
            response.headers["Connection"] = "close"
