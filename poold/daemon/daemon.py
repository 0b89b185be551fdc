"""A daemon's life: its start, its reloads, its handover to a successor and its stop."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from enum import Enum, auto

from attrs import frozen

from poold.config.schema import Config, Role
from poold.daemon import topology
from poold.daemon.control import control_socket
from poold.daemon.handover.channel import Channel, HandoverFailed, HandoverStep
from poold.daemon.handover.predecessors import Predecessors, announce_draining
from poold.daemon.handover.sockets import InheritedSocket
from poold.daemon.handover.successor import Successor
from poold.daemon.listeners import Listeners
from poold.daemon.monitoring import Monitoring
from poold.daemon.reloader import ReloadContext, Reloader
from poold.daemon.roles import Roles
from poold.daemon.state import state_lock
from poold.daemon.systemd import Notifier, at_addresses
from poold.domain.errors import PoolError, StartupError, invalid
from poold.manager.manager import Manager
from poold.net.server.api import Api
from poold.net.server.guard import ClusterGate
from poold.net.tls import Certificate, server_tls
from poold.router.router import Router
from poold.telemetry.audit import AuditLog
from poold.telemetry.logs import set_style
from poold.util.tasks import cancel, first_of, set_within
from poold.util.units import plural
from poold.wire import operations as ops
from poold.wire.daemons import HeldLeases
from poold.wire.messages import Done, Nothing, ReloadReply
from poold.wire.operations import Peer
from poold.wire.verification import VerifyReport, VerifyRequest
from poold.worker.verify.trial import verify
from poold.worker.worker import Worker

log = logging.getLogger(__name__)

# The time for closing the store and the files, after the drain and the engines' stop.
_CLOSING_S = 30


class StopMode(Enum):
    WITH_ENGINES = auto()
    LEAVING_ENGINES = auto()


@frozen(kw_only=True)
class Lineage:
    """A daemon's place in a series of restarts."""

    restart: Callable[[], Awaitable[None]]
    """Starts a successor, and has this daemon `hand_over` to it."""
    predecessor: Channel | None = None
    sockets: tuple[InheritedSocket, ...] = ()
    notify: Callable[[bytes], None] | None = None
    pid: int | None = None
    """The process to signal, if it is not this one."""


class Daemon:
    def __init__(
        self,
        config: Config,
        roles: Collection[Role],
        environ: Mapping[str, str],
        read_config: Callable[[], Config] | None,
        role_option: str,
        lineage: Lineage,
    ) -> None:
        """A reload calls `read_config`, which is None if there is no config file.

        `role_option` is the text of --role. After a restart, the roles are chosen from it and the new config.
        """
        self.config = config
        self.roles = [role for role in Role if role in roles]
        self.ready = asyncio.Event()
        self._environ = environ
        self._read_config = read_config
        self._role_option = role_option
        self._lineage = lineage
        self._notifier = Notifier(environ, self._lineage.notify)
        self._stop: asyncio.Future[StopMode | None] = asyncio.get_running_loop().create_future()
        """None after a handover."""
        self._stop_now = asyncio.Event()
        self.has_released = False
        """The state folder has been left to a successor."""
        self._audit = AuditLog(config.state_dir / "audit.jsonl", config.audit)
        self._listeners = Listeners(config)
        self._monitoring = Monitoring(lambda: self.config, self._audit.record, self._listeners.admission)
        takes_over = self._lineage.predecessor is not None
        self._running = Roles(self.roles, environ, self._listeners, self._monitoring, self._fail, takes_over=takes_over)
        self._predecessors = Predecessors(config.state_dir, self._hold_leases)
        self._lock = ExitStack()
        self._stack = AsyncExitStack()
        self._successor_stack = AsyncExitStack()
        """It closes last, since the roles call the successor until they have closed."""

    @property
    def router(self) -> Router | None:
        return self._running.router

    @property
    def manager(self) -> Manager | None:
        return self._running.manager

    @property
    def worker(self) -> Worker | None:
        return self._running.worker

    def stop(self, how: StopMode) -> None:
        """A second call ends the wait for requests in flight."""
        if self._stop.done():
            self._stop_now.set()
        else:
            self._stop.set_result(how)

    def stop_draining(self) -> None:
        """After a handover, end the requests that are still in flight."""
        if self.has_released:
            self._stop_now.set()
            if not self._stop.done():
                self._stop.set_result(None)

    def reload(self) -> None:
        """The outcome goes to the log."""

        async def once_ready() -> None:
            with suppress(PoolError):
                await self._reload(Nothing())

        if not self._stop.done():
            self._running.tasks.spawn(once_ready())

    async def run(self) -> None:
        """Serve until `stop`. Raises `StartupError`, and then leaves any engines as they are."""
        async with self._successor_stack, self._stack as stack:
            self._watchdog = asyncio.create_task(self._notifier.feed_watchdog())
            stack.push_async_callback(cancel, self._watchdog)
            await self._start(stack)
            self.ready.set()
            if (mode := await self._stop) is None:
                await self._listeners.drain_after_handover(self._stop_now)
            else:
                await self._shut_down(mode)

    def share_sockets(self) -> tuple[InheritedSocket, ...]:
        return self._listeners.share(self.config)

    async def hand_over(self, channel: Channel) -> None:
        """Raises `HandoverFailed`. If `has_released` is true by then, another daemon must take over."""
        self._listeners.set_keep_alive(False)
        try:
            await channel.expect(HandoverStep.RELEASE)
            await self._release()
        finally:
            self._listeners.set_keep_alive(not self.has_released)
        channel.send(HandoverStep.RELEASED)
        await channel.expect(HandoverStep.READY)
        self._running.forward_to(Successor(self.config.state_dir, self._successor_stack))
        self._listeners.leave_to_successor()
        self._watchdog.cancel()
        channel.send(HandoverStep.DRAINING)
        log.info("A new poold has taken over. This one finishes %s.", plural(len(self._listeners.admission), "request"))
        with suppress(HandoverFailed):
            await channel.expect(HandoverStep.SERVING)
        if not self._stop.done():
            self._stop.set_result(None)

    async def _release(self) -> None:
        if self.has_released:
            return
        self._stack.callback(announce_draining(self.config.state_dir).unlink, missing_ok=True)
        self.has_released = True
        await self._running.release()
        self._lock.close()

    async def _start(self, stack: AsyncExitStack) -> None:
        listeners, running, predecessor = self._listeners, self._running, self._lineage.predecessor
        self.config = config = listeners.inherit(stack, self._environ, self.config, self.roles, self._lineage.sockets)
        topology.check_closed(config, self.roles)
        topology.check_ports_differ(config, self.roles)
        listeners.certificate = Certificate(tls) if (tls := server_tls(config)) else None
        stack.enter_context(self._lock)
        if not predecessor:
            self._lock.enter_context(state_lock(config))
        listeners.bind(stack, config, self.roles)
        stack.push_async_callback(self._audit.close)
        stack.push_async_callback(self._monitoring.close)
        await running.prepare(stack, config, lambda: self._restart(Nothing()))
        if predecessor:
            predecessor.send(HandoverStep.RELEASE)
            await predecessor.expect(HandoverStep.RELEASED)
            self._lock.enter_context(state_lock(config, self._lineage.pid))

        own = ops.Service()
        own.on(ops.RELOAD, self._reload)
        await running.start(stack, switched := running.switch.wrap(None, own))
        self._reloader = Reloader(
            ReloadContext(
                config=config,
                roles=self.roles,
                read_config=self._config_now,
                adopt=self._apply_config,
                submitter=running.submitter,
                notifier=self._notifier,
                tasks=running.tasks,
            )
        )
        await self._open_control(stack, switched)
        if predecessor:
            predecessor.send(HandoverStep.READY)
            await predecessor.expect(HandoverStep.DRAINING)
            await listeners.start(*self.roles)
        await self._predecessors.find()
        running.tasks.spawn(self._predecessors.follow())
        if self.worker:
            self.worker.supervisor.scheduler.resume()
        serving = ", ".join(f"{role} at {url}" for role, url in running.urls.items())
        log.info("poold is up: %s.", serving)
        self._notifier.ready(serving)
        if predecessor:
            predecessor.send(HandoverStep.SERVING)

    async def _open_control(self, stack: AsyncExitStack, own: Peer) -> None:
        try:
            sock = stack.enter_context(control_socket(self.config.state_dir))
        except OSError as error:
            log.warning("No socket can be made in %s (%s), so reload with SIGHUP.", self.config.state_dir, error)
            return
        # The socket's file mode keeps others out, so it needs no token.
        api, control = Api("daemon", self._audit.record, ClusterGate(None, "")), ops.Service()
        control.on(ops.RESTART_DAEMON, self._restart)
        control.on(ops.HELD_LEASES, self._held_leases)
        control.on(ops.STOP_DRAINING, self._end_requests)
        control.on(ops.VERIFY, self._verify)
        api.mount([ops.RESTART_DAEMON, ops.HELD_LEASES, ops.STOP_DRAINING, ops.VERIFY], control)
        api.mount(ops.DAEMON, own)
        self._running.serve_predecessors(api)
        await self._listeners.serve_control(stack, sock, api.finish())

    async def _reload(self, _: Nothing) -> ReloadReply:
        await self.ready.wait()
        return await self._reloader.reload()

    async def _verify(self, request: VerifyRequest) -> VerifyReport:
        await self.ready.wait()
        if self.worker is None:
            raise invalid("This poold has no worker. Run it on a host that has the GPUs.")
        return await verify(self.worker, request)

    async def _restart(self, _: Nothing) -> Done:
        """Refuses to restart if the next poold would reject the config."""
        await self.ready.wait()
        try:
            config = await asyncio.to_thread(self._config_now) if self._read_config else self.config
            await asyncio.to_thread(topology.check_startable, self._role_option, config)
        except StartupError as error:
            raise invalid(f"{error} poold was not restarted.") from None
        if config.state_dir != self.config.state_dir:
            raise invalid("node.state_dir has changed. Stop poold, move the folder, and start it again.")
        if self._stop.done():
            raise invalid("poold is stopping.")
        await self._lineage.restart()
        return Done(message=f"{self.config.node.id} has restarted.")

    async def _held_leases(self, _: Nothing) -> HeldLeases:
        return HeldLeases(self.worker.supervisor.own_leases() if self.worker else {})

    async def _end_requests(self, _: Nothing) -> Done:
        self.stop_draining()
        return Done()

    def _hold_leases(self, counts: Mapping[str, int]) -> None:
        if self.worker:
            self.worker.supervisor.set_inherited(counts)

    def _config_now(self) -> Config:
        if self._stop.done():
            raise StartupError("poold is stopping.")
        if self._read_config is None:
            raise StartupError("This poold was started without a config file. Restart it with --config.")
        return at_addresses(self._read_config(), self._listeners.held_at)

    def _apply_config(self, config: Config, tls: ssl.SSLContext | None) -> None:
        self.config = config
        self._audit.config = config.audit
        set_style(config.log)
        if self._listeners.certificate and tls:
            self._listeners.certificate.latest = tls
        self._listeners.reconfigure(config)
        self._running.reconfigure(config)

    def _fail(self, error: BaseException) -> None:
        if not self._stop.done():
            self._stop.set_exception(error)

    async def _shut_down(self, mode: StopMode) -> None:
        engines = "stop" if mode is StopMode.WITH_ENGINES else "stay up for the next poold"
        log.info("Stopping once the requests in flight have finished. The engines %s.", engines)
        self._listeners.stop_accepting(takes_orders=bool(self.worker and self.worker.followers))
        await self._running.end_batch_work()
        timeout_s = self.config.node.drain_timeout_s
        self._notifier.stopping(timeout_s + self.config.worker.stop_timeout_s + _CLOSING_S)
        ends_engines = mode is StopMode.WITH_ENGINES
        drains: list[Awaitable[object]] = [
            self._listeners.drain(timeout_s, self._stop_now, is_followed=not ends_engines),
            self._predecessors.drain(timeout_s, self._stop_now),
        ]
        if ends_engines:
            drains.append(first_of(self._running.drain_groups(), set_within(self._stop_now, timeout_s)))
        await asyncio.gather(*drains)
        await self._listeners.close_for_requests()
        if ends_engines:
            await self._running.stop_engines()
