"""`/v1/realtime`, and upgrades under `/upstream`."""

import asyncio
from collections.abc import Callable
from urllib.parse import urlencode

from aiohttp import WSCloseCode, web
from attrs import field, frozen
from msgspec.structs import replace

from poold.auth.keyring import Keyring
from poold.config.schema import RouterConfig
from poold.domain.access import KeySpec
from poold.domain.endpoints import REALTIME, Endpoint
from poold.domain.errors import Code, PoolError, as_pool_error, invalid
from poold.domain.inference import RequestLine, SocketClosed
from poold.net.server.reply import OpenReplies
from poold.net.server.requests import engine_headers, request_id
from poold.net.server.socket_reply import SocketReply
from poold.net.websocket import offer_header, offered_in
from poold.protocols import realtime
from poold.protocols.registry import protocol_at
from poold.router.admission.body import Body
from poold.router.api.upstream import resolve_upstream
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.conversation import SocketTurns
from poold.router.dispatch.request import Outcome, Request, RequestHead
from poold.router.pipeline import Pipeline
from poold.router.stages.authorize import authorize
from poold.router.table import RouteTable
from poold.util.tasks import cancel, first_of

# Clients wait 10 s for a handshake, and a start takes longer.
_ACCEPT_AFTER_S = 5
_CHECK_KEY_EVERY_S = 1


@frozen
class SocketRoutes:
    _config: Callable[[], RouterConfig]
    _keyring: Keyring
    _pipeline: Pipeline
    _accounting: Accounting
    _replies: OpenReplies
    _table: RouteTable
    _now: Callable[[], float] = field(factory=lambda: asyncio.get_running_loop().time)

    async def handle(self, endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
        reply = SocketReply(request, protocol_at(endpoint.path), self._replies)
        head = RequestHead(
            id=request_id(request),
            endpoint=endpoint,
            key=None,
            client=self._keyring.proxies.client_of(request),
            began=self._now(),
        )
        reply.headers = b"X-Request-Id: %b\r\n" % head.id.encode()
        request, offers = _with_key_in_header(request)
        with reply:
            try:
                head = replace(head, key=self._keyring.identify(request))
                first = self._read(request, head, offers, reply)
            except Exception as failure:
                self._accounting.audit(head, Outcome(error=(error := as_pool_error(failure, head.id))))
                return await reply.fail(error)
            # A browser drops a socket if none of its offers is taken, and vLLM takes none.
            usual = realtime.SUBPROTOCOL if endpoint is REALTIME and realtime.SUBPROTOCOL in offers else None
            conversation = SocketTurns(reply.scope, is_realtime=endpoint is REALTIME, fallback_protocol=usual)
            turns = asyncio.create_task(self._take_turns(first, conversation, lambda: self._keyring.identify(request)))
            try:
                # Only the server can choose among other offers.
                await _until_opened(conversation, turns, _ACCEPT_AFTER_S if usual or not offers else None)
                reply.headers += conversation.limit_headers
                if turns.done() and not conversation.opened_by:
                    return await reply.fail(turns.result())
                watches = (lambda: _raise_error_of(turns)), (lambda: self._watch_key(request, first.body.model))
                return await reply.relay(conversation, self._config().max_body_mb, *watches)
            finally:
                await cancel(turns)
                await conversation.close(SocketClosed(WSCloseCode.GOING_AWAY))

    def _read(self, request: web.Request, head: RequestHead, offers: list[str], reply: SocketReply) -> Request:
        key = head.key
        assert key
        reply.check_upgrade()
        if self._replies.closing:
            raise PoolError(Code.MODEL_NOT_READY, "poold is stopping or restarting. Connect again.")
        if head.endpoint is not REALTIME:
            model, line = resolve_upstream(request, self._table, key)
        elif model := request.query.get("model", ""):
            # The model's own name is added once it is known.
            others = "".join(urlencode([each]) + "&" for each in request.query.items() if each[0] != "model")
            line = RequestLine("GET", f"{REALTIME.path}?{others}")
        else:
            raise invalid(f"Name the model in the URL, as in {REALTIME.path}?model=NAME.", "model")
        return Request(
            id=head.id,
            endpoint=head.endpoint,
            key=key,
            client=head.client,
            began=head.began,
            body=Body(b"", model),
            headers=engine_headers(request, head.endpoint, head.id) + offer_header(offers),
            # Each turn then gets the same model of a split.
            session=head.id,
            line=line,
            ticket=reply.admit(key.name, key.priority),
        )

    async def _take_turns(self, first: Request, conversation: SocketTurns, key: Callable[[], KeySpec]) -> PoolError:
        """Returns the error that ends the session."""
        outcome, count = await self._pipeline.dispatch(first, conversation), 1
        try:
            while not outcome.error:
                await conversation.until_turn_is_needed()
                count += 1
                turn = replace(first, id=f"{first.id}.{count}", key=key(), began=self._now(), ticket=None)
                outcome = await self._pipeline.dispatch(turn, conversation)
        except PoolError as error:
            return error
        return outcome.error

    async def _watch_key(self, request: web.Request, model: str) -> None:
        """A turn may last for hours, and a revoked key must not."""
        while True:
            await asyncio.sleep(_CHECK_KEY_EVERY_S)
            authorize(self._table, self._keyring.identify(request), model)


def _with_key_in_header(request: web.Request) -> tuple[web.Request, list[str]]:
    """Also returns the subprotocols that are no key."""
    offers, headers = offered_in(request.headers), request.headers.copy()
    keys = [each for each in offers if each.startswith(realtime.KEY_SUBPROTOCOL)]
    if keys:
        headers.setdefault("Authorization", f"Bearer {keys[0].removeprefix(realtime.KEY_SUBPROTOCOL)}")
    return request.clone(headers=headers) if keys else request, [each for each in offers if each not in keys]


async def _until_opened(conversation: SocketTurns, turns: asyncio.Task[PoolError], timeout_s: float | None) -> None:
    async def refused() -> None:
        await asyncio.wait([turns], timeout=timeout_s)

    await first_of(conversation.changes.until(lambda: conversation.opened_by), refused())


async def _raise_error_of(turns: asyncio.Task[PoolError]) -> None:
    raise await asyncio.shield(turns)
