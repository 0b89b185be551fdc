"""Gives workers the orders that a plan calls for."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from poold.domain.errors import PoolError
from poold.domain.events import EventKind
from poold.manager.cluster.fleet import Fleet
from poold.manager.scheduling.plan import Plan
from poold.models.instance import Assignment, InstanceReport
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks
from poold.wire import operations as ops
from poold.wire.daemons import Orders
from poold.wire.term import Term

log = logging.getLogger(__name__)

_REFUSAL_LASTS_S = 5
_WAKE_EVERY_S = 1


class Courier:
    def __init__(
        self,
        term: Term,
        fleet: Fleet,
        worker: Callable[[str], ops.Peer],
        is_leading: Callable[[], bool],
        delivered: Callable[[str], None],
        events: EventFeed,
        tasks: Tasks,
    ) -> None:
        self._term = term
        self._fleet = fleet
        self._worker = worker
        self._is_leading = is_leading
        self._delivered = delivered
        self._events = events
        self._tasks = tasks
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._refused: dict[str, dict[str, tuple[float, str]]] = {}
        self._woke_at: dict[str, float] = {}

    def refusals(self, alias: str) -> dict[str, str]:
        """The errors of the workers that have lately refused an order about the model. They get no more for a while."""
        now = time.monotonic()
        if recent := {worker: each for worker, each in self._refused.pop(alias, {}).items() if each[0] > now}:
            self._refused[alias] = recent
        return {worker: said for worker, (_, said) in recent.items()}

    def forget(self, alias: str) -> None:
        self._refused.pop(alias, None)
        self._woke_at.pop(alias, None)

    def send(
        self,
        worker_id: str,
        alias: str,
        *,
        stop: Iterable[str] = (),
        assign: Iterable[Assignment] = (),
        load: Iterable[str] = (),
        why: str = "",
    ) -> asyncio.Task[None]:
        assign = tuple(assign)
        hashes = {each.id: each.spec.spec_hash() for each in assign}
        reasons = dict.fromkeys(stop, why)
        orders = Orders(
            term=self._term, stop=tuple(reasons), reasons=reasons, assign=assign, load=tuple(load), spec_hashes=hashes
        )
        return self._tasks.spawn(self._deliver(worker_id, alias, orders))

    def carry_out(self, alias: str, plan: Plan) -> None:
        fleet, refused = self._fleet, self.refusals(alias)

        def takes_no_orders(instance: InstanceReport) -> bool:
            member = fleet.members[instance.worker_id]
            return bool(member.unreachable) or instance.worker_id in refused or instance.id in member.expected

        stopping = set()
        for stop in plan.stop:
            for gone in (part for part in stop.instance.parts if not part.leaving):
                stopping.add(gone.id)
                if not takes_no_orders(gone):
                    message = f"removed {gone.model} from {gone.worker_id}: {stop.why}"
                    self._events.emit(EventKind.REMOVED, message, model=gone.model, worker_id=gone.worker_id)
                    fleet.expect_stop(gone)
                    self.send(gone.worker_id, gone.model, stop=[gone.id], why=stop.why)
                elif plan.place and plan.place.assignment.replaces == stop.instance.id:
                    # The replacement needs the room of the instance that could not be stopped.
                    plan.place = None
        for instance, assignment in plan.update:
            if not takes_no_orders(instance) and instance.id not in stopping:
                fleet.expect(instance)
                self.send(instance.worker_id, alias, assign=[assignment])
        if place := plan.place:
            self._events.emit(EventKind.PLACED, place.why, model=alias, worker_id=place.worker_id)
            for worker_id, assignment in ({place.worker_id: place.assignment} | place.others).items():
                fleet.expect(InstanceReport.expected(assignment, worker_id))
                self.send(worker_id, alias, assign=[assignment])
        # A sleeper is reported as asleep until it has woken, so without this limit every pass would repeat the order.
        for instance in plan.wake if time.monotonic() - self._woke_at.get(alias, 0) >= _WAKE_EVERY_S else ():
            if not takes_no_orders(instance):
                self._woke_at[alias] = time.monotonic()
                fleet.expect(instance)
                self.send(instance.worker_id, alias, load=[instance.id])

    async def _deliver(self, worker_id: str, alias: str, orders: Orders) -> None:
        async with self._locks[worker_id]:
            if not self._is_leading():
                # This manager may have been frozen and replaced, and the worker may not know the new term yet.
                return
            try:
                report = await self._worker(worker_id).call(ops.GIVE_ORDERS, orders)
            except PoolError as error:
                report = None
                log.warning("%s did not take the orders for %s: %s", worker_id, alias, error.message)
                self._refused.setdefault(alias, {})[worker_id] = time.monotonic() + _REFUSAL_LASTS_S, error.message
        if member := self._fleet.members.get(worker_id):
            for instance_id in (*orders.stop, *orders.load, *(each.id for each in orders.assign)):
                member.expected.pop(instance_id, None)
            if report and report.run == member.report.run:
                self._fleet.accept(member, report)
            self._fleet.refresh(worker_id)
        self._delivered(alias)
