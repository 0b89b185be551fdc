"""Gets a request a slot at the instance that can answer soonest."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, NotDelivered, UpstreamFailed
from poold.engines.registry import rules_named
from poold.router.dispatch.affinity import Affinity, marks_of
from poold.router.dispatch.balancer import WITHDRAWALS_AT_MOST, Wait, in_turn, worth_leaving
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Background, Request
from poold.router.stages.authorize import confiners, may_leave, may_reach
from poold.router.stages.base import Context, Handler, Stage
from poold.router.stages.resolve import no_such_model
from poold.router.stages.send import salt_for
from poold.util.cancel_scope import CancelScope
from poold.wire import operations as ops
from poold.wire.messages import ByAlias
from poold.wire.routes import CanaryRoute, Readiness, Route, Target

_RECHECK_S = 0.25
# The event loop's clock does not move for a shorter wait.
_TICK_S = 0.001
_DEMAND_GAP_S = 1
_REBALANCE_EVERY_S = 1
_LAST_SENT_KEPT_S = 600
_BACKGROUND_PATIENCE_S = 60

# The instance is gone or out of reach, and the routes will soon say so.
_TRANSIENT = (Code.WORKER_UNAVAILABLE, Code.MODEL_NOT_FOUND, Code.MODEL_NOT_READY)
# The instance cannot take the request, but another may.
_DECLINED = (Code.WORKER_BUSY, Code.RESOURCE_INSUFFICIENT)
_WORTH_RETRYING = (*_TRANSIENT, *_DECLINED, Code.ENGINE_FAILED)


class Broken(Exception):
    """An attempt has failed after it had its slot. The stages above decide whether there is another."""

    def __init__(self, error: PoolError, target: Target, *, may_be_to_blame: bool) -> None:
        self.error = error
        self.target = target
        self.may_be_to_blame = may_be_to_blame


class _Withdrawn(PoolError):
    def __init__(self) -> None:
        super().__init__(Code.MODEL_NOT_READY, "Another instance can answer sooner.")


class _Attempt(StageSink):
    """A request at one instance. It can be withdrawn while it is in that instance's queue."""

    def __init__(self, inner: StageSink, place: "Place", request: Request, target: Target, withdrawals: int) -> None:
        super().__init__(inner)
        self.request = request
        self.target = target
        self.withdrawals = withdrawals
        self.scope: CancelScope[PoolError] = CancelScope()
        self._place = place

    def queued(self) -> None:
        self._inner.queued()
        self._place.set_waiting(self, True)

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self._inner.admitted(queue_s, wake_s)
        self._place.set_waiting(self, False)


class Place(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self._loads = context.backends.loads
        self._affinity = Affinity()
        self._waiting: dict[str, dict[_Attempt, None]] = {}
        """By model: the requests that a worker has queued."""
        self._demanded: dict[str, float] = {}
        self._turn = 0
        self._timer: asyncio.TimerHandle | None = None
        context.table.listeners.append(self._routes_changed)
        context.tasks.every(_LAST_SENT_KEPT_S, self._forget_unused)

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        background = request.background
        return self._at_its_instance(background, request, sink) if background else self._at_the_best(request, sink)

    async def _at_the_best(self, request: Request, sink: StageSink) -> Answer:
        now, progress, loads = self._context.now, sink.progress, self._loads
        deadline = now() + min(request.patience_s, self._context.config().queue_timeout_s)
        tried, withdrawals = dict(request.failed_at) if request.failed_at else {}, 0
        while True:
            route, targets = self._targets_for(request, tried)
            sent_at, events = now(), progress.events
            if not targets:
                await self._wait_for_instance(request, route, deadline - sent_at, list(tried.values()))
                progress.waited(now() - sent_at)
                tried.clear()
                continue
            target = targets[0] if len(targets) == 1 else self._choose(request, targets)
            attempt = _Attempt(sink, self, request, target, withdrawals)
            loads.sent[target.id], loads.last_sent[target.id] = loads.sent.get(target.id, 0) + 1, sent_at
            progress.sending(target)
            try:
                with attempt.scope:
                    return await self._below(replace(request, target=target, patience_s=deadline - sent_at), attempt)
            except PoolError as error:
                failure = self._judge(error, target, sink, has_written=progress.events > events)
                if failure.code not in _WORTH_RETRYING or not request.has_body:
                    raise failure from None
                if isinstance(failure, _Withdrawn):
                    withdrawals += 1
                    progress.waited(now() - sent_at)
                else:
                    tried[target.id] = failure
            finally:
                _decrement(loads.sent, target.id)
                if request.route.alias in self._waiting:
                    self.set_waiting(attempt, False)
                    self._rebalance(request.route.alias)

    async def _at_its_instance(self, background: Background, request: Request, sink: StageSink) -> Answer:
        """It stays out of the loads and queues by which clients' requests are placed."""
        target = next((each for each in self._targets_for(request, ())[1] if each.id == background.instance), None)
        if target is None:
            raise PoolError(Code.MODEL_NOT_READY, f"That instance does not serve {request.model!r} now.")
        sink.progress.sending(target)
        # A worker tells background work only of its admission.
        sink.queued()
        try:
            return await self._below(replace(request, target=target, patience_s=_BACKGROUND_PATIENCE_S), sink)
        except PoolError as error:
            had_slot = not sink.progress.is_queued
            sink.progress.left_instance(error)
            if error.code is Code.ENGINE_FAILED and had_slot:
                raise Broken(error, target, may_be_to_blame=True) from None
            if error.code is Code.MODEL_NOT_FOUND:
                # Only the instance is gone.
                raise PoolError(Code.MODEL_NOT_READY, error.message) from None
            raise

    def _targets_for(self, request: Request, tried: Collection[str]) -> tuple[Route, Sequence[Target]]:
        table, name = self._context.table, request.model
        route = table.route_for(name)
        if route and isinstance(request.route, CanaryRoute):
            route = route.canary if route.canary and route.canary.round == request.route.round else None
        if route is None:
            raise no_such_model(name)
        if route.engine != request.route.engine and not may_reach(table, request.key, route):
            raise PoolError(Code.MODEL_NOT_READY, f"{name!r} has just become a remote model. Send the request again.")
        targets = [each for each in route.targets if each.id not in tried] if tried else route.targets
        if confiners(table, request.key) and not may_leave(table, request.key, route):
            # A remote service serves on until the engine that replaces it is ready.
            targets = [each for each in targets if not rules_named(each.engine).is_remote]
        return route, targets if name == route.alias else [each for each in targets if name in each.loras]

    def _choose(self, request: Request, targets: Sequence[Target]) -> Target:
        self._turn += 1
        wait, best = in_turn(targets, self._loads, self._turn)
        if request.last_instance and (last := [each for each in best if each.id == request.last_instance]):
            return last[0]
        if wait > Wait.NOTHING_BUT_SPARE or not self._context.config().prefix_affinity:
            return best[0]
        marks = marks_of(request.model + salt_for(self._context.table.policy, request), request.body.fields)
        return self._affinity.choose(request.route.alias, best, self._loads.sent, marks, request.session)

    def _judge(self, error: PoolError, target: Target, sink: StageSink, *, has_written: bool) -> PoolError:
        """Raises `Broken` if the attempt had an effect. Otherwise it returns the error of the instance."""
        progress, backends = sink.progress, self._context.backends
        has_written |= progress.has_begun and not progress.events
        had_slot = target.readiness is not Readiness.FAILED and not progress.is_queued
        may_be_to_blame = error.code is Code.ENGINE_FAILED and (had_slot or error.crash is not None)
        if isinstance(error, UpstreamFailed) and not may_be_to_blame:
            # The worker died while the request was in its queue.
            error = NotDelivered(error.message)
        if error.code is Code.ENGINE_FAILED:
            backends.eject(target.id)
        elif error.code is Code.WORKER_UNAVAILABLE:
            backends.eject(target.worker_id)
        progress.left_instance(error)
        if may_be_to_blame or (has_written and error.code in _WORTH_RETRYING):
            raise Broken(error, target, may_be_to_blame=may_be_to_blame) from None
        return error.with_traceback(None)

    async def _wait_for_instance(self, request: Request, route: Route, left_s: float, errors: list[PoolError]) -> None:
        """Wait briefly for an instance to appear, or raise if none will."""
        if errors and all(error.code is Code.ENGINE_FAILED for error in errors):
            raise errors[-1]
        for error in errors:
            if error.code in _DECLINED or (error.code is Code.MODEL_NOT_READY and left_s < _RECHECK_S):
                raise error
        if not route.targets:
            self._demand(route.alias)
        why = errors[-1].message if errors else route.why_none
        if route.refusal and why:
            raise PoolError(route.refusal, why, retry_after_s=30)
        # A worker does not know an instance that has just been placed on it until its order arrives.
        is_new = any(each.readiness is Readiness.STARTING for each in route.targets)
        is_coming = is_new and all(error.code is Code.MODEL_NOT_FOUND for error in errors)
        if left_s < _TICK_S or (why and request.has_fallback and not is_coming):
            message = f"{route.alias!r} had no instance to serve within queue_timeout_s. {why or 'Try again.'}"
            raise PoolError(Code.MODEL_NOT_READY, message, retry_after_s=5)
        await self._context.table.changes.next(min(left_s, _RECHECK_S))

    def _demand(self, alias: str) -> None:
        async def tell() -> None:
            with suppress(PoolError):
                await self._context.manager.call(ops.DEMAND, ByAlias(alias))

        now = self._context.now()
        self._demanded = {each: at for each, at in self._demanded.items() if now - at < _DEMAND_GAP_S}
        if alias not in self._demanded:
            self._demanded[alias] = now
            self._context.tasks.spawn(tell())

    def set_waiting(self, attempt: _Attempt, waiting: bool) -> None:
        alias = attempt.request.route.alias
        line = self._waiting.setdefault(alias, {})
        if waiting and attempt not in line:
            line[attempt] = None
            self._loads.waiting[attempt.target.id] += 1
            self._rebalance(alias)
            self._rebalance_later()
        elif not waiting and attempt in line:
            del line[attempt]
            _decrement(self._loads.waiting, attempt.target.id)
        if not line:
            del self._waiting[alias]

    def _rebalance(self, alias: str) -> None:
        """Withdraw waiting requests for which another instance has a slot, or needs only to wake."""
        route, line = self._context.table.routes.get(alias), self._waiting.get(alias)
        if not route or not line or len(route.targets) < 2:
            return
        worse, room = worth_leaving(route.targets, self._loads)
        movable = (
            each
            for each in (line if worse else ())
            if each.target.id in worse and each.withdrawals < WITHDRAWALS_AT_MOST and each.request.has_body
        )
        for attempt in heapq.nsmallest(room, movable, key=_precedence):
            attempt.scope.cancel(_Withdrawn())

    def _rebalance_later(self) -> None:
        """It takes a timer, since no event marks the end of an ejection."""
        if self._waiting and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_REBALANCE_EVERY_S, self._rebalance_all)

    def _rebalance_all(self) -> None:
        self._timer = None
        self._rebalance_later()
        for alias in list(self._waiting):
            self._rebalance(alias)

    async def _forget_unused(self) -> None:
        oldest = self._context.now() - _LAST_SENT_KEPT_S
        self._loads.last_sent = {instance: at for instance, at in self._loads.last_sent.items() if at > oldest}

    def _routes_changed(self, aliases: Collection[str]) -> None:
        for alias in aliases:
            route = self._context.table.routes.get(alias)
            targets = route.targets if route else ()
            self._affinity.keep_only(alias, [each.id for each in targets if each.readiness is Readiness.AWAKE])
            self._rebalance(alias)


def _precedence(attempt: _Attempt) -> tuple[int, float]:
    return -attempt.request.key.priority, attempt.request.began


def _decrement(counts: Counter[str], key: str) -> None:
    if (left := counts.pop(key, 0) - 1) > 0:
        counts[key] = left
