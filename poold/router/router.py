"""The router role: its parts, and its listener."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from aiohttp import web
from attrs import evolve

from poold.auth.keyring import JoinedKeyring, Keyring
from poold.config.schema import Config, Role
from poold.domain.endpoints import REALTIME, UPSTREAM, UPSTREAM_SOCKET
from poold.domain.events import AuditSink
from poold.domain.inference import Backend
from poold.net.client.peers import Network
from poold.net.server.api import Api, MoreRoutes, json_reply
from poold.net.server.reply import OpenReplies
from poold.net.server.socket_reply import wants_socket
from poold.protocols.registry import ENDPOINTS
from poold.router.account.own import OwnRoutes
from poold.router.account.sign_in import SignInRoutes
from poold.router.allowances.leases import Leases
from poold.router.api.cards import ModelRoutes
from poold.router.api.cors import Cors
from poold.router.api.dashboard import DashboardService
from poold.router.api.inference import InferenceRoutes
from poold.router.api.ollama import OllamaRoutes
from poold.router.api.openapi import describe
from poold.router.api.responses import ResponseRoutes
from poold.router.api.sockets import SocketRoutes
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.backends import Backends, LocalWorker
from poold.router.dispatch.request import BATCH_CLIENT
from poold.router.metrics import RouterMetrics
from poold.router.outbox import RequestOutbox
from poold.router.pipeline import Pipeline
from poold.router.stages.base import Context
from poold.router.table import RouteFollower, RouteTable
from poold.router.usage import UsageMeter
from poold.store.files import StateFiles
from poold.util.tasks import Tasks
from poold.wire import operations as ops
from poold.wire.access.roles import Permission
from poold.wire.access.usage import UsagePageQuery, UsageQuery
from poold.wire.operations import Operation, Peer, ReplyT, RequestT
from poold.wire.views import PoolQuery, PoolUpdate

# Clients of other gateways have base URLs without /v1.
_WITHOUT_V1 = ("/chat/completions", "/completions", "/embeddings", "/responses", "/models", "/models/{alias:.+}")
_FOR_PAGES = ("/v1/", "/upstream/", "/api/", *_WITHOUT_V1, *(endpoint.path for endpoint in ENDPOINTS))


class Router:
    def __init__(
        self,
        config: Config,
        manager: Peer,
        local: Mapping[str, Backend],
        network: Network,
        files: StateFiles,
        traffic: OpenReplies,
        record: AuditSink,
        services: Mapping[str, Peer],
    ) -> None:
        """`local` and `services` hold the worker of this process, if there is one."""
        self.config = config
        self.table = RouteTable()
        self.follower = RouteFollower(self.table, manager, files, config.state_dir / "routes.json")
        self._manager = manager
        self._record = record
        self._tasks = Tasks()
        self._saving = Tasks()
        self._released = False
        self._description: asyncio.Task[dict[str, Any]] | None = None
        self.keyring = (JoinedKeyring if config.has_joined else Keyring)(config, self.table)
        # Daemons on one host share their id by default.
        self._leases = Leases(f"{config.node.id} {config.state_dir}", lambda: self.table.policy)
        self._meter = UsageMeter(
            config.node.id,
            manager,
            files,
            config.state_dir / "usage.json",
            self._leases,
            lambda: self._accounting.running(),
            self._saving,
        )
        workers = {name: LocalWorker(backend, services[name]) for name, backend in local.items()}
        self._backends = backends = Backends(
            self.table, workers, network, lambda: self.config.router.probe_timeout_s, self._tasks
        )
        self.metrics = RouterMetrics(self.table, backends.loads)
        context = Context(
            config=lambda: self.config.router,
            table=self.table,
            leases=self._leases,
            backends=backends,
            manager=manager,
            tasks=self._tasks,
            stores_responses=lambda: self.config.responses.keep_days > 0,
        )
        self._outbox = RequestOutbox(manager, files, config.state_dir / "requests.d")
        self._sides = context.sides
        self._accounting: Accounting = Accounting(
            self._meter.count, self._record_inference, backends, self._tasks, context.now, self._outbox.add
        )
        self.pipeline = Pipeline(context, self._accounting)
        self._responses = ResponseRoutes(context, self.keyring.identify, self.pipeline, self._accounting, traffic)
        self._inference = InferenceRoutes(
            context.config, self.keyring, self.pipeline, self._accounting, traffic, self.table, self._responses.start
        )
        self._sockets = SocketRoutes(context.config, self.keyring, self.pipeline, self._accounting, traffic, self.table)
        self._cors = Cors(lambda: self.config.router.cors_origins, _FOR_PAGES)
        self._ollama = OllamaRoutes(self._inference, self.keyring.identify, self.table, traffic)

    async def start(self) -> None:
        await self.follower.load()
        await self._meter.load()
        await self.follower.sync()
        await self._meter.flush_in_time()
        self._tasks.spawn(self.follower.follow())
        self._saving.spawn(self.follower.keep_saved())
        self._saving.spawn(self._meter.report())
        self._tasks.spawn(self.metrics.keep_history())
        self._outbox.start()

    async def release(self) -> None:
        """Leave the state files to the next poold. Requests are still served and counted."""
        self._released = True
        await self._saving.close()
        await self.follower.save()
        await self._meter.release()
        self._saving.spawn(self._meter.flush())

    async def close(self) -> None:
        await self._tasks.close()
        await self._saving.close()
        await asyncio.gather(self._meter.close(), self._outbox.close())
        if not self._released:
            await self.follower.save()
        self._backends.close()

    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Pass an admin operation to the manager, and bring this router's usage and routes up to date around it."""
        if isinstance(request, PoolQuery):
            return cast(ReplyT, await self._pool_update(request))
        shows_spending = operation in (ops.LIST_KEYS, ops.LIST_TEAMS, ops.LIST_PEOPLE) and self.table.policy.quotas
        if shows_spending or (
            isinstance(request, UsageQuery) and not (isinstance(request, UsagePageQuery) and request.cursor)
        ):
            await self._meter.flush_in_time()
        if operation in (ops.LIST_REQUESTS, ops.GET_REPORT):
            await self._outbox.flush()
        if operation in (ops.GET_CANARY, ops.CANARY_PAIRS):
            await self._sides.report()
        reply = await self._manager.call(operation, request)
        if operation.method != "GET":
            await self.follower.sync()
        if operation in (ops.CHANGE_KEY, ops.PUT_TEAM):
            await self._meter.flush_in_time()
        return reply

    def reconfigure(self, config: Config) -> None:
        self.config = config
        self.keyring.reconfigure(config)

    def api(self, daemon: Peer, more: MoreRoutes | None = None) -> web.Application:
        api = Api(Role.ROUTER, self._record, self.keyring.admit)
        models = ModelRoutes(lambda: self.config.router, self.keyring.identify, self.table)
        own = OwnRoutes(lambda: self.config.router, self.keyring, self.table, self._leases, self)
        for endpoint in ENDPOINTS:
            for path in _spellings(endpoint.path):
                api.add_relayed(path, partial(self._inference.handler_for, endpoint))
                self._cors.add_preflight(api, path)
        self._ollama.add_to(api, self._cors)
        api.add_unguarded("GET", REALTIME.path, partial(self._sockets.handle, REALTIME))
        api.add_unguarded("*", UPSTREAM.path + r"/{rest:[\s\S]*}", self._upstream)
        for listed, handler in (
            ("/v1/models", models.list_models),
            ("/v1/models/{alias:.+}", models.get_model),
            ("/v1" + ops.OWN_USAGE.path, own.usage),
        ):
            for path in _spellings(listed):
                api.add("GET", path, handler, Permission.USE)
                self._cors.add_preflight(api, path)
        own.add_to(api)
        SignInRoutes(lambda: self.config.router, self.table, self).add_to(api)
        self._responses.add_to(api, self._cors)
        api.add("GET", "/openapi.json", self._describe, Permission.NONE)
        api.add_health()
        api.mount(ops.ADMIN, self, "/admin")
        api.mount(ops.DAEMON, daemon, "/admin")
        api.mount(ops.ROUTER, DashboardService(self.metrics), "/admin")
        api.add("GET", "/admin/history", self._history, Permission.READ, routine=True)
        if more:
            more(api)
        api.app.on_response_prepare.append(self._cors.add_headers)
        return api.finish()

    def _record_inference(self, entry: dict[str, Any]) -> None:
        # A batch line's times would pass for what clients wait. Batches have metrics of their own.
        if entry["client"] != BATCH_CLIENT:
            self.metrics.count(entry)
        self._record(entry)

    async def _pool_update(self, query: PoolQuery) -> PoolUpdate:
        """A router learns from its requests that a worker is gone, long before the manager misses its heartbeats."""
        suspects = ",".join(name for name in self._backends.ejected if name in self.table.workers)
        update = await self._manager.call(ops.GET_POOL, evolve(query, suspects=suspects))
        return evolve(update, unreachable=self._backends.silent() | update.unreachable)

    async def _history(self, _: web.Request) -> web.Response:
        return json_reply(self.metrics.history())

    async def _describe(self, _: web.Request) -> web.Response:
        self._description = self._description or self._tasks.spawn(asyncio.to_thread(describe, self.config))
        return json_reply(await asyncio.shield(self._description))

    async def _upstream(self, request: web.Request) -> web.StreamResponse:
        if wants_socket(request):
            return await self._sockets.handle(UPSTREAM_SOCKET, request)
        # A browser sends no key with its preflight.
        is_preflight = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        if is_preflight and self._cors.allows(request):
            return await self._cors.preflight(request, "GET, POST, PUT, PATCH, DELETE")
        return await self._inference.handle(UPSTREAM, request)


def _spellings(path: str) -> tuple[str, ...]:
    return (path, short) if (short := path.removeprefix("/v1")) in _WITHOUT_V1 else (path,)
