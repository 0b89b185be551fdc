"""Listening sockets, and the HTTP server on each."""

import asyncio
import errno
import logging
import socket
import ssl
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from poold.config.schema import Config, Role
from poold.domain.errors import StartupError

_BACKLOG = 4096
# This is longer than clients and proxies keep idle connections, so that they close first and no request is lost.
_KEEP_ALIVE_S = 120


class PortInUse(StartupError):
    pass


def bind(config: Config, role: Role) -> socket.socket:
    host, port = config.address_of(role)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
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
    def __init__(self, app: web.Application, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        # A handler is cancelled when its client leaves, which closes the upstream connection.
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=_ServerLog(logging.getLogger("aiohttp.server")),
            keepalive_timeout=_KEEP_ALIVE_S,
            shutdown_timeout=0.2,
        )
        app.on_response_prepare.append(self._close_connection_when_stopping)
        self._stopping = False
        self._socket = sock
        self._tls = tls
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        await self._runner.setup()
        assert self._runner.server
        self._server = await asyncio.get_running_loop().create_server(
            self._runner.server, sock=self._socket, ssl=self._tls, backlog=_BACKLOG
        )

    def has_clients(self) -> bool:
        return bool(self._runner.server and self._runner.server.connections)

    def stop_accepting(self) -> None:
        self._stopping = True
        if self._server:
            self._server.close()

    async def close(self) -> None:
        self.stop_accepting()
        if self._runner.server:
            await self._runner.cleanup()

    async def _close_connection_when_stopping(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._stopping:
            response.force_close()
            response.headers["Connection"] = "close"
