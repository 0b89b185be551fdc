"""Wires the roles together, and starts and stops them in order."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Collection, Mapping
from contextlib import AsyncExitStack, suppress
from enum import Enum, auto

from aiohttp import web

from poold.config.schema import Config, Role
from poold.daemon import topology
from poold.daemon.control import control_socket
from poold.daemon.monitoring import Monitoring
from poold.daemon.progress import report_progress
from poold.daemon.reloader import ReloadContext, Reloader
from poold.daemon.restart import InheritedSocket, inherited_sockets, keep_open
from poold.daemon.state_lock import state_lock
from poold.daemon.submitter import Submitter
from poold.daemon.systemd import Notifier, at_addresses, held_sockets
from poold.domain.errors import PoolError, StartupError, invalid
from poold.domain.inference import Backend
from poold.domain.wire import operations as ops
from poold.domain.wire.messages import Done, Nothing
from poold.domain.wire.operations import Peer
from poold.manager.manager import Manager
from poold.net.client.peers import Network
from poold.net.server.api import Api
from poold.net.server.listener import Listener, bind
from poold.net.server.reply import OpenReplies
from poold.net.tls import Certificate, client_tls, load_certificate, server_tls
from poold.router.router import Router
from poold.store.base import Store
from poold.store.etcd.store import EtcdStore
from poold.store.files import StateFiles
from poold.store.sqlite.store import SqliteStore
from poold.telemetry.audit import AuditLog
from poold.telemetry.logs import set_style
from poold.util.tasks import Tasks, cancel, within
from poold.worker.api.routes import worker_api
from poold.worker.api.service import WorkerService
from poold.worker.link import ManagerLink
from poold.worker.worker import Worker

log = logging.getLogger(__name__)

STORE_FILE = "poold.db"
# How long a start or a stop waits for a manager that does not answer.
_MANAGER_TIMEOUT_S = 2
# A worker waits longer than a router, so that the router notices a stalled client first.
_STALL_FACTORS = {Role.ROUTER: 1, Role.WORKER: 3}
# The time for closing the store and the files, after the drain and the engines' stop.
_CLOSING_S = 30


class StopMode(Enum):
    WITH_ENGINES = auto()
    LEAVING_ENGINES = auto()
    TO_RESTART = auto()
    """The engines stay up, and the sockets open."""


class Daemon:
    def __init__(
        self,
        config: Config,
        roles: Collection[Role],
        environ: Mapping[str, str],
        read_config: Callable[[], Config] | None = None,
        role_option: str | None = None,
    ) -> None:
        """A reload calls `read_config`, which is None if there is no config file.

        `role_option` is the text of --role. After a restart, the roles are chosen from it and the new config.
        """
        self.config = config
        self.roles = [role for role in Role if role in roles]
        self.ready = asyncio.Event()
        self.router: Router | None = None
        self.manager: Manager | None = None
        self.worker: Worker | None = None
        self._environ = environ
        self._read_config = read_config
        self._role_option = role_option or ",".join(self.roles)
        self._notifier = Notifier(environ)
        self._stop: asyncio.Future[StopMode] = asyncio.get_running_loop().create_future()
        self._stop_now = asyncio.Event()
        self._stop_mode = StopMode.WITH_ENGINES
        self.kept: tuple[InheritedSocket, ...] = ()
        """After `run`, the sockets that the next poold inherits in a restart."""
        self._files = StateFiles()
        self._audit = AuditLog(config.state_dir / "audit.jsonl", config.audit)
        self._monitoring = Monitoring(lambda: self.config, self._audit.record)
        self._local: dict[str, Backend] = {}
        self._tasks = Tasks()
        self._sockets: dict[Role, socket.socket] = {}
        self._listeners: dict[Role, Listener] = {}
        self._urls: dict[Role, str] = {}
        self._link: ManagerLink | None = None
        self._worker_service: WorkerService | None = None
        stall_s = config.router.client_stall_timeout_s
        self._traffic = {role: OpenReplies(factor * stall_s) for role, factor in _STALL_FACTORS.items()}

    def stop(self, how: StopMode) -> None:
        """A second call ends the wait for requests in flight."""
        if not self._stop.done() or self._stop_mode is StopMode.TO_RESTART:
            self._stop_mode = how
        if self._stop.done():
            self._stop_now.set()
        else:
            self._stop.set_result(how)

    def reload(self) -> None:
        """The outcome goes to the log."""

        async def once_ready() -> None:
            await self.ready.wait()
            with suppress(PoolError):
                await self._reloader.reload(Nothing())

        if not self._stop.done():
            self._tasks.spawn(once_ready())

    async def run(self) -> None:
        """Serve until `stop`. Raises `StartupError`, and then leaves any engines as they are."""
        async with AsyncExitStack() as stack:
            stack.push_async_callback(cancel, asyncio.create_task(self._notifier.feed_watchdog()))
            await self._start(stack)
            self.ready.set()
            if await self._stop is StopMode.TO_RESTART:
                self.kept = tuple(
                    keep_open(role, sock, self.config, from_systemd=role in self._held_at)
                    for role, sock in self._sockets.items()
                )
            await self._shut_down()
        if self._stop_mode is not StopMode.TO_RESTART:
            self.kept = ()

    async def _start(self, stack: AsyncExitStack) -> None:
        held = stack.enter_context(held_sockets(self._environ, self.config, self.roles))
        held |= inherited_sockets(self._environ, self.config, from_systemd=True)
        self._held_at: dict[Role, tuple[str, int]] = {role: sock.getsockname()[:2] for role, sock in held.items()}
        self.config = config = at_addresses(self.config, self._held_at)
        held |= inherited_sockets(self._environ, config, from_systemd=False)
        topology.check_closed(config, self.roles)
        topology.check_ports_differ(config, self.roles)
        self._certificate = Certificate(tls) if (tls := server_tls(config)) else None
        stack.enter_context(state_lock(config))
        for role in self.roles:
            self._sockets[role] = held.get(role) or stack.enter_context(bind(config, role))
            self._urls[role] = await asyncio.to_thread(topology.url_of, role, config)
        stack.push_async_callback(self._files.close)
        stack.push_async_callback(self._audit.close)
        stack.push_async_callback(self._monitoring.close)
        self._network = Network(config.token, client_tls(config.tls, config.origin))
        stack.push_async_callback(self._network.close)

        # The store comes first, so that a damaged one is refused before any engine is touched.
        store = await self._open_store(stack) if Role.MANAGER in self.roles else None
        if Role.WORKER in self.roles:
            await self._start_worker(stack)
        manager = await self._start_manager(stack, store)
        stack.push_async_callback(self._tasks.close)
        self._link = link = ManagerLink(self.worker, manager) if self.worker else None
        self._submitter = submitter = Submitter(config, manager, link.joined if link else None, self.roles)
        self._reloader = Reloader(
            ReloadContext(
                config=config,
                roles=self.roles,
                read_config=self._config_now,
                adopt=self._apply_config,
                submitter=submitter,
                notifier=self._notifier,
                tasks=self._tasks,
            )
        )
        if link:
            await link.report_now(_MANAGER_TIMEOUT_S)
            self._reporting = self._tasks.spawn(link.run())
        self._tasks.spawn(submitter.run())
        if self.manager and self.manager.leader:
            with suppress(TimeoutError):
                await within(submitter.accepted.wait(), _MANAGER_TIMEOUT_S)
        if Role.ROUTER in self.roles:
            await self._start_router(stack, manager)
            self._tasks.spawn(report_progress(config, manager, self._urls[Role.ROUTER], submitter.accepted))
        await self._open_control(stack)
        serving = ", ".join(f"{role} at {url}" for role, url in self._urls.items())
        log.info("poold is up: %s.", serving)
        self._notifier.ready(serving)

    async def _open_control(self, stack: AsyncExitStack) -> None:
        try:
            sock = stack.enter_context(control_socket(self.config.state_dir))
        except OSError as error:
            log.warning("No socket can be made in %s (%s), so reload with SIGHUP.", self.config.state_dir, error)
            return
        api = Api("daemon", self._audit.record)
        api.mount(ops.DAEMON, self._reloader, None)
        restarter = ops.Service()
        restarter.on(ops.RESTART_DAEMON, self._restart)
        api.mount([ops.RESTART_DAEMON], restarter, None)
        listener = Listener(api.finish(), sock, None)
        await listener.start()
        stack.push_async_callback(listener.close)

    async def _restart(self, _: Nothing) -> Done:
        """Refuses to restart if the next poold would reject the config."""
        try:
            config = await asyncio.to_thread(self._config_now) if self._read_config else self.config
            await asyncio.to_thread(topology.check_startable, self._role_option, config)
        except StartupError as error:
            raise invalid(f"{error} poold was not restarted.") from None
        if self._stop.done():
            raise invalid("poold is stopping.")
        self.stop(StopMode.TO_RESTART)
        return Done(message=f"{self.config.node.id} is restarting.")

    def _config_now(self) -> Config:
        if self._stop.done():
            raise StartupError("poold is stopping.")
        if self._read_config is None:
            raise StartupError("This poold was started without a config file. Restart it with --config.")
        return at_addresses(self._read_config(), self._held_at)

    def _apply_config(self, config: Config, tls: ssl.SSLContext | None) -> None:
        self.config = self._submitter.config = config
        self._audit.config = config.audit
        set_style(config.log)
        if self._certificate and tls:
            self._certificate.latest = tls
        for role, traffic in self._traffic.items():
            traffic.stall_timeout_s = _STALL_FACTORS[role] * config.router.client_stall_timeout_s
        for part in (self.worker, self.manager, self.router):
            if part:
                part.reconfigure(config)

    async def _open_store(self, stack: AsyncExitStack) -> Store:
        store = open_etcd(self.config) if self.config.manager.etcd else SqliteStore(self.config.state_dir / STORE_FILE)
        await store.open()
        stack.push_async_callback(store.close)
        return store

    async def _start_worker(self, stack: AsyncExitStack) -> None:
        self.worker = worker = Worker(self.config, self._environ, self._files, self._urls[Role.WORKER])
        stack.push_async_callback(worker.close)
        await worker.start()
        self._worker_service = service = WorkerService(worker)
        monitoring, traffic = self._monitoring, self._traffic[Role.WORKER]
        self._local[self.config.node.id] = backend = monitoring.watch_worker(worker)
        app = worker_api(worker, service, traffic, monitoring.record, backend, monitoring.add_worker_routes)
        await self._listen(stack, Role.WORKER, app)

    async def _start_manager(self, stack: AsyncExitStack, store: Store | None) -> Peer:
        if store is None:
            return self._network.managers(await asyncio.to_thread(topology.manager_urls, self.config, self.roles))
        self.manager = manager = Manager(self.config, store, self._network, self._urls[Role.MANAGER], self._worker_at)
        self._monitoring.watch_manager(manager)
        running = asyncio.create_task(manager.run())
        stack.push_async_callback(cancel, running)
        running.add_done_callback(self._fail_with)
        if not self.config.manager.etcd:
            led = self._tasks.spawn(manager.has_led.wait())
            await asyncio.wait([running, led], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                led.cancel()
                await self._stop
        await self._listen(stack, Role.MANAGER, manager.api(self._monitoring.record, self._monitoring.add_routes))
        return manager

    async def _start_router(self, stack: AsyncExitStack, manager: Peer) -> None:
        self.router = router = Router(
            self.config,
            manager,
            self._local,
            self._network,
            self._files,
            self._traffic[Role.ROUTER],
            self._monitoring.record,
        )
        self._monitoring.router = router.metrics
        await router.start()
        stack.push_async_callback(router.close)
        await self._listen(stack, Role.ROUTER, router.api(self._reloader, self._monitoring.add_router_routes))

    async def _listen(self, stack: AsyncExitStack, role: Role, app: web.Application) -> None:
        tls = self._certificate.listening if self._certificate else None
        self._listeners[role] = listener = Listener(app, self._sockets[role], tls)
        await listener.start()
        stack.push_async_callback(listener.close)

    def _worker_at(self, worker_id: str, url: str) -> Peer:
        if self._worker_service and (worker_id, url) == (self.config.node.id, self._urls[Role.WORKER]):
            return self._worker_service
        return self._network.worker(url)

    def _fail_with(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._stop.done():
            self._stop.set_exception(error)

    async def _shut_down(self) -> None:
        engines = "stop" if self._stop_mode is StopMode.WITH_ENGINES else "stay up for the next poold"
        log.info("Stopping once the requests in flight have finished. The engines %s.", engines)
        serving = [role for role in self._traffic if role in self._listeners]
        for role in serving:
            self._listeners[role].stop_accepting()
        timeout_s = self.config.node.drain_timeout_s
        # To systemd, a restart in place is a reload: the process stays, and says that it is ready again.
        announce = self._notifier.reloading if self._stop_mode is StopMode.TO_RESTART else self._notifier.stopping
        announce(timeout_s + self.config.worker.stop_timeout_s + _CLOSING_S)
        await asyncio.gather(*(self._drain(role, timeout_s) for role in serving))
        for role in serving:
            await self._listeners[role].close()
        if self.worker and self._link and self._stop_mode is StopMode.WITH_ENGINES:
            await cancel(self._reporting)
            await self.worker.halt()
            if self.manager is None or self.config.manager.etcd:
                # Tell the manager, so that it places the models elsewhere now and not after heartbeat_timeout_s.
                await self._link.report_now(_MANAGER_TIMEOUT_S)

    async def _drain(self, role: Role, timeout_s: float) -> None:
        """If another poold follows, a client on a keep-alive connection gets time to be told to reconnect."""
        is_followed = self._stop_mode is not StopMode.WITH_ENGINES or role in self._held_at
        await self._traffic[role].drain(
            timeout_s, self._stop_now, lambda: is_followed and self._listeners[role].has_clients()
        )


def open_etcd(config: Config) -> EtcdStore:
    settings, tls = config.manager, client_tls(config.tls, config.origin)
    if tls and config.tls.cert:
        # An etcd that is given an authority asks every client for a certificate.
        load_certificate(tls, config)
    return EtcdStore(
        settings.etcd,
        prefix=settings.etcd_prefix,
        ssl=tls,
        user=settings.etcd_user,
        password=settings.etcd_password,
    )
