"""Chooses an instance for a request, and retries on others for as long as that can help."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from poold.config.schema import RouterConfig
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Backend, Call, NotDelivered, UpstreamFailed
from poold.domain.wire import operations as ops
from poold.domain.wire.messages import ByAlias
from poold.domain.wire.operations import Peer
from poold.domain.wire.routes import Readiness, Route, Target
from poold.router.dispatch.affinity import Affinity, marks_of
from poold.router.dispatch.backends import Backends
from poold.router.dispatch.balancer import WITHDRAWALS_AT_MOST, Loads, Wait, in_turn, worth_leaving
from poold.router.dispatch.blame import Blame, Crash
from poold.router.dispatch.job import DispatchJob
from poold.router.streams import resume
from poold.router.table import RouteTable
from poold.util.tasks import Tasks

_MAX_FAILURES = 2
_MAX_CRASHES_AS_BYSTANDER = 10
_RECHECK_S = 0.25
_DEMAND_GAP_S = 1
_REBALANCE_EVERY_S = 1
_LAST_SENT_KEPT_S = 600

# The instance is gone or out of reach, and the routes will soon say so.
_TRANSIENT = (Code.WORKER_UNAVAILABLE, Code.MODEL_NOT_FOUND, Code.MODEL_NOT_READY)
# The instance cannot take the request, but another may.
_DECLINED = (Code.WORKER_BUSY, Code.RESOURCE_INSUFFICIENT)
_WORTH_RETRYING = (*_TRANSIENT, *_DECLINED, Code.ENGINE_FAILED)


class _Withdrawn(PoolError):
    def __init__(self) -> None:
        super().__init__(Code.MODEL_NOT_READY, "Another instance can answer sooner.")


class _FailedWithSlot(PoolError):
    """An engine or a worker failed while it had this request, so the request may be the cause."""


class _Failures:
    """The attempts of one request that failed while they had a slot."""

    __slots__ = ("crashes", "others")

    def __init__(self) -> None:
        self.crashes: list[Crash] = []
        self.others = 0
        """The failures that no worker has reported as a crash, such as an engine's 500 or the death of a host."""

    def are_too_many(self, error: PoolError) -> bool:
        """Whether to give up. Two crashes alone are left to `Blame`, which may yet find another culprit."""
        if error.final:
            return bool(self.crashes or self.others)
        unexplained = sum(not each.explained for each in self.crashes)
        if self.others:
            return self.others + unexplained >= _MAX_FAILURES
        return len(self.crashes) >= _MAX_CRASHES_AS_BYSTANDER or len({each.alias for each in self.crashes}) > 1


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
        self.backends = backends
        self.tasks = tasks
        self._manager = manager
        self._blame = Blame(tasks, lambda crash: backends.pardon(crash.target, crash.id))
        self._affinity = Affinity()
        self._waiting: dict[str, dict[DispatchJob, Target]] = {}
        """By model: the requests that a worker has queued."""
        self._demanded: dict[str, float] = {}
        self._turn = 0
        table.listeners.append(self._routes_changed)
        tasks.every(_REBALANCE_EVERY_S, self._rebalance_all)
        tasks.every(_LAST_SENT_KEPT_S, self._forget_unused)

    async def run(self, job: DispatchJob, name: str, route: Route) -> Answer:
        failures = _Failures()
        if not route.fallbacks or name != route.alias or job.request.line:
            return await self._serve_model(job, name, failures, patient=True)
        table, spilled = self._table, False
        names = [name, *(table.aliases.get(each, each) for each in route.fallbacks if table.route_for(each))]
        for place, each in enumerate(names, 1):
            is_last = place == len(names) and not spilled
            try:
                return await self._serve_model(job, each, failures, patient=is_last)
            except PoolError as error:
                hopeless = error.code is Code.INVALID_REQUEST or failures.are_too_many(error)
                if is_last or job.has_begun or job.writer.ended_by or hopeless or not job.has_body:
                    raise
                spilled |= place == 1 and route.spill_after_s is not None and error.code is Code.MODEL_NOT_READY
                if spilled:
                    # A fallback's failure says nothing about the request.
                    failures.others = 0
        # No fallback could take the overflow, so the request waits for its own model after all.
        return await self._serve_model(job, name, failures, patient=True)

    async def _serve_model(self, job: DispatchJob, name: str, failures: _Failures, *, patient: bool) -> Answer:
        """If not `patient`, this waits for no instance to come back, since a fallback can serve instead."""
        route, patience_s = self._table.route_for(name), self._config().queue_timeout_s
        job.model, call = name, job.call_for(name, route)
        if not patient and route and route.spill_after_s is not None:
            patience_s = min(patience_s, route.spill_after_s)
        deadline = time.monotonic() + patience_s
        tried: dict[str, PoolError] = {}
        is_suspect = bool(self._blame)
        while True:
            route = self._table.route_for(name)
            if route is None:
                raise no_such_model(name)
            if is_suspect:
                is_suspect = False
                await self._blame.wait_for_turn(job, route, failures.crashes)
                continue
            targets = [each for each in route.targets if each.id not in tried] if tried else route.targets
            if name != route.alias:
                targets = [each for each in targets if name in each.loras]
            call.patience_s = deadline - time.monotonic()
            if not targets:
                self._blame.attempt_ended(job, route.alias)
                await self._wait_for_instance(job, route, call, list(tried.values()), patient=patient)
                tried.clear()
                continue
            target = targets[0] if len(targets) == 1 else self._choose(job, name, route, targets)
            writes, sent_at = job.stream.writes, time.monotonic()
            try:
                result = job.refit(await self._attempt(job, route, target, call, failures), route)
                if isinstance(result, Answer):
                    return result
                call = result
            except _Withdrawn:
                job.queue_s += time.monotonic() - sent_at
            except PoolError as error:
                if job.writer.ended_by or error.code not in _WORTH_RETRYING:
                    raise
                if error.code is Code.ENGINE_FAILED:
                    self.backends.eject(target.id)
                elif error.code is Code.WORKER_UNAVAILABLE:
                    self.backends.eject(target.worker_id)
                if failures.are_too_many(error) or not _can_repeat(job, route, call, error):
                    raise
                # A stream that has begun can no longer change its model.
                patient = patient or job.has_begun
                failed_with_slot = isinstance(error, _FailedWithSlot)
                is_suspect = failed_with_slot and bool(failures.crashes)
                if not (patient and failed_with_slot):
                    tried[target.id] = error.with_traceback(None)
                if failed_with_slot or job.stream.writes > writes:
                    # Reset the queue deadline: this attempt held a slot.
                    deadline = time.monotonic() + self._config().queue_timeout_s

    def _choose(self, job: DispatchJob, name: str, route: Route, targets: Sequence[Target]) -> Target:
        self._turn += 1
        wait, best = in_turn(targets, self.loads, self._turn)
        if wait > Wait.NOTHING_BUT_SPARE or not self._config().prefix_affinity:
            return best[0]
        marks = marks_of(name, job.request.body.fields)
        return self._affinity.choose(route.alias, best, self.loads.sent, marks, job.request.session)

    async def _attempt(self, job: DispatchJob, route: Route, target: Target, call: Call, failures: _Failures) -> Answer:
        link = self.backends.link_to(target.worker_id)
        job.on_waiting = self._set_waiting
        job.begin_attempt(target, route.alias)
        link.exchanges.add(job)
        self.loads.sent[target.id] = self.loads.sent.get(target.id, 0) + 1
        self.loads.last_sent[target.id] = job.sent_at
        try:
            if job.stream.writes:
                answer = await job.writer.attempt(_continue(job, link.backend, target, call))
            else:
                answer = await job.writer.attempt(link.backend.infer(target.id, call, job))
        except PoolError as error:
            if error.code is Code.INVALID_API_KEY:
                raise NotDelivered(f"The worker {target.worker_id} refuses this router's cluster token.") from None
            if error.code is not Code.ENGINE_FAILED:
                raise
            if error.crash:
                failures.crashes.append(self._blame.note(job, error.crash, error.message))
            elif target.readiness is not Readiness.FAILED and job not in self._waiting.get(route.alias, ()):
                failures.others += 1
            else:
                # The request never had a slot: either the engine cannot start, or the worker died.
                raise (NotDelivered(error.message) if isinstance(error, UpstreamFailed) else error) from None
            raise _FailedWithSlot(error.code, error.message) from None
        else:
            if self._blame:
                self._blame.acquit(job, route)
            return answer
        finally:
            job.stream.flush()
            self._blame.attempt_ended(job, route.alias)
            link.exchanges.remove(job)
            _decrement(self.loads.sent, target.id)
            if route.alias in self._waiting:
                self._set_waiting(job, False)
                self._rebalance(route.alias)

    async def _wait_for_instance(
        self, job: DispatchJob, route: Route, call: Call, errors: list[PoolError], *, patient: bool
    ) -> None:
        """Wait briefly for an instance to appear, or raise if none will."""
        if errors and all(error.code is Code.ENGINE_FAILED for error in errors):
            raise errors[-1]
        for error in errors:
            if error.code in _DECLINED or (error.code is Code.MODEL_NOT_READY and call.patience_s < _RECHECK_S):
                raise error
        if not route.targets:
            self._demand(route.alias)
        why = errors[-1].message if errors else route.why_none
        if route.refusal and why:
            raise PoolError(route.refusal, why, retry_after_s=30)
        # A worker does not know an instance that has just been placed on it until its order arrives.
        is_new = any(each.readiness is Readiness.STARTING for each in route.targets)
        is_coming = is_new and all(error.code is Code.MODEL_NOT_FOUND for error in errors)
        if call.patience_s <= 0 or (why and not patient and not is_coming):
            message = f"{route.alias!r} had no instance to serve within queue_timeout_s. {why or 'Try again.'}"
            raise PoolError(Code.MODEL_NOT_READY, message, retry_after_s=5)
        began = time.monotonic()
        await job.writer.attempt(self._table.changes.next(min(call.patience_s, _RECHECK_S)))
        job.queue_s += time.monotonic() - began

    def _demand(self, alias: str) -> None:
        async def tell() -> None:
            with suppress(PoolError):
                await self._manager.call(ops.DEMAND, ByAlias(alias))

        now = time.monotonic()
        self._demanded = {each: at for each, at in self._demanded.items() if now - at < _DEMAND_GAP_S}
        if alias not in self._demanded:
            self._demanded[alias] = now
            self.tasks.spawn(tell())

    def _set_waiting(self, job: DispatchJob, waiting: bool) -> None:
        assert job.target
        line = self._waiting.setdefault(job.alias, {})
        if waiting and job not in line:
            line[job] = job.target
            self.loads.waiting[job.target.id] += 1
            self._rebalance(job.alias)
        elif not waiting and job in line:
            _decrement(self.loads.waiting, line.pop(job).id)
        if not line:
            del self._waiting[job.alias]

    def _rebalance(self, alias: str) -> None:
        """Withdraw waiting requests for which another instance has a slot, or needs only to wake."""
        route, line = self._table.routes.get(alias), self._waiting.get(alias)
        if not route or not line or len(route.targets) < 2:
            return
        worse, room = worth_leaving(route.targets, self.loads)
        if not worse:
            return
        movable = (each for each, at in line.items() if at.id in worse and each.withdrawals < WITHDRAWALS_AT_MOST)
        for job in heapq.nsmallest(room, movable, key=_precedence):
            job.withdrawals += job.writer.interrupt(_Withdrawn())

    async def _rebalance_all(self) -> None:
        """Runs on a timer, since no event marks the end of an ejection."""
        for alias in list(self._waiting):
            self._rebalance(alias)

    async def _forget_unused(self) -> None:
        oldest = time.monotonic() - _LAST_SENT_KEPT_S
        self.loads.last_sent = {instance: at for instance, at in self.loads.last_sent.items() if at > oldest}

    def _routes_changed(self, aliases: Collection[str]) -> None:
        for alias in aliases:
            route = self._table.routes.get(alias)
            targets = route.targets if route else ()
            self._affinity.keep_only(alias, [each.id for each in targets if each.readiness is Readiness.AWAKE])
            self._rebalance(alias)


def _can_repeat(job: DispatchJob, route: Route, call: Call, error: PoolError) -> bool:
    if call.line and call.line.method not in ("GET", "HEAD") and isinstance(error, _FailedWithSlot):
        # The server may have acted on it.
        return False
    if not job.has_body or not job.has_begun:
        return job.has_body
    transcript = job.stream.transcript if route.resumable else None
    return transcript is not None and transcript.text() is not None and resume.is_plain(call)


async def _continue(job: DispatchJob, backend: Backend, target: Target, call: Call) -> Answer:
    assert job.stream.transcript
    rest = await resume.continuation(call, job.stream.transcript, lambda ask: backend.infer(target.id, ask, job))
    job.stream.splice = rest.splice
    if rest.call is None:
        job.write(resume.ending(call, job.stream.transcript))
        return Answer(200, b"", None, time.monotonic())
    answer = await backend.infer(target.id, rest.call, job)
    if answer.body is not None:
        raise resume.cannot_continue(answer)
    return answer


def _precedence(job: DispatchJob) -> tuple[int, float]:
    return -job.request.key.priority, job.request.began


def _decrement(counts: Counter[str], key: str) -> None:
    if (left := counts.pop(key, 0) - 1) > 0:
        counts[key] = left
