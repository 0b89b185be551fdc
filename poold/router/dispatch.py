"""Gets one request answered: chooses an instance, and tries again for as long as that can help."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote

from poold.config.schema import RouterConfig
from poold.domain import operations as ops
from poold.domain.budget import Budget
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Backend, Broken, Call, NotDelivered
from poold.domain.messages import ByAlias
from poold.domain.operations import Peer
from poold.domain.routes import Readiness, Route, Target
from poold.domain.tasks import Tasks
from poold.router import resume
from poold.router.affinity import Affinity, marks_of
from poold.router.backends import Backends
from poold.router.balancer import WITHDRAWALS_AT_MOST, Loads, Wait, in_turn, worth_leaving
from poold.router.exchange import Exchange
from poold.router.table import RouteTable

_ENGINES_AT_MOST = 2
_LOOK_AGAIN_S = 0.25
_DEMAND_GAP_S = 1
_REBALANCE_EVERY_S = 1

# The instance is gone or out of reach, and the routes will soon say so.
_PASSING = (Code.WORKER_UNAVAILABLE, Code.MODEL_NOT_FOUND, Code.MODEL_NOT_READY)
# The instance cannot take it, though another may.
_DECLINED = (Code.WORKER_BUSY, Code.RESOURCE_INSUFFICIENT)
_WORTH_RETRYING = (*_PASSING, *_DECLINED, Code.ENGINE_FAILED)


class _Withdrawn(PoolError):
    def __init__(self) -> None:
        super().__init__(Code.MODEL_NOT_READY, "Another instance can answer sooner.")


class _Crash(PoolError):
    """An engine failed while it had the request, so it may be this request that kills engines."""


def no_such_model(name: str, names: Collection[str] = ()) -> PoolError:
    hint = did_you_mean(name, names) or " GET /v1/models lists the names."
    return PoolError(Code.MODEL_NOT_FOUND, f"There is no model {shown(name)}.{hint}", param="model")


class Dispatcher:
    def __init__(
        self,
        config: Callable[[], RouterConfig],
        table: RouteTable,
        backends: Backends,
        manager: Peer,
        tasks: Tasks,
    ) -> None:
        self.loads = Loads(ejected=backends.ejected, latency_ms=backends.latency_ms)
        self._config = config
        self._table = table
        self._backends = backends
        self._manager = manager
        self._tasks = tasks
        self._affinity = Affinity()
        self._held_bodies = Budget(config().max_queued_mb)
        self._waiting: dict[str, dict[Exchange, Target]] = {}
        """By model: the requests that a worker has queued."""
        self._demanded: dict[str, float] = {}
        self._turn = 0
        table.listeners.append(self._routes_changed)
        tasks.every(_REBALANCE_EVERY_S, self._rebalance_all)

    async def serve(self, exchange: Exchange, name: str, route: Route, headers: bytes) -> Answer:
        crashes: list[_Crash] = []
        for fallback in route.fallbacks if name == route.alias else ():
            if self._table.route_for(fallback):
                try:
                    return await self._serve_model(exchange, name, headers, crashes, patient=False)
                except PoolError as error:
                    hopeless = error.code is Code.INVALID_REQUEST or len(crashes) == _ENGINES_AT_MOST
                    if exchange.begun or exchange.ended_by or hopeless:
                        raise
                    name = fallback
        return await self._serve_model(exchange, name, headers, crashes, patient=True)

    async def _serve_model(
        self, exchange: Exchange, name: str, headers: bytes, crashes: list[_Crash], *, patient: bool
    ) -> Answer:
        """Where a fallback is left, it is not `patient`, and waits for no instance to come back."""
        assert exchange.key
        exchange.model = name
        call = Call(exchange.endpoint, exchange.body_for(name), headers, exchange.key.name, exchange.key.priority)
        deadline = time.monotonic() + self._config().queue_timeout_s
        tried: dict[str, PoolError] = {}
        while True:
            route = self._table.route_for(name)
            if route is None:
                raise no_such_model(name)
            targets = [each for each in route.targets if each.id not in tried] if tried else route.targets
            if name != route.alias:
                targets = [each for each in targets if name in each.loras]
            call.patience_s = deadline - time.monotonic()
            if not targets:
                await self._hold(exchange, route, call, list(tried.values()), patient=patient)
                tried.clear()
                continue
            target = targets[0] if len(targets) == 1 else self._choose(exchange, name, route, targets)
            writes, sent_at = exchange.writes, time.monotonic()
            try:
                return await self._attempt(exchange, route, target, call)
            except _Withdrawn:
                exchange.queue_s += time.monotonic() - sent_at
                continue
            except PoolError as error:
                if exchange.ended_by or error.code not in _WORTH_RETRYING:
                    raise
                if error.code is Code.ENGINE_FAILED:
                    self._backends.eject(target.id)
                elif error.code is Code.WORKER_UNAVAILABLE:
                    self._backends.eject(target.worker_id)
                if isinstance(error, _Crash):
                    crashes.append(error)
                if len(crashes) == _ENGINES_AT_MOST or (exchange.begun and not _can_resume(exchange, route, call)):
                    raise
                # A stream that has begun can no longer change its model.
                patient = patient or exchange.begun
                if not (patient and isinstance(error, _Crash)):
                    tried[target.id] = error
                if isinstance(error, _Crash) or exchange.writes > writes:
                    # Its time was spent on being served, not on waiting.
                    deadline = time.monotonic() + self._config().queue_timeout_s

    def _choose(self, exchange: Exchange, name: str, route: Route, targets: Sequence[Target]) -> Target:
        self._turn += 1
        wait, best = in_turn(targets, self.loads, self._turn)
        if wait > Wait.NOTHING_BUT_SPARE or not self._config().prefix_affinity:
            return best[0]
        marks = marks_of(name, exchange.body.fields)
        return self._affinity.choose(route.alias, best, self.loads.sent, marks, exchange.session)

    async def _attempt(self, exchange: Exchange, route: Route, target: Target, call: Call) -> Answer:
        link = self._backends.link_to(target.worker_id)
        exchange.target, exchange.alias, exchange.on_waiting = target, route.alias, self._set_waiting
        exchange.headers = exchange.own_headers + _naming(target.worker_id, target.id)
        link.exchanges.add(exchange)
        self.loads.sent[target.id] += 1
        try:
            if exchange.begun:
                return await exchange.attempt(_continue(exchange, link.backend, target, call))
            return await exchange.attempt(link.backend.infer(target.id, call, exchange))
        except PoolError as error:
            if error.code is Code.INVALID_API_KEY:
                raise NotDelivered(f"The worker {target.worker_id} refuses this router's cluster token.") from None
            if error.code is not Code.ENGINE_FAILED:
                raise
            if target.readiness is not Readiness.FAILED and exchange not in self._waiting.get(route.alias, ()):
                raise _Crash(error.code, error.message) from None
            # It never had a slot: either the engine cannot start, or the worker died.
            raise (NotDelivered(error.message) if isinstance(error, Broken) else error) from None
        finally:
            exchange.flush()
            link.exchanges.remove(exchange)
            _decrement(self.loads.sent, target.id)
            if route.alias in self._waiting:
                self._set_waiting(exchange, False)
                self._rebalance(route.alias)

    async def _hold(
        self, exchange: Exchange, route: Route, call: Call, errors: list[PoolError], *, patient: bool
    ) -> None:
        """Wait a moment for an instance to appear, or raise if there is no point."""
        if errors and all(error.code is Code.ENGINE_FAILED for error in errors):
            raise errors[-1]
        for error in errors:
            if error.code in _DECLINED or (error.code is Code.MODEL_NOT_READY and call.patience_s < _LOOK_AGAIN_S):
                raise error
        if not route.targets:
            self._demand(route.alias)
        why = errors[-1].message if errors else route.why_none
        if route.refusal and why:
            raise PoolError(route.refusal, why, retry_after_s=30)
        if call.patience_s <= 0 or (why and not patient):
            message = f"{route.alias!r} had no instance to serve within queue_timeout_s. {why or 'Try again.'}"
            raise PoolError(Code.MODEL_NOT_READY, message, retry_after_s=5)
        began = time.monotonic()
        with self._held_bodies.holding(len(call.body)):
            await exchange.attempt(self._table.changes.next(min(call.patience_s, _LOOK_AGAIN_S)))
        exchange.queue_s += time.monotonic() - began

    def _demand(self, alias: str) -> None:
        async def tell() -> None:
            with suppress(PoolError):
                await self._manager.call(ops.DEMAND, ByAlias(alias))

        now = time.monotonic()
        self._demanded = {each: at for each, at in self._demanded.items() if now - at < _DEMAND_GAP_S}
        if alias not in self._demanded:
            self._demanded[alias] = now
            self._tasks.spawn(tell())

    def _set_waiting(self, exchange: Exchange, waiting: bool) -> None:
        assert exchange.target
        line = self._waiting.setdefault(exchange.alias, {})
        if waiting and exchange not in line:
            line[exchange] = exchange.target
            self.loads.waiting[exchange.target.id] += 1
            self._rebalance(exchange.alias)
        elif not waiting and exchange in line:
            _decrement(self.loads.waiting, line.pop(exchange).id)
        if not line:
            del self._waiting[exchange.alias]

    def _rebalance(self, alias: str) -> None:
        """Withdraw waiting requests for which another instance has a slot, or needs only to wake."""
        route, line = self._table.routes.get(alias), self._waiting.get(alias)
        if not route or not line or len(route.targets) < 2:
            return
        worse, room = worth_leaving(route.targets, self.loads)
        if not worse:
            return
        movable = (each for each, at in line.items() if at.id in worse and each.withdrawals < WITHDRAWALS_AT_MOST)
        for exchange in heapq.nsmallest(room, movable, key=_precedence):
            exchange.withdrawals += exchange.interrupt(_Withdrawn())

    async def _rebalance_all(self) -> None:
        """An ejection runs out with no event to say so."""
        for alias in list(self._waiting):
            self._rebalance(alias)

    def _routes_changed(self, aliases: Collection[str]) -> None:
        for alias in aliases:
            route = self._table.routes.get(alias)
            targets = route.targets if route else ()
            self._affinity.keep_only(alias, [each.id for each in targets if each.readiness is Readiness.AWAKE])
            self._rebalance(alias)


def _can_resume(exchange: Exchange, route: Route, call: Call) -> bool:
    transcript = exchange.transcript if route.resumable else None
    return transcript is not None and transcript.text() is not None and resume.is_plain(call)


async def _continue(exchange: Exchange, backend: Backend, target: Target, call: Call) -> Answer:
    assert exchange.transcript
    rest = await resume.continuation(call, exchange.transcript, lambda ask: backend.infer(target.id, ask, exchange))
    exchange.splice = rest.splice
    if rest.call is None:
        exchange.write(resume.ending(call, exchange.transcript))
        return Answer(200, b"", None, time.monotonic())
    answer = await backend.infer(target.id, rest.call, exchange)
    if answer.body is not None:
        raise resume.cannot_continue(answer)
    return answer


@lru_cache(maxsize=4096)
def _naming(worker_id: str, instance_id: str) -> bytes:
    worker, instance = quote(worker_id, safe="/:@+"), quote(instance_id, safe="/:@+")
    return f"X-Poold-Worker: {worker}\r\nX-Poold-Instance: {instance}\r\n".encode()


def _precedence(exchange: Exchange) -> tuple[int, float]:
    return -exchange.key.priority if exchange.key else 0, exchange.began


def _decrement(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
