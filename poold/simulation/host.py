"""A simulated worker: real supervisors, whose engines are timers."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NoReturn, Protocol

from attrs import define, evolve

from poold.domain.errors import Code, PoolError
from poold.domain.gpus import Device
from poold.domain.inference import Answer, Call, Sink
from poold.domain.models.level import Level
from poold.models.host import HostReport, SpareRoom
from poold.models.instance import Assignment, InstanceReport
from poold.simulation.engine import Moves, SimulatedEngine
from poold.simulation.outcome import Run
from poold.simulation.scenario import Scenario
from poold.telemetry.events import EventFeed
from poold.util.units import GIB
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord
from poold.worker.scheduling.ledger import Ledger
from poold.worker.supervisor import Supervisor
from poold.worker.views import level_of

_NEVER_S = 1e9


class HostObserver(Protocol):
    def planned(self, replicas: Iterable["Replica"]) -> None:
        """Their reports may have changed."""

    def overloaded(self, instance: Instance) -> None:
        """A request has come that finds all slots spoken for."""


@define(eq=False)
class Replica:
    instance: Instance
    group: "GpuGroup"
    seen_in: Phase = Phase.UNLOADED
    """The phase that the manager knows of."""

    def report(self, *, with_load: bool = True) -> InstanceReport:
        return self.group.report_on(self.instance, with_load=with_load)


class GpuGroup:
    """The GPUs of one host that must be planned together. Groups share nothing but the sleepers' RAM."""

    ram_bytes = 1 << 60

    def __init__(self, host: "SimulatedHost", devices: Iterable[Device]) -> None:
        self.devices = {device.index: device for device in devices}
        self.replicas: dict[str, Replica] = {}
        self.supervisor = Supervisor(
            host.config, self, EventFeed(), self._planned, _no_peer, epoch=asyncio.get_running_loop().time()
        )
        self._host = host
        self._ram_held = 0
        self._ledger: Ledger | None = None
        self._reports: dict[str, tuple[object, InstanceReport]] = {}

    def report_on(self, instance: Instance, *, with_load: bool) -> InstanceReport:
        """As of the last plan. Building reports is slow, so the load is brought up to date only where it matters."""
        if self._ledger is None:
            self._ledger, self._reports = self.supervisor.scheduler.ledger(), {}
        inputs = (
            instance.change_count,
            instance.idle_since,
            instance.slots.inflight,
            instance.slots.queued,
            self.supervisor.now() // 60,
        )
        kept = self._reports.get(instance.id)
        if kept is None or (with_load and kept[0] != inputs):
            kept = inputs, self.supervisor.reporter.on(instance, instance.spec.alias, self._ledger)
            self._reports[instance.id] = kept
        return kept[1]

    def add(self, record: InstanceRecord, engine: SimulatedEngine) -> Replica:
        replica = self.replicas[record.assignment.id] = Replica(self.supervisor.add(record, engine), self)
        self._ledger = None
        return replica

    def _planned(self) -> None:
        self._ledger, host = None, self._host
        if self._ram_held != self.supervisor.scheduler.ram_held:
            self._ram_held = self.supervisor.scheduler.ram_held
            host.share_ram()
        host.listener.planned(self.replicas.values())
        self.replicas = {key: each for key, each in self.replicas.items() if each.instance.phase is not Phase.STOPPED}


class SimulatedHost:
    """It is also its routers' `Backend`."""

    def __init__(self, machine: HostReport, scenario: Scenario, run: Run, listener: HostObserver) -> None:
        config, devices = scenario.config, list(machine.gpu_info)
        # No engine hangs here, and looking for one would fill the quiet hours of a trace with work.
        worker = evolve(config.worker, hang_timeout_s=_NEVER_S, reserve_gib=machine.reserve_bytes / GIB)
        room = machine.spare_room or SpareRoom(ram_bytes=int(scenario.sleep_ram_gib * GIB), disk_bytes=0)
        worker = evolve(worker, sleep_ram_gib=room.ram_bytes / GIB)
        self.config = evolve(config, node=evolve(config.node, id=machine.worker_id), worker=worker)
        self.listener = listener
        are_linked = any(spec.fewest_gpus > 1 for spec in scenario.models.values())
        parts: Sequence[list[Device]] = [devices] if are_linked else [[device] for device in devices]
        # The last group is for remote models.
        self.groups = [GpuGroup(self, part) for part in (*parts, [])]
        self._base = evolve(
            machine,
            engines=tuple({spec.engine for spec in scenario.models.values()}),
            cached_models=tuple(spec.model_name for spec in scenario.models.values() if spec.model_name),
            spare_room=room,
        )
        self._scenario = scenario
        self._run = run
        self._moves: Moves = {}
        self._disk = asyncio.Lock()

    def add(self, assignment: Assignment) -> Replica:
        if assignment.spare:
            self._run.spares.append(assignment.spec.alias)
        used = set(assignment.allocation.devices)
        group = next((each for each in self.groups if used & each.devices.keys()), self.groups[-1])
        record = InstanceRecord(assignment=assignment, created_at=group.supervisor.now(), wanted=assignment.warm)
        return group.add(record, SimulatedEngine(record, self._scenario, self._run, self._moves, self._disk))

    def share_ram(self) -> None:
        """Like a standby's RAM, that of the other groups is not there for a group's sleepers."""
        schedulers = [group.supervisor.scheduler for group in self.groups]
        held = sum(each.ram_held for each in schedulers)
        for each in schedulers:
            each.standby_bytes = held - each.ram_held

    def report(self) -> HostReport:
        reports = reports_of(each for group in self.groups for each in group.replicas.values())
        return evolve(self._base, instances={each.id: each for each in reports})

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        for group in self.groups:
            if found := group.supervisor.instances.get(instance):
                if found.slots.inflight + found.slots.queued >= found.record.slots:
                    self.listener.overloaded(found)
                came_at, was_cold = group.supervisor.now(), level_of(found) is Level.UNLOADED
                answer = await group.supervisor.infer(instance, call, sink)
                if was_cold and not found.spec.rules.is_remote:
                    self._run.found_cold.append(came_at)
                return answer
        raise PoolError(Code.MODEL_NOT_FOUND, "That instance has been stopped.")

    async def close(self) -> None:
        for group in self.groups:
            await group.supervisor.close()


def reports_of(replicas: Iterable[Replica], *, with_load: bool = True) -> list[InstanceReport]:
    return [each.report(with_load=with_load) for each in replicas if each.instance.phase is not Phase.STOPPED]


def _no_peer(url: str) -> NoReturn:
    raise AssertionError("No simulated instance spans hosts.")
