"""The manager role: leads when the store lets it, and otherwise passes calls on to the one that does."""

import asyncio
import logging
from collections.abc import Callable

from aiohttp import web

from poold.config.schema import Config, Role
from poold.domain.errors import Code, PoolError
from poold.domain.events import AuditSink, EventKind
from poold.manager.leader import Leader
from poold.net.client.peers import IN_DOUBT, Network
from poold.net.server.api import Api, MoreRoutes, serving
from poold.net.server.guard import ClusterGate
from poold.store.archive import Archive
from poold.store.base import Store
from poold.telemetry.events import EventFeed
from poold.wire import operations as ops
from poold.wire.access.roles import Permission
from poold.wire.operations import Operation, Peer, ReplyT, RequestT

log = logging.getLogger(__name__)

# A forwarded call arrives under this prefix, and is not forwarded again.
_FORWARDED = "/leader"


class Manager:
    def __init__(
        self,
        config: Config,
        store: Store,
        network: Network,
        url: str,
        connect: Callable[[str, str], Peer],
        archive: Archive,
        extend: Callable[[Leader], None],
    ) -> None:
        """`connect` gives the worker with an id and a URL. `extend` adds to each leader, before it serves."""
        self.events = EventFeed()
        self.leader: Leader | None = None
        self.has_led = asyncio.Event()
        self._extend = extend
        self._archive = archive
        self._config = config
        self._store = store
        self._network = network
        self._url = url
        self._connect = connect
        self._others: tuple[str | None, Peer] | None = None

    async def run(self) -> None:
        """Ends only with `StartupError`, if the store cannot be used at all."""
        while True:
            term = await self._store.lead(self._url)
            leader = Leader(self._config, self._store, term, self.events, self._connect, self._archive, self._url)
            try:
                await leader.start()
                self._extend(leader)
                self.leader = leader
                leader.reconfigure(self._config)  # A reload may have come while it started.
                self.has_led.set()
                if self._config.manager.etcd:
                    self.events.emit(EventKind.LEADER, f"{self._config.node.id} leads the pool")
                await self._store.deposed()
                log.warning("This manager no longer leads.")
            except PoolError as error:
                log.warning("%s", error.message)
                await asyncio.sleep(1)
            finally:
                self.leader = None
                await leader.close()

    def reconfigure(self, config: Config) -> None:
        self._config = config
        if self.leader:
            self.leader.reconfigure(config)

    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        if self.leader is None and (others := self._leader_peer()):
            return await others.call(operation, request)
        return await self.call_here(operation, request)

    async def call_here(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        if self.leader is None or not self._store.leading:
            raise _no_leader()
        try:
            return await self.leader.call(operation, request)
        except PoolError as error:
            if error.code is Code.MANAGER_UNAVAILABLE and not self._store.leading:
                raise _no_leader(in_doubt=True) from None
            raise
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # The caller was not cancelled. The term ended, and that cancelled the work.
            raise _no_leader(in_doubt=True) from None

    def api(self, record: AuditSink, more: MoreRoutes, wrap: Callable[[Peer], Peer]) -> web.Application:
        gate = ClusterGate(self._config.token, self._config.named_host(Role.MANAGER), self._network.identity)
        api = Api(Role.MANAGER, record, gate)

        async def join(request: web.Request) -> web.StreamResponse:
            """A new host has only the invitation in its body, and sends that only over TLS."""
            if not (self._network.identity and request.secure):
                gate(request, Permission.CLUSTER)
            return await serving(ops.JOIN, wrap(self))(request)

        api.add_health()
        api.add("POST", ops.JOIN.path, join, Permission.NONE)
        api.mount([operation for operation in ops.MANAGER if operation is not ops.JOIN], wrap(self))
        api.mount(ops.MANAGER, wrap(_LocalPeer(self)), _FORWARDED)
        more(api)
        return api.finish()

    def _leader_peer(self) -> Peer | None:
        """The listed managers are tried too: this one may be cut off from etcd, and not know who leads now."""
        known = self._store.leader_url
        urls = [url for url in dict.fromkeys((known, *self._config.cluster.managers)) if url and url != self._url]
        if self._others is None or self._others[0] != known:
            self._others = known, self._network.managers(urls, _FORWARDED)
        return self._others[1] if urls and self._config.manager.etcd else None


class _LocalPeer:
    def __init__(self, manager: Manager) -> None:
        self.call = manager.call_here


def _no_leader(*, in_doubt: bool = False) -> PoolError:
    message = "No manager leads at the moment, so nothing can change, though models serve on. If it lasts, check etcd."
    return PoolError(Code.MANAGER_UNAVAILABLE, f"{message} {IN_DOUBT}" if in_doubt else message, in_doubt=in_doubt)
