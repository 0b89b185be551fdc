"""The thin loop around the reconciler: it gathers each situation, and carries out the plan."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from attrs import define, evolve, field

from poold.config.schema import Config
from poold.domain import operations as ops
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.instance import Assignment, InstanceReport, new_instance_id
from poold.domain.messages import Orders
from poold.domain.operations import Peer
from poold.domain.tasks import Tasks
from poold.domain.term import Term
from poold.manager import autoscaler
from poold.manager.fleet import Fleet
from poold.manager.placement import Survey
from poold.manager.reconciler import Plan, Situation, reconcile
from poold.manager.records import ModelRecord
from poold.manager.registry import Change, Registry
from poold.manager.routing import RouteFeed, route_of, serving
from poold.manager.surveyor import Surveyor
from poold.telemetry.events import EventFeed

log = logging.getLogger(__name__)

_SWEEP_EVERY_TICKS = 20
_IMPROVE_EVERY_S = 2
_REFUSAL_LASTS_S = 5
_WAKE_EVERY_S = 1
_SLICE_S = 0.002
"""A registration takes several turns of the event loop, and waits this long at each."""


@define
class _Notes:
    """What is remembered about a model between passes. Losing it costs only time."""

    scale: autoscaler.Scale | None = None
    blocked: PoolError | None = None
    blocked_at: float = math.inf
    """When the blockage began, until it has been told that it lasts."""
    improved_at: float = 0
    woke_at: float = 0
    refused: dict[str, tuple[float, str]] = field(factory=dict)
    """By worker: until when it is left alone, and what it said."""


class Controller:
    def __init__(
        self,
        config: Config,
        term: Term,
        registry: Registry,
        events: EventFeed,
        connect: Callable[[str, str], Peer],
        tasks: Tasks,
    ) -> None:
        self.term = term
        self.fleet = Fleet(self.touch)
        self.feed = RouteFeed()
        self.surveyor = Surveyor(self.fleet, self.worker, tasks, lambda alias: self.touch([alias]))
        self.may_place: Callable[[ModelRecord], bool] = lambda _: True
        self.config = config
        self._registry = registry
        self._events = events
        self._connect = connect
        self._tasks = tasks
        self._notes: defaultdict[str, _Notes] = defaultdict(_Notes)
        self._due: dict[str, None] = {}
        self._to_sweep: dict[str, None] = {}
        """Models of which nothing is known to have changed. No edit waits for these."""
        self._restless: set[str] = set()
        """The models to look at on every tick."""
        self._wake = asyncio.Event()
        self._ticks = 0
        self._order_turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def worker(self, worker_id: str) -> Peer:
        member = self.fleet.members.get(worker_id)
        if member is None or member.lost:
            raise PoolError(Code.WORKER_UNAVAILABLE, f"The worker {worker_id} has left the pool.")
        return self._connect(worker_id, member.report.worker_url)

    def instances_of(self, alias: str) -> list[InstanceReport]:
        return serving(self._registry.models.get(alias), self.fleet.instances_of(alias), self.term.store_id)

    def why_short(self, alias: str) -> PoolError | None:
        """Why a model has fewer instances than it should."""
        record = self._registry.models.get(alias)
        if record and record.stopped:
            return PoolError(Code.MODEL_NOT_READY, f"{alias!r} is stopped. Load it to use it.", retry_after_s=60)
        return self._notes[alias].blocked if alias in self._notes else None

    def touch(self, aliases: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(aliases))
        if self._due:
            self._wake.set()

    def touch_all(self) -> None:
        self.touch([*self._registry.models, *self.fleet.models()])

    def touch_restless(self) -> None:
        self.touch(self._restless)

    def demand(self, alias: str) -> None:
        notes = self._notes[alias]
        notes.scale = autoscaler.on_demand(notes.scale, time.monotonic())
        self.touch([alias])

    def tick(self) -> None:
        self._ticks += 1
        self.touch_restless()
        # The sweep takes a few models on each tick, since all of a large pool's would hold up placements and routes.
        aliases = list(dict.fromkeys([*self._registry.models, *self.fleet.models()]))
        self._to_sweep.update(dict.fromkeys(aliases[self._ticks % _SWEEP_EVERY_TICKS :: _SWEEP_EVERY_TICKS]))
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._due or self._to_sweep:
                until = time.monotonic() + _SLICE_S
                while (waiting := self._due or self._to_sweep) and time.monotonic() < until:
                    self.attend(next(iter(waiting)))
                await asyncio.sleep(0)

    def attend_all(self) -> None:
        for alias in list(self._due):
            self.attend(alias)

    def attend(self, alias: str) -> None:
        self._due.pop(alias, None)
        self._to_sweep.pop(alias, None)
        try:
            self._attend(alias)
        except Exception:
            log.exception("Reconciling %s failed. The other models go on.", alias)

    def order(
        self,
        worker_id: str,
        alias: str,
        *,
        stop: Iterable[str] = (),
        assign: Iterable[Assignment] = (),
        load: Iterable[str] = (),
    ) -> asyncio.Task[None]:
        assign = tuple(assign)
        hashes = {each.id: each.spec.spec_hash() for each in assign}
        orders = Orders(term=self.term, stop=tuple(stop), assign=assign, load=tuple(load), spec_hashes=hashes)
        return self._tasks.spawn(self._deliver(worker_id, alias, orders))

    async def catch_up(self, instance: InstanceReport) -> None:
        """Wait until its worker has taken the orders given so far, and has reported afresh."""
        await asyncio.shield(self.order(instance.worker_id, instance.model))

    def _attend(self, alias: str) -> None:
        record, notes, now = self._registry.models.get(alias), self._notes[alias], time.monotonic()
        instances = self.fleet.instances_of(alias)
        scale = self._rescale(alias, record, now)
        notes.refused = {worker: each for worker, each in notes.refused.items() if each[0] > now}
        shunned = {
            worker: evolve(self.fleet.sites[worker], closed=f"refused it ({said.rstrip('.')})")
            for worker, (_, said) in notes.refused.items()
            if worker in self.fleet.sites
        }
        may_improve = now - notes.improved_at >= _IMPROVE_EVERY_S

        def survey() -> Survey | None:
            assert record
            found = self.surveyor.known(record.spec) if self.may_place(record) else None
            notes.improved_at = now if found else notes.improved_at
            return found

        plan = reconcile(
            Situation(
                record=record,
                instances=instances,
                scale=scale,
                sites=self.fleet.sites | shunned if shunned else self.fleet.sites,
                store_id=self.term.store_id,
                new_id=new_instance_id,
                survey=survey,
                replaced=self.fleet.replaced,
                may_improve=may_improve,
            )
        )
        self._note_blockage(alias, plan.blocked)
        self._carry_out(alias, plan)
        if record and not record.level2_failed:
            self._learn_distrust(record, instances)
        restless = record and (plan.blocked or notes.refused or not may_improve or not scale.is_settled(record.spec))
        (self._restless.add if restless else self._restless.discard)(alias)
        self.feed.set_route(
            alias, route_of(alias, record, self.instances_of(alias), scale.replicas, self._why_none(alias))
        )
        if record is None and not instances:
            del self._notes[alias]

    def _rescale(self, alias: str, record: ModelRecord | None, now: float) -> autoscaler.Scale:
        notes = self._notes[alias]
        before = notes.scale
        if record is None:
            notes.scale = None
            return autoscaler.Scale(replicas=0, needed_at=now)
        staying = [each for each in self.instances_of(alias) if not each.leaving]
        notes.scale = scale = autoscaler.rescale(before, record.spec, staying, now, self.config.manager)
        if before and scale.replicas != before.replicas:
            load = sum(each.load for each in staying)
            story = f"{alias} now needs {scale.replicas} replica(s), with {load} request(s) running or waiting"
            self._events.tell(EventKind.SCALED, story, model=alias)
        return scale

    def _why_none(self, alias: str) -> PoolError | None:
        """A lost worker may come back, and then there is room, so requests may as well wait."""
        error = self.why_short(alias)
        if error and any(member.lost for member in self.fleet.members.values()):
            return PoolError(Code.MODEL_NOT_READY, error.message)
        return error

    def _note_blockage(self, alias: str, blocked: PoolError | None) -> None:
        notes = self._notes[alias]
        if blocked and not notes.blocked:
            self._events.tell(EventKind.PENDING, f"{alias} is pending: {blocked.message}", model=alias)
            notes.blocked_at = time.monotonic()
        elif blocked and (lasted_s := time.monotonic() - notes.blocked_at) >= self.config.webhook.pending_after_s:
            story = f"{alias} has been pending for {lasted_s:.0f} s: {blocked.message}"
            self._events.tell(EventKind.STILL_PENDING, story, model=alias, duration_s=lasted_s)
            notes.blocked_at = math.inf
        notes.blocked = blocked

    def _learn_distrust(self, record: ModelRecord, instances: list[InstanceReport]) -> None:
        alias = record.spec.alias

        def plan() -> Iterable[Change]:
            if self._registry.models.get(alias) is record:
                yield self._registry.models.change(alias, evolve(record, level2_failed=True))

        if any(each.level2_failed and each.launch_hash == record.launch_hash for each in instances):
            self._registry.edit_later(plan)

    def _carry_out(self, alias: str, plan: Plan) -> None:
        notes = self._notes[alias]

        def deaf(instance: InstanceReport) -> bool:
            member = self.fleet.members[instance.worker_id]
            return bool(member.unreachable) or instance.worker_id in notes.refused or instance.id in member.expected

        for stop in plan.stop:
            if not deaf(gone := stop.instance):
                story = f"removed {alias} from {gone.worker_id}: {stop.why}"
                self._events.tell(EventKind.REMOVED, story, model=alias, worker_id=gone.worker_id)
                self.fleet.expect_stop(gone)
                self.order(gone.worker_id, alias, stop=[gone.id])
            elif plan.place and plan.place.assignment.replaces == gone.id:
                # Its successor needs the room.
                plan.place = None
        stopping = {stop.instance.id for stop in plan.stop}
        for instance, assignment in plan.update:
            if not deaf(instance) and instance.id not in stopping:
                self.fleet.expect(instance)
                self.order(instance.worker_id, alias, assign=[assignment])
        if place := plan.place:
            self._events.tell(EventKind.PLACED, place.why, model=alias, worker_id=place.worker_id)
            self.fleet.expect(InstanceReport.expected(place.assignment, place.worker_id))
            self.order(place.worker_id, alias, assign=[place.assignment])
        # A sleeper reads as one until it has woken, so every pass would give the order again.
        for instance in plan.wake if time.monotonic() - notes.woke_at >= _WAKE_EVERY_S else ():
            if not deaf(instance):
                notes.woke_at = time.monotonic()
                self.fleet.expect(instance)
                self.order(instance.worker_id, alias, load=[instance.id])

    async def _deliver(self, worker_id: str, alias: str, orders: Orders) -> None:
        async with self._order_turns[worker_id]:
            if not self._registry.leading:
                # It may have been frozen, and the worker need not have heard of its successor yet.
                return
            try:
                report = await self.worker(worker_id).call(ops.GIVE_ORDERS, orders)
            except PoolError as error:
                report = None
                log.warning("%s did not take the orders for %s: %s", worker_id, alias, error.message)
                self._notes[alias].refused[worker_id] = time.monotonic() + _REFUSAL_LASTS_S, error.message
        if member := self.fleet.members.get(worker_id):
            for instance_id in (*orders.stop, *orders.load, *(each.id for each in orders.assign)):
                member.expected.pop(instance_id, None)
            if report and report.run == member.report.run:
                self.fleet.accept(member, report)
            self.fleet.refresh(worker_id)
        self.touch([alias])
