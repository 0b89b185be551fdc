"""Makes the roles of a daemon, wires them together, and starts them in order."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial

from aiohttp import web

from poold.auth.renewal import Renewal
from poold.batch.routes import BatchRoutes
from poold.batch.service import BatchService
from poold.config.schema import Config, Role
from poold.daemon import topology
from poold.daemon.handover.predecessors import ForPredecessors
from poold.daemon.handover.successor import Successor, Switch
from poold.daemon.listeners import Listeners
from poold.daemon.monitoring import Monitoring
from poold.daemon.progress import report_progress
from poold.daemon.state import STORE_FILE, open_etcd
from poold.daemon.submitter import Submitter
from poold.domain.inference import Backend
from poold.manager.history.service import copy_from_leader
from poold.manager.leader import Leader
from poold.manager.manager import Manager
from poold.net.client.peers import Network
from poold.net.identity import HostIdentity
from poold.net.server.api import Api
from poold.net.tls import client_tls
from poold.router.router import Router
from poold.store.archive import Archive
from poold.store.base import Store
from poold.store.files import StateFiles
from poold.store.reserve import DiskReserve
from poold.store.responses.shelf import ResponseShelf
from poold.store.sqlite.store import SqliteStore
from poold.util.tasks import Tasks, cancel, within
from poold.util.threads import in_own_thread
from poold.wire import operations as ops
from poold.wire.operations import Operation, Peer, ReplyT, RequestT
from poold.worker.api.routes import add_proxy_routes, worker_api
from poold.worker.api.service import WorkerService
from poold.worker.link import ManagerLink
from poold.worker.worker import Worker

ARCHIVE_FILE = "history.db"
# How long a start or a stop waits for a manager that does not answer.
_MANAGER_TIMEOUT_S = 2
_FILL_RESERVE_EVERY_S = 10


class _LatePeer:
    """The worker starts before the manager, so its calls wait for that."""

    def __init__(self) -> None:
        self.peer: asyncio.Future[Peer] = asyncio.Future()

    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return await (await asyncio.shield(self.peer)).call(operation, request)


class Roles:
    def __init__(
        self,
        names: Collection[Role],
        environ: Mapping[str, str],
        listeners: Listeners,
        monitoring: Monitoring,
        on_failure: Callable[[BaseException], None],
        *,
        takes_over: bool,
    ) -> None:
        """If it `takes_over` from another daemon, the caller starts the listeners and resumes the scheduler."""
        self.router: Router | None = None
        self.manager: Manager | None = None
        self.worker: Worker | None = None
        self.urls: dict[Role, str] = {}
        self.switch = Switch()
        self.tasks = Tasks()
        """These end when the state folder is released."""
        self._names = names
        self._environ = environ
        self._listeners = listeners
        self._monitoring = monitoring
        self._on_failure = on_failure
        self._takes_over = takes_over
        self._local: dict[str, Backend] = {}
        self._link: ManagerLink | None = None
        self._worker_service: WorkerService | None = None
        self._lead = AsyncExitStack()
        self._batches: BatchService | None = None
        self._dispatching: Router | None = None
        """The router, or for a manager without that role one that does not listen, made for its first batch."""
        self._router_lock = asyncio.Lock()
        self._workers_manager = _LatePeer()
        self._may_run_batches = asyncio.Event()

    async def prepare(self, stack: AsyncExitStack, config: Config, restart: Callable[[], Awaitable[object]]) -> None:
        """The part of the start that needs no state folder."""
        self._config = config
        for role in self._names:
            self.urls[role] = await asyncio.to_thread(topology.url_of, role, config)
        self._reserve = DiskReserve(config.state_dir)
        self._files = StateFiles(self._reserve)
        stack.push_async_callback(self._files.close)
        self._network = Network(config.token, client_tls(config.tls, config.origin), HostIdentity.of(config))
        stack.push_async_callback(self._network.close)
        self._renewal = Renewal(config, self._network.identity, self._files, restart)

    async def start(self, stack: AsyncExitStack, own: Peer) -> None:
        """`own` serves the daemon's own operations."""
        config, self._stack = self._config, stack
        # The store comes first, so that a damaged one is refused before any engine is touched.
        store = await self._open_store(stack) if Role.MANAGER in self._names else None
        await self._fill_reserve()
        await self._renewal.load()
        if Role.WORKER in self._names:
            await self._start_worker(stack)
        self._manager_peer = manager = await self._start_manager(stack, store)
        self._workers_manager.peer.set_result(manager)
        stack.push_async_callback(self.tasks.close)
        self.tasks.every(_FILL_RESERVE_EVERY_S, self._fill_reserve)
        self.tasks.spawn(self._renewal.run(manager))
        self._link = link = ManagerLink(self.worker, manager) if self.worker else None
        self.submitter = submitter = Submitter(config, manager, link.joined if link else None)
        leads = self.manager and self.manager.leader
        # A manager elsewhere calls the worker back, and a predecessor holds that call until this daemon is ready.
        if link and (leads or not self._takes_over):
            await link.report_now(_MANAGER_TIMEOUT_S)
        if link:
            self._reporting = self.tasks.spawn(link.run())
        self.tasks.spawn(submitter.run())
        if self.manager and self.manager.leader:
            with suppress(TimeoutError):
                await within(submitter.accepted.wait(), _MANAGER_TIMEOUT_S)
        if Role.ROUTER in self._names:
            await self._start_router(stack, self.switch.wrap(Role.MANAGER, manager), own)
            if not config.has_joined:
                self.tasks.spawn(report_progress(config, manager, self.urls[Role.ROUTER], submitter.accepted))
        self._may_run_batches.set()

    def serve_predecessors(self, api: Api) -> None:
        """Add the routes through which a draining daemon reaches these roles."""
        api.mount(ops.MANAGER, ForPredecessors(self.switch.wrap(Role.MANAGER, self._manager_peer)), f"/{Role.MANAGER}")
        if self.worker and self._worker_service:
            api.mount(ops.WORKER, self.switch.wrap(Role.WORKER, self._worker_service), f"/{Role.WORKER}")
            traffic = self._listeners.traffic[Role.WORKER]
            add_proxy_routes(api, self.worker, self.worker.supervisor, traffic, routine=True)

    def reconfigure(self, config: Config) -> None:
        self._config = self.submitter.config = config
        for role in (self.worker, self.manager, self._dispatching):
            if role:
                role.reconfigure(config)

    async def release(self) -> None:
        """Stop all that only one daemon of a state folder may do. Requests are still relayed."""
        await self.end_batch_work()
        if self._dispatching:
            await self._dispatching.release()
        await self.switch.hold()
        await self.tasks.close()
        if self.worker:
            await self.worker.release()
        await self._lead.aclose()

    async def end_batch_work(self) -> None:
        """A stop or a restart does not wait for batch lines, since they are sent again."""
        self._may_run_batches.clear()
        if self._batches:
            await self._batches.stop()
        if self.worker:
            self.worker.supervisor.end_batch_work()

    def forward_to(self, successor: Successor) -> None:
        self.switch.forward_to(successor)
        if self.worker:
            self.worker.supervisor.hand_over(successor)

    async def drain_groups(self) -> None:
        """Wait for the requests that other hosts are running on engines of this one."""
        if self.worker and self._link and self.worker.followers:
            # Otherwise the manager would place the groups' replacements here.
            self.worker.take_no_work()
            await self._link.report_now(_MANAGER_TIMEOUT_S)
            await asyncio.gather(*(each.drain() for each in self.worker.followers))

    async def stop_engines(self) -> None:
        if self.worker and self._link:
            await cancel(self._reporting)
            await self.worker.halt()
            if self.manager is None or self._config.manager.etcd:
                # Tell the manager, so that it places the models elsewhere now and not after heartbeat_timeout_s.
                await self._link.report_now(_MANAGER_TIMEOUT_S)

    async def _fill_reserve(self) -> None:
        await in_own_thread(self._reserve.fill)

    async def _open_store(self, stack: AsyncExitStack) -> Store:
        path = self._config.state_dir / STORE_FILE
        store = open_etcd(self._config) if self._config.manager.etcd else SqliteStore(path, self._reserve)
        await store.open()
        for each in (stack, self._lead):
            each.push_async_callback(store.close)
        return store

    async def _start_worker(self, stack: AsyncExitStack) -> None:
        self.worker = worker = Worker(
            self._config, self._environ, self._files, self.urls[Role.WORKER], self._network, self._workers_manager
        )
        stack.push_async_callback(worker.close)
        if self._takes_over:
            # No engine may be put to sleep before the predecessors' requests have been counted.
            worker.supervisor.scheduler.stop()
        await worker.start()
        self._worker_service = service = WorkerService(worker)
        (responses := ResponseShelf(lambda: self._config)).serve(service)
        for each in (stack, self._lead):
            each.push_async_callback(responses.close)
        monitoring, traffic = self._monitoring, self._listeners.traffic[Role.WORKER]
        self._local[self._config.node.id] = backend = monitoring.watch_worker(worker)
        switched = self.switch.wrap(Role.WORKER, service)
        app = worker_api(
            worker, switched, traffic, monitoring.record, backend, monitoring.add_worker_routes, self._network.identity
        )
        await self._listen(stack, Role.WORKER, app)

    async def _start_manager(self, stack: AsyncExitStack, store: Store | None) -> Peer:
        if store is None:
            return self._network.managers(await asyncio.to_thread(topology.manager_urls, self._config, self._names))
        archive, url = Archive(self._config.state_dir / ARCHIVE_FILE), self.urls[Role.MANAGER]
        for each in (stack, self._lead):
            each.push_async_callback(archive.close)
        self.manager = manager = Manager(
            self._config, store, self._network, url, self._worker_at, archive, self._serve_batches
        )
        manager.events.restore(await archive.open())
        manager.events.listeners.append(archive.add)
        self._monitoring.watch_manager(manager, lambda: self._batches.families() if self._batches else ())
        running = asyncio.create_task(manager.run())
        for each in (stack, self._lead):
            each.push_async_callback(cancel, running)
        if self._config.manager.etcd:
            self.tasks.spawn(copy_from_leader(archive, manager, lambda: bool(manager.leader), lambda: self._config))
        else:
            led = self.tasks.spawn(manager.has_led.wait())
            await asyncio.wait([running, led], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                led.cancel()
                running.result()
        running.add_done_callback(self._fail_with)
        app = manager.api(self._monitoring.record, self._monitoring.add_routes, partial(self.switch.wrap, Role.MANAGER))
        await self._listen(stack, Role.MANAGER, app)
        return manager

    async def _start_router(self, stack: AsyncExitStack, manager: Peer, own: Peer) -> None:
        self.router = router = await self._new_router(manager)
        self._monitoring.watch_router(router.metrics)

        def add_routes(api: Api) -> None:
            BatchRoutes(router.keyring, manager, lambda: self._config.router).add_to(api)
            self._monitoring.add_router_routes(api)

        await self._listen(stack, Role.ROUTER, router.api(own, add_routes))

    async def _new_router(self, manager: Peer) -> Router:
        service = self._worker_service
        router = Router(
            self._config,
            manager,
            self._local,
            self._network,
            self._files,
            self._listeners.traffic[Role.ROUTER],
            self._monitoring.record,
            {self._config.node.id: self.switch.wrap(Role.WORKER, service)} if service else {},
        )
        await router.start()
        self._stack.push_async_callback(router.close)
        self._dispatching = router
        return router

    def _serve_batches(self, leader: Leader) -> None:
        assert self.manager
        self._batches = BatchService(leader, self.manager.events, lambda: self._config, self._router_for_batches)

    async def _router_for_batches(self) -> Router:
        await self._may_run_batches.wait()
        async with self._router_lock:
            return self._dispatching or await self._new_router(self._manager_peer)

    async def _listen(self, stack: AsyncExitStack, role: Role, app: web.Application) -> None:
        self._listeners.add(stack, role, app, None if role is Role.ROUTER else self._network.identity)
        # A predecessor accepts until this daemon is ready, so that no request is lost if this start fails.
        if not self._takes_over:
            await self._listeners.start(role)

    def _worker_at(self, worker_id: str, url: str) -> Peer:
        if self._worker_service and (worker_id, url) == (self._config.node.id, self.urls[Role.WORKER]):
            return self._worker_service
        return self._network.worker(url, worker_id)

    def _fail_with(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._on_failure(error)
