"""The reply to a request for a WebSocket: a refusal in HTTP, or else the socket's messages in both directions."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from aiohttp import WSCloseCode, web

from poold.domain.admission import Ticket
from poold.domain.errors import PoolError, invalid
from poold.domain.inference import SOCKET_GRACE_S, MessageSocket, SocketClosed
from poold.net.server.reply import Reply
from poold.net.websocket import CLOSE_TIMEOUT_S, LARGEST_MESSAGE, WebSocket, ending_for
from poold.util.cancel_scope import CancelScope
from poold.util.tasks import first_of
from poold.util.units import MIB

_CHECK_EVERY_S = 0.5


def wants_socket(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").strip().lower() == "websocket"


class SocketReply(Reply):
    """End it with `relay` or `fail`."""

    _last_message_at = 0.0

    def check_upgrade(self) -> None:
        # aiohttp would log the subprotocols, of which one may be a key.
        if self._request.method != "GET" or not self._response(None, 1).can_prepare(self._without_offers()):
            raise invalid("This route is a WebSocket. Connect with a client for those, at ws:// or wss://.")

    async def relay(
        self, server: MessageSocket, limit_mb: float, *watches: Callable[[], Coroutine[Any, Any, None]]
    ) -> web.StreamResponse:
        """Pass messages on until either side closes or one of `watches` raises `PoolError`, and then close both."""
        response = self._response(server.protocol, min(LARGEST_MESSAGE, int(limit_mb * MIB)))
        client, ending = None, SocketClosed(WSCloseCode.GOING_AWAY, "The client has left.")
        overfull: CancelScope[PoolError] = CancelScope()
        try:
            await response.prepare(self._request if server.protocol else self._without_offers())
            client = WebSocket("the client", response, self._traffic.stall_timeout_s)
            assert self.ticket
            protocol: Any = self._protocol
            protocol._payload_parser = _CountingParser(protocol._payload_parser, self.ticket, overfull)
            with overfull:
                pumps = self._pass_on(client, server, self.ticket), self._pass_on(server, client)
                await first_of(*pumps, self._close_at_stop(), *(watch() for watch in watches))
        except SocketClosed as closed:
            ending = closed
        except PoolError as error:
            ending = ending_for(error)
        except ConnectionError:
            pass
        finally:
            ending = ending_for(self.scope.error) if self.scope.error else ending
            try:
                await server.close(ending)
                if client:
                    await client.close(ending)
            finally:
                if self._protocol.writing_paused:
                    self._abort()
        return response

    def _response(self, protocol: str | None, largest: int) -> web.WebSocketResponse:
        # Compressed messages could not be counted before they are inflated.
        response = web.WebSocketResponse(
            protocols=[protocol] if protocol else [],
            autoclose=False,
            compress=False,
            max_msg_size=largest,
            timeout=CLOSE_TIMEOUT_S,
        )
        response.headers.extend([line.partition(": ")[::2] for line in self.headers.decode().splitlines()])
        return response

    def _without_offers(self) -> web.BaseRequest:
        headers = self._request.headers.copy()
        headers.popall("Sec-WebSocket-Protocol", None)
        return self._request.clone(headers=headers)

    async def _pass_on(self, source: MessageSocket, sink: MessageSocket, ticket: Ticket | None = None) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await sink.send(await source.receive())
            self._last_message_at = now()
            if ticket:
                ticket.drop_body()
            # Neither call waits while a peer floods the socket.
            await asyncio.sleep(0)

    async def _close_at_stop(self) -> None:
        """A session has no end that a stop or a restart could wait for, so it gets a moment to fall silent."""
        while not self._traffic.closing:
            await asyncio.sleep(_CHECK_EVERY_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(SOCKET_GRACE_S):
                while asyncio.get_running_loop().time() < self._last_message_at + 1:
                    await asyncio.sleep(_CHECK_EVERY_S)
        raise SocketClosed(WSCloseCode.SERVICE_RESTART, "poold is stopping or restarting. Connect again.")


class _CountingParser:
    """Counts a message against the daemon's memory while it arrives, since aiohttp shows it only once it is whole."""

    def __init__(self, inner: Any, ticket: Ticket, overfull: CancelScope[PoolError]) -> None:
        self._inner, self._ticket, self._overfull = inner, ticket, overfull
        self.feed_eof = inner.feed_eof

    def feed_data(self, data: bytes) -> object:
        try:
            self._ticket.take(len(data))
        except PoolError as error:
            self._overfull.cancel(error)
            return False, b""
        return self._inner.feed_data(data)
