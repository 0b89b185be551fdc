"""Connects the roles of this process to its metrics, request log, traces and webhook."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any

from aiohttp import web

import poold
from poold.config.schema import Config
from poold.dashboard.routes import add_dashboard
from poold.domain.admission import Admission
from poold.domain.errors import StartupError
from poold.domain.events import AuditSink
from poold.domain.inference import Backend
from poold.manager.manager import Manager
from poold.manager.metrics import pool_families
from poold.net.server.api import Api
from poold.router.metrics import RouterMetrics
from poold.telemetry import metrics
from poold.telemetry.logs import log_request
from poold.telemetry.webhook import Webhook
from poold.util.tasks import Tasks
from poold.wire.access.roles import Permission
from poold.worker.api.metrics import WorkerMetrics
from poold.worker.worker import Worker

if TYPE_CHECKING:
    from poold.telemetry.traces import Tracing


class Monitoring:
    def __init__(self, config: Callable[[], Config], audit: AuditSink, admission: Admission) -> None:
        """Raises `StartupError`."""
        self._admission = admission
        self._router: RouterMetrics | None = None
        self._worker: WorkerMetrics | None = None
        self._manager: Callable[[], Awaitable[list[metrics.Family]]] | None = None
        self._config = config
        self._audit = audit
        self._tracing = _tracing(config())
        self._webhook = Webhook(lambda: config().webhook)
        self._tasks = Tasks()
        self._scraping = asyncio.Lock()

    def record(self, entry: dict[str, Any]) -> None:
        """Takes the audit entry of every call."""
        if self._tracing and (trace_id := self._tracing.describe(entry)):
            entry["trace_id"] = trace_id
        log_request(self._config().log, entry)
        self._audit(entry)

    def watch_worker(self, worker: Worker) -> Backend:
        """Returns the backend through which requests reach this worker."""
        self._worker = WorkerMetrics(worker)
        return self._tracing.around(worker.supervisor) if self._tracing else worker.supervisor

    def watch_router(self, router: RouterMetrics) -> None:
        self._router = router

    def watch_manager(self, manager: Manager, of_batches: Callable[[], Iterable[metrics.Family]]) -> None:
        async def families() -> list[metrics.Family]:
            of_pool = await pool_families(manager)
            return [*of_pool, *self._webhook.families(), *(of_batches() if manager.leader else ())]

        self._manager = families
        manager.events.listeners.append(self._webhook.offer)
        self._tasks.spawn(self._webhook.run())

    def add_routes(self, api: Api) -> None:
        """Every listener gives the metrics of all roles in the process, so that a host needs one scrape."""
        api.add("GET", "/metrics", _page(lambda _: self._scrape()), Permission.READ_METRICS, routine=True)
        if self._tracing:
            self._tracing.watch(api.app)

    def add_router_routes(self, api: Api) -> None:
        self.add_routes(api)
        add_dashboard(api)

    def add_worker_routes(self, api: Api) -> None:
        worker = self._worker
        assert worker

        async def of_engine(request: web.Request) -> bytes:
            return (await worker.of_engine(request.match_info["alias"])).encode()

        self.add_routes(api)
        api.add("GET", "/metrics/engines", _page(lambda _: worker.of_engines()), Permission.READ_METRICS, routine=True)
        api.add("GET", "/instances/{alias:.+}/metrics", _page(of_engine), Permission.READ_METRICS, routine=True)

    async def close(self) -> None:
        await self._tasks.close()
        if self._tracing:
            await self._tracing.close()

    async def _scrape(self) -> bytes:
        # One scrape at a time, so that its clients cannot use up the shared threads.
        async with self._scraping:
            about = self._config().node.id, poold.__version__
            families = [metrics.gauge("poold_info", "This daemon.", ("node", "version"), {about: 1})]
            families.append(metrics.gauge("poold_tasks", "Its asyncio tasks.", (), {(): len(asyncio.all_tasks())}))
            held: dict[metrics.Labels, float] = {(): self._admission.used}
            families.append(metrics.gauge("poold_held_bytes", "What counts against max_queued_mb.", (), held))
            for role in (self._router, self._worker):
                families += role.families() if role else ()
            families += await self._manager() if self._manager else ()
            return await asyncio.to_thread(metrics.render, families)


def _page(make: Callable[[web.Request], Awaitable[bytes]]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=await make(request), headers={"Content-Type": metrics.CONTENT_TYPE})

    return serve


def _tracing(config: Config) -> "Tracing | None":
    if config.tracing.endpoint is None:
        return None
    try:
        from poold.telemetry.traces import Tracing
    except ImportError as error:
        fix = "Install opentelemetry-sdk and opentelemetry-exporter-otlp-proto-http (the extra 'tracing'), or remove it"
        raise StartupError(f"{config.origin}: tracing.endpoint needs the module {error.name}. {fix}.") from None
    return Tracing(config.tracing, config.node.id)
