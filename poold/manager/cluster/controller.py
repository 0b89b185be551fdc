"""Runs the reconciler for each model that is due, and carries out its plan."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from attrs import define, evolve, field

from poold.config.schema import Config
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.models.hours import are_open
from poold.manager.cluster.fleet import Fleet
from poold.manager.cluster.orders import Courier
from poold.manager.cluster.profiles import Profiles
from poold.manager.cluster.protocols import OlderDaemons
from poold.manager.cluster.roll_call import RollCall
from poold.manager.cluster.rollbacks import Rollbacks
from poold.manager.cluster.routing import RouteFeed, route_of, serving, with_canary_route
from poold.manager.cluster.surveyor import Surveyor
from poold.manager.cluster.timeline import Timeline
from poold.manager.scheduling import autoscaler
from poold.manager.scheduling.canaries import reconcile_canary
from poold.manager.scheduling.placement import Survey
from poold.manager.scheduling.plan import ModelSnapshot
from poold.manager.scheduling.reconciler import reconcile
from poold.manager.scheduling.spares import why_unfit
from poold.manager.scheduling.trials import with_findings
from poold.manager.state.records import ModelRecord
from poold.manager.state.registry import Registry
from poold.models.instance import InstanceReport, new_instance_id
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks, restart_on_error
from poold.util.units import plural
from poold.wire.operations import Peer
from poold.wire.term import Term

log = logging.getLogger(__name__)

_SWEEP_EVERY_TICKS = 20
_IMPROVE_EVERY_S = 2
_ASSUMED_START_S = 120
_SWEEP_MARGIN_S = 15
_AVOID_DEVICE_S = 600
_NO_SPARES_S = 6 * 3600
_PENDING_CHECK_EVERY_S = 600
_SLICE_S = 0.002
"""The longest time for which reconciling blocks the event loop. A registration waits for several such slices."""


@define
class _ModelState:
    """What the controller remembers about a model between passes. It can all be rebuilt."""

    scale: autoscaler.Scale | None = None
    blocked: PoolError | None = None
    blocked_at: float = math.inf
    """When the model became pending. It is infinite once the `still_pending` event has been sent."""
    canary_blocked: PoolError | None = None
    improved_at: float = 0
    batch_replicas: int = 0
    failed_on: dict[tuple[str, int], float] = field(factory=dict)
    """By worker and device: until when the model avoids it, since its engine could not get memory there."""
    no_spares_on: dict[str, float] = field(factory=dict)
    """By worker: until when it gets no spare of the model. Each one that fails would alert the operator again."""


class Controller:
    def __init__(
        self,
        config: Config,
        term: Term,
        registry: Registry,
        events: EventFeed,
        connect: Callable[[str, str], Peer],
        tasks: Tasks,
        timeline: Timeline,
        reconciled: Callable[[str], None],
    ) -> None:
        self.term = term
        self.fleet = Fleet(self.mark_due, self._note_room_change, timeline)
        self.roll_call = RollCall(registry, config)
        self.feed = RouteFeed(events)
        self.older = OlderDaemons(self.fleet)
        self.surveyor = Surveyor(self.fleet, self.worker, tasks, lambda alias: self.mark_due([alias]))
        self.profiles = Profiles(self.fleet, self.surveyor)
        self._reconciled = reconciled
        self.config = config
        self._registry = registry
        self._events = events
        self._connect = connect
        self._states: defaultdict[str, _ModelState] = defaultdict(_ModelState)
        self._due: dict[str, None] = {}
        self._to_sweep: dict[str, None] = {}
        """The models that are due for a routine check. They go after `_due`, and no edit waits for them."""
        self._unsettled: set[str] = set()
        """The models to look at on every tick."""
        self._pending: dict[str, float] = {}
        """The models that fit nowhere, each with the time of its next check. A change of room checks them sooner."""
        self._room_changed = False
        self._wake = asyncio.Event()
        self._ticks = 0
        self._courier = Courier(
            term, self.fleet, self.worker, lambda: registry.leading, lambda alias: self.mark_due([alias]), events, tasks
        )
        self._rollbacks = Rollbacks(registry, self.surveyor, events, tasks)

    @property
    def knows_all_workers(self) -> bool:
        return self._registry.workers.keys() <= self.fleet.sites.keys()

    def worker(self, worker_id: str) -> Peer:
        member = self.fleet.members.get(worker_id)
        if member is None or member.lost:
            raise PoolError(Code.WORKER_UNAVAILABLE, f"The worker {worker_id} has left the pool.")
        return self._connect(worker_id, member.report.worker_url)

    def instances_of(self, alias: str) -> list[InstanceReport]:
        """Without those of its canary."""
        if alias in self._registry.models.set_aside:
            return self.fleet.instances_of(alias)
        return serving(self._registry.models.get(alias), self.fleet.instances_of(alias), self.term.store_id)

    def canary_instances(self, alias: str) -> list[InstanceReport]:
        record = self._registry.models.get(alias)
        return list(filter(record.is_canary, self.fleet.instances_of(alias))) if record and record.canary else []

    def with_canary(self, alias: str) -> list[InstanceReport]:
        return self.instances_of(alias) + self.canary_instances(alias)

    def canary_shortage(self, alias: str) -> PoolError | None:
        return self._states[alias].canary_blocked if alias in self._states else None

    def shortage_of(self, alias: str) -> PoolError | None:
        """Why a model has fewer instances than it should."""
        record = self._registry.models.get(alias)
        if record and record.stopped:
            return PoolError(Code.MODEL_NOT_READY, f"{alias!r} is stopped. Load it to use it.", retry_after_s=60)
        return self._states[alias].blocked if alias in self._states else None

    def snapshot_of(self, stored: ModelRecord, survey: Survey, *, is_asked_for: bool = False) -> ModelSnapshot:
        """What the reconciler would see, if this were the model's record. It changes nothing."""
        alias, now = stored.spec.alias, time.monotonic()
        state = self._states.get(alias) or _ModelState()
        instances = [each for each in self.fleet.instances_of(alias) if not stored.is_canary(each)]
        record, staying = self._as_of_now(stored, instances), [each for each in instances if not each.leaving]
        scale = autoscaler.rescale(state.scale, record.spec, staying, now, self.config.manager)
        return ModelSnapshot(
            record=record,
            instances=instances,
            scale=autoscaler.on_demand(scale, now) if is_asked_for else scale,
            sites=self.fleet.sites,
            store_id=self.term.store_id,
            new_id=new_instance_id,
            survey=lambda: survey,
            knows_all_workers=self.knows_all_workers,
            batch_replicas=state.batch_replicas,
            now=time.time(),
        )

    def mark_due(self, aliases: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(aliases))
        if self._due:
            self._wake.set()

    def mark_all_due(self) -> None:
        self.mark_due([*self._registry.models, *self.fleet.models()])

    def mark_unsettled_due(self) -> None:
        self.mark_due(self._unsettled)
        if self._room_changed:
            self._room_changed = False
            self.mark_due(self._pending)

    def demand(self, alias: str) -> None:
        state = self._states[alias]
        state.scale = autoscaler.on_demand(state.scale, time.monotonic())
        self.mark_due([alias])

    def set_batch_replicas(self, alias: str, count: int) -> None:
        """How many instances the model's batch lines could keep busy."""
        if (count or alias in self._states) and self._states[alias].batch_replicas != count:
            self._states[alias].batch_replicas = count
            self.mark_due([alias])

    def tick(self) -> None:
        self._ticks += 1
        self.mark_unsettled_due()
        # Each tick checks only some models, since checking a whole large pool would delay placements and routes.
        aliases = list(dict.fromkeys([*self._registry.models, *self.fleet.models()]))
        share = aliases[self._ticks % _SWEEP_EVERY_TICKS :: _SWEEP_EVERY_TICKS]
        self._to_sweep.update((alias, None) for alias in share if alias not in self._pending)
        now = time.monotonic()
        self._to_sweep.update((alias, None) for alias, due_at in self._pending.items() if due_at <= now)
        self._wake.set()

    @restart_on_error
    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._due or self._to_sweep:
                until = time.monotonic() + _SLICE_S
                while (waiting := self._due or self._to_sweep) and time.monotonic() < until:
                    self.reconcile_model(next(iter(waiting)))
                await asyncio.sleep(0)

    def reconcile_due(self) -> None:
        for alias in list(self._due):
            self.reconcile_model(alias)

    def reconcile_model(self, alias: str) -> None:
        self._due.pop(alias, None)
        self._to_sweep.pop(alias, None)
        try:
            self._reconcile(alias)
        except Exception:
            log.exception("Reconciling %s failed. The other models go on.", alias)
        self._reconciled(alias)

    async def load(self, instance: InstanceReport) -> None:
        await asyncio.shield(self._courier.send(instance.worker_id, instance.model, load=[instance.id]))

    async def catch_up(self, instance: InstanceReport) -> None:
        """Wait until its worker has taken the orders given so far, and has reported afresh."""
        await asyncio.shield(self._courier.send(instance.worker_id, instance.model))

    def _note_room_change(self) -> None:
        self._room_changed = True

    def _reconcile(self, alias: str) -> None:
        if alias in self._registry.models.set_aside:
            # Its engines serve on as they are, until a newer manager takes over.
            self.feed.set_route(alias, route_of(alias, None, self.instances_of(alias), 0, None))
            return
        stored, state, now = self._registry.models.get(alias), self._states[alias], time.monotonic()
        instances = [each for each in self.fleet.instances_of(alias) if not (stored and stored.is_canary(each))]
        record = stored and self._as_of_now(stored, instances)
        scale = self._rescale(alias, record, now)
        refusing = {
            worker: evolve(self.fleet.sites[worker], closed=f"refused it ({said.rstrip('.')})")
            for worker, said in self._courier.refusals(alias).items()
            if worker in self.fleet.sites
        }
        short = {(each.worker_id, at) for each in instances if each.lacks_memory for at in each.allocation.devices}
        may_improve = now - state.improved_at >= _IMPROVE_EVERY_S or not short <= state.failed_on.keys()
        state.failed_on = {place: until for place, until in state.failed_on.items() if until > now}
        state.failed_on.update(dict.fromkeys(short, now + _AVOID_DEVICE_S))
        state.no_spares_on = {worker: until for worker, until in state.no_spares_on.items() if until > now} | {
            each.worker_id: now + _NO_SPARES_S
            for each in instances
            if each.spare and why_unfit(each, self.fleet.sites[each.worker_id])
        }

        def survey() -> Survey | None:
            assert record
            found = self.surveyor.known(record.spec)
            state.improved_at = now if found else state.improved_at
            return found

        snapshot = ModelSnapshot(
            record=record,
            instances=instances,
            scale=scale,
            sites=self.fleet.sites | refusing if refusing else self.fleet.sites,
            store_id=self.term.store_id,
            new_id=new_instance_id,
            survey=survey,
            may_place=self.roll_call.may_place(alias),
            knows_all_workers=self.knows_all_workers,
            replaced=self.fleet.replaced,
            may_improve=may_improve,
            failed_on=state.failed_on.keys(),
            no_spares_on=state.no_spares_on.keys(),
            batch_replicas=state.batch_replicas,
            replicas_needed=self._replicas_needed,
            now=time.time(),
        )
        plan = reconcile(snapshot)
        self._report_pending(alias, plan.blocked)
        self._courier.carry_out(alias, plan)
        state.canary_blocked = None
        if stored and stored.canary:
            for_canary = reconcile_canary(snapshot, stored, self.canary_instances(alias), self.surveyor.known)
            state.canary_blocked = for_canary.blocked
            self._courier.carry_out(alias, for_canary)
        if stored and with_findings(stored, instances) is not stored:
            table = self._registry.models
            self._registry.edit_later(
                lambda: [table.change(alias, with_findings(table[alias], instances))] if alias in table else []
            )
        if stored and plan.roll_back:
            self._rollbacks.begin(stored, plan.roll_back)
        self._schedule(alias, record, scale, improved=may_improve)
        serving_now = self.instances_of(alias)
        profile = self.profiles.of(alias, record, serving_now)
        route = route_of(alias, record, serving_now, scale.replicas, self._why_none(alias), profile)
        self.feed.set_route(
            alias, with_canary_route(route, stored, self.canary_instances(alias)) if route and stored else route
        )
        if record is None and not instances:
            del self._states[alias]
            self._courier.forget(alias)

    def _replicas_needed(self, alias: str) -> float:
        state = self._states.get(alias)
        return max(state.scale.replicas, state.batch_replicas) if state and state.scale else math.inf

    def _schedule(self, alias: str, record: ModelRecord | None, scale: autoscaler.Scale, *, improved: bool) -> None:
        """Note when to look at the model again, if nothing changes."""
        state = self._states[alias]
        self._unsettled.discard(alias)
        self._pending.pop(alias, None)
        if record is None:
            return
        if self._courier.refusals(alias) or not scale.is_settled(record.spec) or not (improved or state.blocked):
            self._unsettled.add(alias)
        elif state.blocked:
            self._pending[alias] = min(
                state.blocked_at + self.config.webhook.pending_after_s,
                self.surveyor.good_until(record.spec),
                time.monotonic() + (_SWEEP_MARGIN_S if record.spec.awake_hours else _PENDING_CHECK_EVERY_S),
            )

    def _rescale(self, alias: str, record: ModelRecord | None, now: float) -> autoscaler.Scale:
        state = self._states[alias]
        before = state.scale
        if record is None:
            state.scale = None
            return autoscaler.Scale(replicas=0, needed_at=now)
        staying = [each for each in self.instances_of(alias) if not each.leaving]
        state.scale = scale = autoscaler.rescale(before, record.spec, staying, now, self.config.manager)
        if before and scale.replicas != before.replicas:
            load = plural(sum(each.load for each in staying), "request")
            message = f"{alias} now needs {plural(scale.replicas, 'replica')}, with {load} running or waiting"
            self._events.emit(EventKind.SCALED, message, model=alias)
        return scale

    def _why_none(self, alias: str) -> PoolError | None:
        """The error for a model without targets.

        While a worker is lost, requests wait, since it may come back with room.
        """
        error = self.shortage_of(alias)
        if error and any(member.lost for member in self.fleet.members.values()):
            return PoolError(Code.MODEL_NOT_READY, error.message)
        return error

    def _report_pending(self, alias: str, blocked: PoolError | None) -> None:
        state = self._states[alias]
        if blocked and not state.blocked:
            self._events.emit(EventKind.PENDING, f"{alias} is pending: {blocked.message}", model=alias)
            state.blocked_at = time.monotonic()
        elif blocked and (lasted_s := time.monotonic() - state.blocked_at) >= self.config.webhook.pending_after_s:
            message = f"{alias} has been pending for {lasted_s:.0f} s: {blocked.message}"
            self._events.emit(EventKind.STILL_PENDING, message, model=alias, duration_s=lasted_s)
            state.blocked_at = math.inf
        state.blocked = blocked

    def _as_of_now(self, record: ModelRecord, instances: list[InstanceReport]) -> ModelRecord:
        """A model is always on during its hours, which begin early by the time that a start takes."""
        spec = record.spec
        if not spec.awake_hours:
            return record
        start_s = max((each.start_s for each in instances if each.start_s), default=_ASSUMED_START_S)
        is_open = are_open(spec.awake_hours, spec.timezone, time.time(), 1.5 * start_s + _SWEEP_MARGIN_S)
        if not is_open:
            return record
        return evolve(record, defined=evolve(record.defined, always_on=True, min_replicas=spec.min_replicas or 1))
