"""Serves operations over HTTP, and gives every failure the one error shape."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, get_args

import attrs
import msgspec
from aiohttp import web

from poold.domain import codec
from poold.domain.access import without_keys
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import CLIENT_LEFT, Code, PoolError, StartupError, as_pool_error, invalid
from poold.domain.events import AuditSink
from poold.net.server.reply import error_headers
from poold.net.server.requests import discard_body, given_request_id, read_body
from poold.net.server.route_cache import ROUTE_CACHE, Handler, HandlerFactory, RouteCache
from poold.util.spreadsheet import csv_heading, csv_lines
from poold.wire.access.roles import Permission, Principal, acting_as
from poold.wire.joining.rights import HOST_RIGHTS, beyond_its_rights
from poold.wire.operations import Operation, Peer

log = logging.getLogger(__name__)

Doorkeeper = Callable[[web.BaseRequest, Permission], Principal]
"""Finds the caller, and raises `PoolError` unless that has the permission."""
MoreRoutes = Callable[["Api"], None]
"""Adds routes that belong to no role, such as /metrics."""
ErrorBody = Callable[[PoolError], object]

MAX_ADMIN_BODY_MB = 1
_MAX_INTERNAL_BODY_MB = 32
_BODY_STALL_S = 30


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=codec.to_json(value), status=status, content_type="application/json")


def error_reply(error: PoolError, error_body: ErrorBody = PoolError.as_json) -> web.Response:
    body = msgspec.json.encode(error_body(error))
    headers = error_headers(error)
    return web.Response(body=body, status=error.status, headers=headers, content_type="application/json")


class Api:
    """The routes of one role's listener. Each states the permission that it needs."""

    def __init__(self, role: str, record: AuditSink, admit: Doorkeeper) -> None:
        self.app = web.Application()
        self.app[ROUTE_CACHE] = RouteCache()
        self._role = role
        self._record = record
        self._admit = admit
        self._stated = 0

    def add(
        self,
        method: str,
        path: str,
        handler: Handler,
        needs: Permission,
        *,
        routine: bool = False,
        error_body: ErrorBody = PoolError.as_json,
    ) -> None:
        self.add_unguarded(method, path, self.guard(handler, needs, routine=routine, error_body=error_body))

    def add_unguarded(self, method: str, path: str, handler: Handler) -> None:
        """For inference, whose handler checks the key and answers its own errors."""
        self.app.router.add_route(method, path, handler)
        self._stated += 1

    def add_relayed(self, path: str, factory: HandlerFactory) -> None:
        """Like `add_unguarded`, for a POST that is to be found quickly."""
        self.app[ROUTE_CACHE].add_post(self.app.router, path, factory)
        self._stated += 1

    def guard(
        self, handler: Handler, needs: Permission, *, routine: bool, error_body: ErrorBody = PoolError.as_json
    ) -> Handler:
        """The handler with the check of its caller, error replies and an audit entry."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            began = time.monotonic()
            try:
                if needs is not Permission.NONE:
                    host = self._admit(request, needs).host
                    if host and needs is not Permission.CLUSTER:
                        raise beyond_its_rights(host, needs.value)
                response = await handler(request)
            except asyncio.CancelledError:
                # A change continues after its caller has left, so the call is still audited.
                if not routine:
                    self._audit(request, CLIENT_LEFT, began)
                raise
            except Exception as error:
                response = error_reply(as_pool_error(error, given_request_id(request)), error_body)
                if discard_body(request):
                    response.force_close()
            if not routine or response.status in (401, 403):
                self._audit(request, response.status, began)
            return response

        return guarded

    def mount(self, operations: Iterable[Operation[Any, Any]], peer: Peer, prefix: str = "") -> None:
        for operation in operations:
            if self._role == "router" and operation.is_for_daemons:
                raise StartupError(f"{operation.path} states no permission, so a router must not serve it.")
            # Names may hold slashes, which are also accepted unencoded.
            path = prefix + operation.path.replace("}", ":.+}")
            handler = partial(self._for_its_caller, operation, serving(operation, peer))
            self.add_unguarded(operation.method, path, self.guard(handler, Permission.NONE, routine=operation.routine))

    async def _for_its_caller(
        self, operation: Operation[Any, Any], handler: Handler, request: web.Request
    ) -> web.StreamResponse:
        caller = self._admit(request, operation.needs)
        if caller.host and operation not in HOST_RIGHTS:
            raise beyond_its_rights(caller.host, f"call {operation.method} {operation.path}")
        with acting_as(caller):
            return await handler(request)

    def add_health(self) -> None:
        async def health(_: web.Request) -> web.Response:
            return json_reply({"status": "ok", "role": self._role})

        for method in ("GET", "HEAD"):
            self.add(method, "/health", health, Permission.NONE, routine=True)

    def finish(self) -> web.Application:
        routes = [(route.method, route.resource) for route in self.app.router.routes() if route.resource]
        if len(routes) != self._stated:
            raise StartupError(f"The {self._role} has a route that states no permission. Add routes through `Api`.")

        async def unknown(request: web.Request) -> web.StreamResponse:
            allowed = {method for method, resource in routes if (await resource.resolve(request))[1]}
            if not allowed:
                hint = did_you_mean(request.path, {resource.canonical for _, resource in routes})
                raise PoolError(Code.NOT_FOUND, f"The {self._role} has no route {shown(request.path)}.{hint}")
            message = f"{shown(request.path)} takes {' or '.join(sorted(allowed))}, not {request.method}."
            response = error_reply(PoolError(Code.METHOD_NOT_ALLOWED, message))
            response.headers["Allow"] = ", ".join(sorted(allowed))
            return response

        self.add("*", r"/{path:[\s\S]*}", unknown, Permission.NONE)
        return self.app

    def _audit(self, request: web.Request, status: int, began: float) -> None:
        self._record(
            {
                "role": self._role,
                "method": request.method,
                "path": without_keys(request.raw_path.partition("?")[0][:500]),
                "request_id": given_request_id(request),
                "client": request.remote,
                "status": status,
                "duration_s": int((time.monotonic() - began) * 10_000) / 10_000,
            }
        )


def serving(operation: Operation[Any, Any], peer: Peer) -> Handler:
    async def serve(request: web.Request) -> web.StreamResponse:
        fields = _query(request, operation) if operation.method == "GET" else await _body(request, operation)
        read = codec.read if operation.internal else codec.read_strictly
        asked = read(fields | request.match_info, operation.request)
        if operation.pages:
            return await _send_in_pages(request, operation, asked, peer)
        return json_reply(await peer.call(operation, asked), operation.status)

    return serve


async def _send_in_pages(
    request: web.Request, operation: Operation[Any, Any], asked: Any, peer: Peer
) -> web.StreamResponse:
    """Send a long list without holding it whole."""
    pages, name = operation.pages, attrs.fields(operation.reply)[0].name
    assert pages
    query = pages.request(**attrs.asdict(asked))
    page = await peer.call(pages, query)
    is_csv = getattr(asked, "format", None) == "csv"
    columns = list(attrs.fields_dict(get_args(attrs.fields(operation.reply)[0].type)[0]))
    as_file = {"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": f'attachment; filename="{name}.csv"'}
    response = web.StreamResponse(headers=as_file if is_csv else {"Content-Type": "application/json"})
    separator = b""
    try:
        await response.prepare(request)
        await response.write(csv_heading(columns) if is_csv else b'{"%b":[' % name.encode())
        while True:
            if (rows := getattr(page, name)) and is_csv:
                await response.write(csv_lines(msgspec.to_builtins(rows), columns))
            elif rows:
                await response.write(separator + msgspec.json.encode(rows)[1:-1])
                separator = b","
            if page.next is None:
                await response.write_eof(b"" if is_csv else b"]}")
                return response
            page = await peer.call(pages, attrs.evolve(query, cursor=page.next))
    except (PoolError, ConnectionError) as error:
        # The status has been sent, so only a broken connection can tell the client that the list is not whole.
        log.warning("The reply to %s was cut short: %s", operation.path, error)
        if request.transport:
            request.transport.abort()
        return response


async def _body(request: web.Request, operation: Operation[Any, Any]) -> dict[str, Any]:
    limit_mb = _MAX_INTERNAL_BODY_MB if operation.internal else MAX_ADMIN_BODY_MB
    data = await read_body(request, limit_mb, _BODY_STALL_S)
    fields = codec.parse_json(data) if data.strip() else {}
    if not isinstance(fields, dict):
        raise invalid("The body must be a JSON object.")
    return {operation.body: fields} if operation.body else _query(request, operation) | fields


def _query(request: web.Request, operation: Operation[Any, Any]) -> dict[str, Any]:
    """A query holds only text, so its values are read as JSON where the field is not text."""
    # A mistyped filter must be an error, but health checkers may add any parameter.
    fields: dict[str, Any] = {} if operation.path == "/health" else dict(request.query)
    for field in attrs.fields(operation.request):
        if (text := request.query.get(field.name)) is not None:
            try:
                fields[field.name] = text if field.type in (str, str | None) else codec.parse_json(text.encode())
            except (PoolError, UnicodeError):
                fields[field.name] = text
    return fields
