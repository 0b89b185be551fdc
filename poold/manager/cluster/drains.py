"""Takes hosts and single GPUs out of service, and back when their time is up."""

import asyncio
import time
from collections.abc import Callable, Iterable

from attrs import evolve

from poold.domain.errors import invalid
from poold.domain.events import EventKind
from poold.domain.gpus import GpuSet, label
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.canaries import canary_snapshot
from poold.manager.scheduling.plan import ModelSnapshot
from poold.manager.scheduling.rehearsal import Forecast, Rehearsal
from poold.manager.state.records import ModelRecord, WorkerRecord
from poold.manager.state.registry import Change, Registry
from poold.models.instance import InstanceReport
from poold.telemetry.events import EventFeed
from poold.wire import messages as m
from poold.wire.fleet import DrainRequest, UndrainRequest

_SURVEY_S = 2


class Drains:
    def __init__(
        self, registry: Registry, controller: Controller, events: EventFeed, record_of: Callable[[str], WorkerRecord]
    ) -> None:
        """`record_of` raises for a worker that is not known."""
        self._registry = registry
        self._controller = controller
        self._fleet = controller.fleet
        self._events = events
        self._record_of = record_of

    async def drain(self, request: DrainRequest) -> m.DrainReply:
        worker_id, gpus, until = request.worker_id, request.gpu_id, request.for_s and time.time() + request.for_s

        def drained(record: WorkerRecord) -> WorkerRecord:
            if not gpus:
                return evolve(record, draining=True, drained_until=until)
            self._check_present(worker_id, gpus)
            return evolve(record, lent_gpus=record.lent_gpus | dict.fromkeys(map(str, gpus), until))

        # This also reads the models' files, so that the models then take their places in the order that it assumes.
        outlook = await self._outlook(worker_id, gpus)
        await self._amend(worker_id, drained)
        message = f"{worker_id} {f'lends {label(gpus)}' if gpus else 'is draining'}"
        message += time.strftime(" until %F %H:%M %Z.", time.localtime(until)) if until else "."
        message += f" These cannot move: {', '.join(outlook.stuck)}." if outlook.stuck else ""
        return evolve(outlook, message=message)

    async def plan(self, request: UndrainRequest) -> m.DrainReply:
        """What a drain would do now."""
        self._record_of(request.worker_id)
        if request.gpu_id:
            self._check_present(request.worker_id, request.gpu_id)
        return await self._outlook(request.worker_id, request.gpu_id)

    async def undrain(self, request: UndrainRequest) -> m.Done:
        worker_id, gpus = request.worker_id, request.gpu_id

        def undrained(record: WorkerRecord) -> WorkerRecord:
            if not gpus and record.draining:
                return evolve(record, draining=False, drained_until=None)
            if not gpus:
                return evolve(record, lent_gpus={})
            if record.draining and not record.lent_gpus:
                raise invalid(f"The whole of {worker_id} is drained. Undrain it without naming a GPU.", "gpu_id")
            return evolve(
                record, lent_gpus={at: until for at, until in record.lent_gpus.items() if int(at) not in gpus}
            )

        await self._amend(worker_id, undrained)
        message = f"{worker_id} {f'uses {label(gpus)}' if gpus else 'takes work'} again."
        lent = lent_in(self._record_of(worker_id))
        return m.Done(message=f"{message} It still lends {label(lent)}." if lent else message)

    def expire(self) -> None:
        table = self._registry.workers

        def plan() -> Iterable[Change]:
            return [table.change(worker_id, _as_of(record, time.time())) for worker_id, record in table.items()]

        if any(_as_of(each, time.time()) != each for each in table.values() if each.drained_until or each.lent_gpus):
            self._registry.edit_later(plan)

    def follow_record(self, worker_id: str) -> None:
        member, record = self._fleet.members.get(worker_id), self._registry.workers.get(worker_id)
        if member is None or record is None:
            return
        lent = lent_in(record)
        news = (
            (member.draining != record.draining, "is draining" if record.draining else "takes work again"),
            (lent - member.lent, f"lends {label(lent - member.lent)}"),
            (member.lent - lent, f"takes back {label(member.lent - lent)}"),
        )
        if changes := [what for holds, what in news if holds]:
            member.draining, member.lent = record.draining, lent
            self._events.emit(EventKind.WORKER_CHANGED, f"{worker_id} {' and '.join(changes)}", worker_id=worker_id)
            self._fleet.refresh(worker_id)
            self._controller.mark_unsettled_due()

    async def _amend(self, worker_id: str, amend: Callable[[WorkerRecord], WorkerRecord]) -> None:
        await self._registry.edit(lambda: [self._registry.workers.change(worker_id, amend(self._record_of(worker_id)))])
        self._controller.reconcile_due()

    def _check_present(self, worker_id: str, gpus: GpuSet) -> None:
        if member := self._fleet.members.get(worker_id):
            present = [each.index for each in member.report.gpu_info if each.index >= 0]
            if absent := set(gpus) - set(present):
                raise invalid(f"gpu_id names {label(absent)}, but {worker_id} has {label(present)}.", "gpu_id")

    async def _outlook(self, worker_id: str, gpus: GpuSet | None) -> m.DrainReply:
        """Where the models on these GPUs will go, and why each of the others has to stay."""

        def is_in_the_way(part: InstanceReport) -> bool:
            return part.worker_id == worker_id and not (gpus and set(gpus).isdisjoint(part.allocation.devices))

        if (site := self._fleet.sites.get(worker_id)) is None:
            return m.DrainReply()
        affected = sorted({each.model for each in site.report.instances.values() if is_in_the_way(each)})
        records = [record for alias in affected if (record := self._registry.models.get(alias))]
        snapshots = [each for group in await asyncio.gather(*map(self._snapshots, records)) for each in group]
        site = self._fleet.sites.get(worker_id, site)
        drained = evolve(site, lent=site.lent.union(gpus)) if gpus else evolve(site, draining=True)
        forecasts = await Rehearsal(self._fleet.sites | {worker_id: drained}, snapshots).play()

        places: dict[str, tuple[str, ...]] = {}
        stuck = {}
        for each in forecasts:
            assert each.snapshot.record
            alias = each.snapshot.record.spec.alias
            if each.offers:
                places[alias] = (*places.get(alias, ()), *map(str, each.offers))
            if any(is_in_the_way(part) for instance in each.instances for part in instance.parts):
                stuck[alias] = _why_stuck(each)
        for other in filter(is_in_the_way, site.staying):
            if other.owner != self._controller.term.store_id:
                stuck[other.model] = "It was not started by this manager. Stop it on the worker."
        moving = tuple(alias for alias in affected if alias not in stuck)
        doubts = tuple(doubt for each in forecasts for doubt in each.doubts)
        crowded = (offer for each in forecasts for offer in each.offers if offer.rank.must_evict)
        doubts += tuple(f"On {each}, {each.fit.spec.alias} will take turns with other models." for each in crowded)
        return m.DrainReply(moving=moving, places=places, stuck=stuck, warnings=doubts)

    async def _snapshots(self, record: ModelRecord) -> list[ModelSnapshot]:
        """Of the model, and of its canary."""
        controller, tried = self._controller, record.candidate or record
        survey = await controller.surveyor.within(record.spec, _SURVEY_S)
        of_canary = survey if tried is record else await controller.surveyor.within(tried.spec, _SURVEY_S)
        stable = controller.snapshot_of(record, survey)
        canary = canary_snapshot(stable, record, controller.canary_instances(record.spec.alias), lambda _: of_canary)
        return [stable, canary] if canary else [stable]


def _why_stuck(forecast: Forecast) -> str:
    failure = next((each.error for each in forecast.instances if each.error), "")
    return forecast.blocked.message if forecast.blocked else f"Its replacement does not serve. {failure}".strip()


def lent_in(record: WorkerRecord | None) -> frozenset[int]:
    return frozenset(map(int, record.lent_gpus if record else ()))


def _as_of(record: WorkerRecord, now: float) -> WorkerRecord:
    if record.drained_until and record.drained_until <= now:
        record = evolve(record, draining=False, drained_until=None)
    return evolve(record, lent_gpus={at: until for at, until in record.lent_gpus.items() if not until or until > now})
