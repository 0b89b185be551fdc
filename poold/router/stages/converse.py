"""The turns of a WebSocket."""

from collections.abc import Awaitable
from urllib.parse import quote

from msgspec.structs import replace

from poold.domain.endpoints import REALTIME
from poold.domain.errors import PoolError, invalid
from poold.domain.inference import Answer, RequestLine
from poold.router.dispatch.conversation import SocketTurns
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Stage


class Converse(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        return self._take_turn(request, sink) if request.endpoint.upgrades else self._below(request, sink)

    async def _take_turn(self, request: Request, sink: StageSink) -> Answer:
        progress, conversation = sink.progress, sink.progress.writer
        assert isinstance(conversation, SocketTurns)
        if conversation.opened_by and conversation.target:
            progress.serving(conversation.opened_by)
            progress.sending(conversation.target)
        elif is_remote(request.route):
            raise _no_remote_sockets(request)
        else:
            answer = await self._below(_with_model(request) if request.endpoint is REALTIME else request, sink)
            if answer.status != 101:
                raise _no_remote_sockets(request)
        await conversation.take_turn(request, sink)
        return Answer(200, b"", None, 0)


def _no_remote_sockets(request: Request) -> PoolError:
    return invalid(f"{request.model!r} is a remote service, to which poold relays no WebSockets.", "model")


def _with_model(request: Request) -> Request:
    assert request.line
    name = quote(request.route.served_name or request.model, safe="")
    return replace(request, line=RequestLine("GET", f"{request.line.target}model={name}"))
