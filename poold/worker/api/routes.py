"""The worker's listener: its operations, and /proxy, through which routers on other hosts reach engines."""

import math
import re
from collections.abc import Mapping
from functools import partial
from urllib.parse import quote

from aiohttp import web

from poold.config.schema import Role
from poold.domain import codec
from poold.domain.endpoints import REALTIME, UPSTREAM, UPSTREAM_SOCKET, Endpoint
from poold.domain.errors import Code, PoolError, as_pool_error, invalid
from poold.domain.events import AuditSink
from poold.domain.inference import Backend, Call, MessageSocket, RequestLine, Source
from poold.net.headers import (
    BACKGROUND_HEADER,
    KEY_HEADER,
    LINE_HEADER,
    METERED_HEADER,
    PATIENCE_HEADER,
    PRIORITY_HEADER,
    REFUSAL_HEADER,
    SLOT_HEADER,
)
from poold.net.identity import HostIdentity
from poold.net.server.api import Api, MoreRoutes, serving
from poold.net.server.guard import ClusterGate
from poold.net.server.reply import OpenReplies, Reply, header_lines
from poold.net.server.requests import engine_headers, given_request_id, request_id
from poold.net.server.route_cache import Handler
from poold.net.server.socket_reply import SocketReply
from poold.net.websocket import offer_header, offered_in
from poold.protocols.registry import ENDPOINTS, protocol_at
from poold.wire import operations as ops
from poold.wire.access.roles import Permission
from poold.wire.operations import Peer
from poold.worker.api.service import WorkerService
from poold.worker.copies.offers import FILE_ROUTE
from poold.worker.worker import Worker


def worker_api(
    worker: Worker,
    service: Peer,
    traffic: OpenReplies,
    record: AuditSink,
    backend: Backend,
    more: MoreRoutes,
    identity: HostIdentity | None,
) -> web.Application:
    config = worker.config
    api = Api(Role.WORKER, record, ClusterGate(config.token, config.named_host(Role.WORKER), identity))
    # Routers take a late answer to this for a frozen host, so it never waits for a restart as `service` may.
    api.add("GET", "/health", serving(ops.WORKER_HEALTH, WorkerService(worker)), Permission.NONE, routine=True)
    api.mount([operation for operation in ops.WORKER if operation is not ops.WORKER_HEALTH], service)
    add_proxy_routes(api, worker, backend, traffic)
    api.add("GET", FILE_ROUTE, worker.offers.send, Permission.CLUSTER)
    more(api)
    return api.finish()


def add_proxy_routes(
    api: Api, worker: Worker, backend: Backend, traffic: OpenReplies, *, routine: bool = False
) -> None:
    def handler_for(endpoint: Endpoint, variables: Mapping[str, str]) -> Handler:
        handler = partial(_proxy, worker, backend, traffic, endpoint, variables["alias"])
        return api.guard(handler, Permission.CLUSTER, routine=routine)

    for endpoint in (*ENDPOINTS, UPSTREAM):
        api.add_relayed("/proxy/{alias}" + endpoint.path, partial(handler_for, endpoint))
    for endpoint in (REALTIME, UPSTREAM_SOCKET):
        handler = partial(_proxy_socket, worker, backend, traffic, endpoint)
        api.add("GET", "/proxy/{alias}" + endpoint.path, handler, Permission.CLUSTER, routine=routine)


class _ProxyReply(Reply):
    """Tells a router when a request is queued and admitted, so that the router can withdraw it while it waits."""

    def attach(self, source: Source) -> None:
        super().attach(source)
        # Only the router sends a request again once its reply has begun.
        if self.ticket:
            self.ticket.drop_body()

    def queued(self) -> None:
        if KEY_HEADER in self._request.headers:
            self.inform(SLOT_HEADER, "queued")

    def admitted(self, queue_s: float, wake_s: float) -> None:
        if KEY_HEADER in self._request.headers:
            self.inform(SLOT_HEADER, f"{queue_s:.4f} {wake_s:.4f}")


async def _proxy(
    worker: Worker, backend: Backend, traffic: OpenReplies, endpoint: Endpoint, instance: str, request: web.Request
) -> web.StreamResponse:
    if traffic.refusing:
        raise PoolError(Code.WORKER_UNAVAILABLE, f"{worker.config.node.id} is stopping.")
    reply = _ProxyReply(request, protocol_at(endpoint.path), traffic)
    with reply:
        try:
            call = await _read_call(worker, endpoint, request, reply)
            with reply.scope:
                answer = await backend.infer(instance, call, reply)
        except Exception as error:
            return await reply.fail(as_pool_error(error, given_request_id(request)))
        return await reply.send(answer)


class _ProxySocket(SocketReply):
    server: MessageSocket

    def upgraded(self, socket: MessageSocket) -> None:
        self.server = socket


async def _proxy_socket(
    worker: Worker, backend: Backend, traffic: OpenReplies, endpoint: Endpoint, request: web.Request
) -> web.StreamResponse:
    reply = _ProxySocket(request, protocol_at(endpoint.path), traffic)
    with reply:
        try:
            reply.check_upgrade()
            if traffic.closing:
                raise PoolError(Code.WORKER_UNAVAILABLE, f"{worker.config.node.id} is stopping.")
            call = await _read_call(worker, endpoint, request, reply)
            call.headers += offer_header(offered_in(request.headers))
            with reply.scope:
                await backend.infer(request.match_info["alias"], call, reply)
        except Exception as failure:
            error = as_pool_error(failure, given_request_id(request))
            reply.headers = header_lines({REFUSAL_HEADER: quote(codec.to_json(error.as_json()), safe=" ")})
            return await reply.fail(error)
        return await reply.relay(reply.server, worker.config.router.max_body_mb)


async def _read_call(worker: Worker, endpoint: Endpoint, request: web.Request, reply: Reply) -> Call:
    settings, headers = worker.config.router, request.headers
    key, priority = headers.get(KEY_HEADER, ""), int(_number(headers.get(PRIORITY_HEADER), 0))
    ticket = reply.admit(key, priority)
    call = Call(
        endpoint,
        await reply.read_body(settings.max_body_mb, settings.client_stall_timeout_s),
        engine_headers(request, endpoint, request_id(request)),
        key,
        priority,
        _number(headers.get(PATIENCE_HEADER), settings.queue_timeout_s),
        ticket,
        METERED_HEADER in headers,
        _line_in(headers.get(LINE_HEADER, "")) if endpoint is UPSTREAM or endpoint.upgrades else None,
    )
    if BACKGROUND_HEADER in headers:
        call.quiet_s = _number(headers[BACKGROUND_HEADER], 0)
    ticket.body = call
    return call


def _line_in(text: str) -> RequestLine:
    if not (found := re.fullmatch(r"([A-Z]{3,7}) (/[!-~]*)", text)):
        raise invalid(f"{LINE_HEADER} must hold a method and a path. Clients use /upstream on a router.")
    return RequestLine(found[1], found[2])


def _number(text: str | None, default: float) -> float:
    try:
        return number if text and math.isfinite(number := float(text)) else default
    except ValueError:
        return default
