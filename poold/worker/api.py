"""The worker's listener: its operations, and /proxy, through which routers on other hosts reach engines."""

import math
from functools import partial

from aiohttp import web

from poold.config.schema import Role
from poold.domain import operations as ops
from poold.domain.endpoints import ENDPOINTS, Endpoint
from poold.domain.inference import Backend, Call
from poold.net.api import Api, MoreRoutes, Record, as_pool_error
from poold.net.guard import cluster_guard
from poold.net.peers import KEY_HEADER, PATIENCE_HEADER, PRIORITY_HEADER
from poold.net.relay import SLOT_HEADER
from poold.net.reply import Reply, Traffic
from poold.net.requests import engine_headers, given_request_id, read_body, request_id
from poold.worker.service import WorkerService
from poold.worker.worker import Worker


def worker_api(
    worker: Worker, service: WorkerService, traffic: Traffic, record: Record, backend: Backend, more: MoreRoutes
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
    """Tells a router how the wait goes, so that it can withdraw a request that has no slot yet."""

    def queued(self) -> None:
        if KEY_HEADER in self._request.headers:
            self.inform(SLOT_HEADER, "queued")

    def admitted(self, queue_s: float, wake_s: float) -> None:
        if KEY_HEADER in self._request.headers:
            self.inform(SLOT_HEADER, f"{queue_s:.4f} {wake_s:.4f}")


async def _proxy(
    worker: Worker, backend: Backend, traffic: Traffic, endpoint: Endpoint, request: web.Request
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
