"""The router's own view of the workers: how to reach each, and whether it still answers."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Backend, Call, NotDelivered, Sink
from poold.net.client.peers import ConnectionRefused, Network, RemoteBackend
from poold.router.dispatch.balancer import Loads
from poold.router.dispatch.request import Crash
from poold.router.table import RouteTable
from poold.util.cancel_scope import CancelScope
from poold.util.errors import is_shortage
from poold.util.tasks import Tasks, restart_on_error
from poold.wire import operations as ops
from poold.wire.daemons import CrashPardon, TokenQuery
from poold.wire.messages import Nothing
from poold.wire.operations import Operation, Peer, ReplyT, RequestT
from poold.wire.routes import Target

log = logging.getLogger(__name__)

_EJECTION_S = 3
_PROBE_GAP_S = 1
# Latency only breaks ties. It is rounded, so that the noise of a quiet network breaks none.
_LATENCY_STEP_MS = 5
# A latency expires. Only workers with requests are probed, so one slow answer would otherwise keep a worker unused.
_LATENCY_LASTS_S = 10


class _Link:
    """The `Backend` of a worker on another host."""

    def __init__(self, url: str, backend: RemoteBackend) -> None:
        self.url = url
        self.backend = backend
        self.exchanges: set[CancelScope[PoolError]] = set()
        self.watched = False
        self.silent: str | None = None
        """Why its last probe failed."""

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        scope: CancelScope[PoolError] = CancelScope()
        self.exchanges.add(scope)
        try:
            with scope:
                return await self.backend.infer(instance, call, sink)
        finally:
            self.exchanges.remove(scope)


class LocalWorker(NamedTuple):
    backend: Backend
    service: Peer


class Backends:
    def __init__(
        self,
        table: RouteTable,
        local: Mapping[str, LocalWorker],
        network: Network | None,
        timeout_s: Callable[[], float],
        tasks: Tasks,
    ) -> None:
        """`local` holds the workers of this process, by id. If there are no others, no `network` is needed."""
        self.ejected: dict[str, asyncio.TimerHandle | None] = {}
        self._latency_ms: dict[str, int] = {}
        self.loads = Loads(ejected=self.ejected, latency_ms=self._latency_ms)
        self._table = table
        self._local = local
        self._network = network
        self._timeout_s = timeout_s
        self._tasks = tasks
        self._remote: dict[str, _Link] = {}

    def of(self, worker_id: str) -> Backend:
        if local := self._local.get(worker_id):
            return local.backend
        url, link = self._table.workers.get(worker_id), self._remote.get(worker_id)
        if url is None or self._network is None:
            raise NotDelivered(f"The worker {worker_id} has left the pool.")
        if link is None or link.url != url:
            link = self._remote[worker_id] = _Link(url, RemoteBackend(worker_id, url, self._network))
        if link.silent:
            raise _silent(worker_id, link)
        if not link.watched:
            link.watched = True
            self._tasks.spawn(self._watch(worker_id, link))
        return link

    def local_ids(self) -> list[str]:
        return list(self._local)

    def worker_ids(self) -> list[str]:
        """Those of this process come first."""
        return list(dict.fromkeys([*self._local, *self._table.workers]))

    def service_of(self, worker_id: str) -> Peer:
        if local := self._local.get(worker_id):
            return local.service
        url, link = self._table.workers.get(worker_id), self._remote.get(worker_id)
        if url is None or self._network is None:
            raise NotDelivered(f"The worker {worker_id} has left the pool.")
        if link and link.silent:
            raise _silent(worker_id, link)
        return self._network.worker(url)

    def eject(self, name: str) -> None:
        """For a few seconds, an instance or a worker gets only the requests that have nowhere else to go."""
        if name not in self.ejected:
            self.ejected[name] = asyncio.get_running_loop().call_later(_EJECTION_S, self.ejected.pop, name, None)

    def silent(self) -> dict[str, str]:
        """The workers whose last probe failed, each with the cause."""
        return {worker_id: link.silent for worker_id, link in self._remote.items() if link.silent}

    def pardon(self, crash: Crash) -> None:
        """Tell the crash's worker not to count it against the model."""
        self._tasks.spawn(self._ask(crash.target, ops.PARDON_CRASH, CrashPardon(alias=crash.target.id, crash=crash.id)))

    async def tokens_generated(self, target: Target, ran_s: float) -> int | None:
        """The worker's estimate for a request that has just ended there."""
        reply = await self._ask(target, ops.ESTIMATE_TOKENS, TokenQuery(alias=target.id, ran_s=ran_s))
        return reply.tokens if reply else None

    async def _ask(self, target: Target, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT | None:
        """None if the worker is gone."""
        with suppress(PoolError):
            return await self.service_of(target.worker_id).call(operation, request)
        return None

    def close(self) -> None:
        for link in self._remote.values():
            link.backend.close()

    async def _watch(self, worker_id: str, link: _Link) -> None:
        try:
            await self._probe_while_in_use(worker_id, link)
        finally:
            link.watched = False
            self._set_silent(worker_id, link, None)

    @restart_on_error
    async def _probe_while_in_use(self, worker_id: str, link: _Link) -> None:
        """A frozen host keeps its connections open, so a worker is probed while it holds requests."""
        while self._table.workers.get(worker_id) == link.url or link.exchanges:
            failure = await self._probe(worker_id, link)
            if bool(failure) != bool(link.silent):
                self._set_silent(worker_id, link, failure)
                log.warning("%s", _silent(worker_id, link) if failure else f"The worker {worker_id} answers again.")
            await asyncio.sleep(_PROBE_GAP_S)
            if not link.exchanges and not link.silent:
                return

    async def _probe(self, worker_id: str, link: _Link) -> str | None:
        assert self._network
        failure = f"{link.url} has been silent for probe_timeout_s."
        # The probe is tried twice, since the first may have timed out because this process was blocked.
        for _ in range(2):
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._timeout_s() / 2):
                    await self._network.worker(link.url).call(ops.WORKER_HEALTH, Nothing())
            except TimeoutError:
                continue
            except ConnectionRefused:
                # The host is alive. A worker that is shutting down refuses connections, but finishes its requests.
                return None
            except PoolError as error:
                if is_shortage(error):
                    return link.silent
                failure = error.message
                continue
            if not link.silent:
                self._note_latency(worker_id, time.monotonic() - began)
            return None
        return failure

    def _note_latency(self, worker_id: str, seconds: float) -> None:
        ms = int(seconds * 1000 / _LATENCY_STEP_MS) * _LATENCY_STEP_MS
        if worker_id not in self._latency_ms:
            asyncio.get_running_loop().call_later(_LATENCY_LASTS_S, self._latency_ms.pop, worker_id)
        self._latency_ms[worker_id] = min(ms, self._latency_ms.get(worker_id, ms))

    def _set_silent(self, worker_id: str, link: _Link, silent: str | None) -> None:
        if silent == link.silent:
            return
        link.silent = silent
        if timer := self.ejected.pop(worker_id, None):
            timer.cancel()
        if silent:
            self.ejected[worker_id] = None
            for scope in link.exchanges:
                scope.cancel(_silent(worker_id, link))


def _silent(worker_id: str, link: _Link) -> NotDelivered:
    return NotDelivered(f"The worker {worker_id} does not answer. {link.silent}")
