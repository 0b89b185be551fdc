"""Takes hosts and single GPUs out of service, and back when their time is up."""

import time
from collections.abc import Callable, Iterable

from attrs import evolve

from poold.domain.errors import invalid
from poold.domain.events import EventKind
from poold.domain.gpus import GpuSet, label
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.placement import Site, place
from poold.manager.state.records import ModelRecord, WorkerRecord
from poold.manager.state.registry import Change, Registry
from poold.telemetry.events import EventFeed
from poold.wire import messages as m
from poold.wire.fleet import DrainRequest, UndrainRequest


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

        await self._amend(worker_id, drained)
        moving, stuck = await self._outlook(worker_id, gpus)
        message = f"{worker_id} {f'lends {label(gpus)}' if gpus else 'is draining'}"
        message += time.strftime(" until %F %H:%M %Z.", time.localtime(until)) if until else "."
        message += f" These cannot move: {', '.join(stuck)}." if stuck else ""
        return m.DrainReply(message=message, moving=moving, stuck=stuck)

    async def plan(self, request: UndrainRequest) -> m.DrainReply:
        """What a drain would do now."""
        self._record_of(request.worker_id)
        if request.gpu_id:
            self._check_present(request.worker_id, request.gpu_id)
        moving, stuck = await self._outlook(request.worker_id, request.gpu_id)
        return m.DrainReply(moving=moving, stuck=stuck)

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

    async def _outlook(self, worker_id: str, gpus: GpuSet | None) -> tuple[tuple[str, ...], dict[str, str]]:
        """The models that can leave these GPUs, and why each of the others cannot."""
        moving, stuck = [], {}
        if (site := self._fleet.sites.get(worker_id)) is None:
            return (), {}
        drained = evolve(site, lent=site.lent.union(gpus)) if gpus else evolve(site, draining=True)
        for instance in site.report.instances.values():
            if gpus and set(gpus).isdisjoint(instance.allocation.devices):
                continue
            record = self._registry.models.get(instance.model)
            whole = instance.member.group if instance.member else instance.id
            if instance.owner != self._controller.term.store_id and not instance.leaving:
                stuck[instance.model] = "It was not started by this manager. Stop it on the worker."
            elif (
                record
                and not instance.leaving
                and whole not in self._fleet.replaced
                and (why := await self._why_stuck(record, whole, drained))
            ):
                stuck[instance.model] = why
            else:
                moving.append(instance.model)
        return tuple(dict.fromkeys(moving)), stuck

    async def _why_stuck(self, record: ModelRecord, instance_id: str, drained: Site) -> str | None:
        survey = await self._controller.surveyor.within(record.spec, 2)
        own = [
            part.id
            for each in self._fleet.instances_of(record.spec.alias)
            if each.id == instance_id
            for part in each.parts
        ]
        placement = place(record.spec, survey, (self._fleet.sites | {drained.id: drained}).values(), own)
        return None if placement.best else placement.why_none(record.spec).message


def lent_in(record: WorkerRecord | None) -> frozenset[int]:
    return frozenset(map(int, record.lent_gpus if record else ()))


def _as_of(record: WorkerRecord, now: float) -> WorkerRecord:
    if record.drained_until and record.drained_until <= now:
        record = evolve(record, draining=False, drained_until=None)
    return evolve(record, lent_gpus={at: until for at, until in record.lent_gpus.items() if not until or until > now})
