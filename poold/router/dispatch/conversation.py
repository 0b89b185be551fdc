"""A client's WebSocket, as the pipeline sees it: a row of requests, one for each turn.

The first turn opens the socket to an instance. A turn ends when the server reports its usage, and the next message
begins another. So a session of any length stays within its key's limits, and is in the books as it goes.
"""

import asyncio

from aiohttp import WSCloseCode

from poold.domain.errors import PoolError
from poold.domain.inference import Message, MessageSocket, Sink, SocketClosed, UpstreamFailed
from poold.protocols import realtime
from poold.router.dispatch.request import ReplyWriter, Request
from poold.util.cancel_scope import CancelScope
from poold.util.tasks import ChangeSignal
from poold.wire.routes import Target


class SocketTurns(ReplyWriter):
    """The writer of every turn. For the client's side, it is the server's `MessageSocket`."""

    def __init__(self, scope: CancelScope[PoolError], *, is_realtime: bool, fallback_protocol: str | None) -> None:
        self.scope = scope
        self.protocol = fallback_protocol
        self.limit_headers = b""
        self.target: Target | None = None
        self.opened_by: Request | None = None
        self._has_ended = False
        self.changes = ChangeSignal()
        self._is_realtime = is_realtime
        self._server: MessageSocket | None = None
        self._turn: Sink | None = None
        self._wants_turn = False
        self._failure: UpstreamFailed | None = None

    def set_limits(self, headers: bytes) -> None:
        self.limit_headers = headers

    def set_target(self, target: Target) -> None:
        self.target = target

    def upgraded(self, socket: MessageSocket) -> None:
        self._server, self.protocol = socket, socket.protocol or self.protocol

    async def take_turn(self, request: Request, sink: Sink) -> None:
        """Let messages pass until the server reports usage, or either side closes."""
        self.opened_by, self._turn, self._wants_turn = self.opened_by or request, sink, False
        self.changes.announce()
        try:
            await self.changes.until(lambda: self._turn is None or self._has_ended)
        finally:
            self._turn = None
        if self._failure:
            raise self._failure

    async def until_turn_is_needed(self) -> None:
        with self.scope:
            await self.changes.until(lambda: self._wants_turn and not self._has_ended)

    async def send(self, message: Message) -> None:
        await self._in_a_turn()
        assert self._server and self.opened_by
        name = self.opened_by.route.served_name or self.opened_by.model
        await self._server.send(realtime.with_model(message, name) if self._is_realtime else message)

    async def receive(self) -> Message:
        await self.changes.until(lambda: self.opened_by)
        assert self._server
        try:
            message = await self._server.receive()
        except SocketClosed as closed:
            if closed.code == WSCloseCode.INTERNAL_ERROR:
                self._failure = UpstreamFailed(closed.reason)
            raise
        if event := realtime.output_in(message):
            (await self._in_a_turn()).write([event])
            if event.is_last:
                self._turn = None
                self.changes.announce()
        return message

    async def close(self, ending: SocketClosed) -> None:
        self._has_ended = True
        self.changes.announce()
        if server := self._server:
            self._server = None
            await server.close(ending)
        # The turn then ends by itself, and is not counted as abandoned.
        await asyncio.sleep(0)

    async def _in_a_turn(self) -> Sink:
        while self._turn is None:
            if not self._wants_turn:
                self._wants_turn = True
                self.changes.announce()
            await self.changes.next()
        return self._turn
