"""The worker's listener: its operations, and /proxy, through which routers on other hosts reach engines."""

import math
from functools import partial

from aiohttp import web

from poold.config.schema import Role
from poold.domain.endpoints import ENDPOINTS, Endpoint
from poold.domain.errors import as_pool_error
from poold.domain.events import AuditSink
from poold.domain.inference import Backend, Call
from poold.domain.wire import operations as ops
from poold.net.headers import KEY_HEADER, PATIENCE_HEADER, PRIORITY_HEADER, SLOT_HEADER
from poold.net.server.api import Api, MoreRoutes
from poold.net.server.guard import cluster_guard
from poold.net.server.reply import OpenReplies, Reply
from poold.net.server.requests import engine_headers, given_request_id, read_body, request_id
from poold.worker.api.service import WorkerService
from poold.worker.worker import Worker


def worker_api(
    worker: Worker, service: WorkerService, traffic: OpenReplies, record: AuditSink, backend: Backend, more: MoreRoutes
) -> web.Application:
    config = worker.config
    guard = cluster_guard(config.token, config.address_of(Role.WORKER)[0])
    api = Api(Role.WORKER, record)
    api.mount([ops.WORKER_HEALTH], service, None)
    api.mount([operation for operation in ops.WORKER if operation is not ops.WORKER_HEALTH], service, guard)
    for endpoint in ENDPOINTS:
        api.add("POST", "/proxy/{alias}" + endpoint.path, partial(_proxy, worker, backend, traffic, endpoint), guard)
    more(api, guard)
    return api.finish()


class _ProxyReply(Reply):
    """Tells a router when a request is queued and admitted, so that the router can withdraw it while it waits."""

    def queued(self) -> None:
        if KEY_HEADER in self._request.headers:
            self.inform(SLOT_HEADER, "queued")

    def admitted(self, queue_s: float, wake_s: float) -> None:
        if KEY_HEADER in self._request.headers:
            self.inform(SLOT_HEADER, f"{queue_s:.4f} {wake_s:.4f}")


async def _proxy(
    worker: Worker, backend: Backend, traffic: OpenReplies, endpoint: Endpoint, request: web.Request
) -> web.StreamResponse:
    settings, headers = worker.config.router, request.headers
    reply = _ProxyReply(request, endpoint.dialect, traffic)
    with reply:
        try:
            call = Call(
                endpoint,
                await read_body(request, settings.max_body_mb, settings.client_stall_timeout_s),
                engine_headers(request, endpoint, request_id(request)),
                headers.get(KEY_HEADER, ""),
                int(_number(headers.get(PRIORITY_HEADER), 0)),
                _number(headers.get(PATIENCE_HEADER), settings.queue_timeout_s),
            )
            answer = await reply.attempt(backend.infer(request.match_info["alias"], call, reply))
        except Exception as error:
            return await reply.fail(as_pool_error(error, given_request_id(request)))
        return await reply.send(answer)


def _number(text: str | None, default: float) -> float:
    try:
        return number if text and math.isfinite(number := float(text)) else default
    except ValueError:
        return default
