"""The inference routes: they turn an HTTP request into a `Request` for the pipeline, and its outcome into a reply."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache, partial
from urllib.parse import quote

from aiohttp import web
from multidict import istr

from poold.auth.keyring import Keyring
from poold.config.schema import RouterConfig
from poold.domain.access import KeySpec
from poold.domain.endpoints import UPSTREAM, Endpoint
from poold.domain.errors import as_pool_error
from poold.domain.inference import Answer
from poold.net.server.reply import OpenReplies, Reply, header_lines
from poold.net.server.requests import engine_headers, request_id
from poold.net.server.route_cache import Handler
from poold.protocols.base import Fields
from poold.protocols.registry import protocol_at
from poold.protocols.stateful import StatefulFields
from poold.router.admission.body import Body, FormBody, JsonBody
from poold.router.api.cors import cors_headers
from poold.router.api.keep_alives import KeepAlives
from poold.router.api.upstream import resolve_upstream
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.request import Outcome, ReplyWriter, Request, RequestHead
from poold.router.pipeline import Pipeline
from poold.router.table import RouteTable
from poold.util.fairness import keep_in_step
from poold.wire.routes import Target

# poold's own and opencode's, then those of Claude Code, Codex in two spellings, and Open WebUI.
_SESSION_HEADERS = (
    istr("X-Session-Id"),
    istr("X-Session-Affinity"),
    istr("X-Claude-Code-Session-Id"),
    istr("Session-Id"),
    istr("session_id"),
    istr("X-OpenWebUI-Chat-Id"),
)


Translate = Callable[[bytes, KeySpec], Awaitable[tuple[Endpoint, Body] | None]]
"""For an API that no engine speaks. It takes a client's body and key, and gives None if no engine need be asked."""


class HttpReplyWriter(Reply, ReplyWriter):
    own_headers = b""
    """The header lines that do not depend on the instance."""

    def set_limits(self, headers: bytes) -> None:
        self.own_headers += headers

    def set_target(self, target: Target) -> None:
        self.headers = self.own_headers + _instance_headers(target.worker_id, target.id)

    def end(self, outcome: Outcome) -> Awaitable[web.StreamResponse]:
        if outcome.answer:
            return self.send(outcome.answer)
        assert outcome.error
        self.headers = self.own_headers
        return self.fail(outcome.error)


class InferenceRoutes:
    def __init__(
        self,
        config: Callable[[], RouterConfig],
        keyring: Keyring,
        pipeline: Pipeline,
        accounting: Accounting,
        replies: OpenReplies,
        table: RouteTable,
        detach: Callable[[Request, HttpReplyWriter], Awaitable[Outcome]],
    ) -> None:
        """`detach` takes the requests for a background response."""
        self._config = config
        self._keyring = keyring
        self._pipeline = pipeline
        self._accounting = accounting
        self._now = asyncio.get_running_loop().time
        self._replies = replies
        self._table = table
        self._detach = detach
        self._keep_alives = KeepAlives(lambda: config().keep_alive_s)

    def handler_for(self, endpoint: Endpoint, _: Mapping[str, str]) -> Handler:
        return partial(self.handle, endpoint)

    def handle(self, endpoint: Endpoint, request: web.Request) -> Awaitable[web.StreamResponse]:
        return self.serve(endpoint, request, HttpReplyWriter(request, protocol_at(endpoint.path), self._replies))

    async def serve(
        self, endpoint: Endpoint, request: web.Request, writer: HttpReplyWriter, translate: Translate | None = None
    ) -> web.StreamResponse:
        identifier = request_id(request)
        writer.own_headers = b"X-Request-Id: %b\r\n" % identifier.encode()
        if origins := self._config().cors_origins:
            writer.own_headers += header_lines(cors_headers(request, origins))
        with writer:
            parsed = await self._read(request, endpoint, identifier, writer, translate)
            if isinstance(parsed, Outcome):
                outcome = parsed
            elif isinstance(parsed.body.fields, StatefulFields) and parsed.body.fields.background:
                outcome = await self._detach(parsed, writer)
            elif parsed.body.fields.stream is True and (
                endpoint.generates or endpoint.multipart or endpoint.open_ended
            ):
                outcome = await self._dispatch_stream(parsed, writer)
            else:
                outcome = await self._pipeline.dispatch(parsed, writer)
            return await writer.end(outcome)

    async def _dispatch_stream(self, request: Request, writer: HttpReplyWriter) -> Outcome:
        writer.headers = writer.own_headers
        self._keep_alives.watch(writer)
        try:
            return await self._pipeline.dispatch(request, writer)
        finally:
            self._keep_alives.unwatch(writer)

    async def _read(
        self, request: web.Request, endpoint: Endpoint, identifier: str, writer: Reply, translate: Translate | None
    ) -> Request | Outcome:
        """A request that is refused or abandoned here never reaches dispatch, so it is accounted for here."""
        config, began, key, line = self._config(), self._now(), None, None
        body: Body
        try:
            key = self._keyring.identify(request)
            if endpoint is UPSTREAM:
                model, line = resolve_upstream(request, self._table, key)
            ticket = writer.admit(key.name, key.priority)
            data = await writer.read_body(config.max_body_mb, config.client_stall_timeout_s)
            headers = request.headers
            if line:
                body = Body(data, model)
            elif translate:
                if (translation := await translate(data, key)) is None:
                    return Outcome(Answer(200, b"", b"", began))
                endpoint, body = translation
            elif endpoint.multipart:
                body = FormBody(data, headers.get("Content-Type", ""))
            else:
                body = await JsonBody.read(data, endpoint)
            await keep_in_step()
        except BaseException as failure:
            outcome = Outcome(error=as_pool_error(failure, identifier) if isinstance(failure, Exception) else None)
            head = RequestHead(
                id=identifier, endpoint=endpoint, key=key, client=self._keyring.proxies.client_of(request), began=began
            )
            self._accounting.audit(head, outcome)
            if outcome.error is None:
                raise
            return outcome
        ticket.body = body
        return Request(
            id=identifier,
            endpoint=endpoint,
            key=key,
            client=self._keyring.proxies.client_of(request),
            began=began,
            body=body,
            headers=engine_headers(request, endpoint, identifier),
            session=_session_of(headers, body.fields),
            line=line,
            ticket=ticket,
        )


def _session_of(headers: Mapping[str, str], fields: Fields) -> str | None:
    for session in filter(None, map(headers.get, _SESSION_HEADERS)):
        return session
    named = fields.user or fields.prompt_cache_key
    return named if named and isinstance(named, str) else None


@lru_cache(maxsize=4096)
def _instance_headers(worker_id: str, instance_id: str) -> bytes:
    worker, instance = quote(worker_id, safe="/:@+"), quote(instance_id, safe="/:@+")
    return f"X-Poold-Worker: {worker}\r\nX-Poold-Instance: {instance}\r\n".encode()
