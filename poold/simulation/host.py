"""A simulated worker: real supervisors, whose engines are timers."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NoReturn, Protocol

from attrs import define, evolve

from poold.domain.errors import Code, PoolError
from poold.domain.gpus import Device
from poold.domain.inference import Answer, Call, Sink
from poold.models.host import HostReport
from poold.models.instance import Assignment, Holdup, InstanceReport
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

# The statistics of an idle instance only decay, and slowly, so its report is reused for this long.
_STATS_VALID_S = 120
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
    _report: InstanceReport | None = None
    _made_from: object = None
    _made_at: float = 0

    def report(self) -> InstanceReport:
        """Building reports is slow, so each is kept until the instance or its rivals change."""
        instance, supervisor = self.instance, self.group.supervisor
        occupant, now = self.group.ledger().occupants[instance.id], supervisor.now()
        obstacles, slots = self.group.obstacles(instance.id), instance.slots
        contested = instance.id in supervisor.scheduler.decision.contested
        state = instance.phase, instance.record.leaving, instance.idle_since, slots.inflight, slots.queued
        inputs = occupant, obstacles, contested, state
        if self._report is None or inputs != self._made_from or now - self._made_at >= _STATS_VALID_S:
            self._report = supervisor.report_on(instance, instance.spec.alias, occupant, *obstacles)
            self._made_from, self._made_at = inputs, now
        return self._report


class GpuGroup:
    """The GPUs of one host that must be planned together. Groups share nothing but the sleepers' RAM."""

    ram_bytes = 1 << 60

    def __init__(self, host: "SimulatedHost", devices: Iterable[Device]) -> None:
        self.devices = {device.index: device for device in devices}
        self.replicas: dict[str, Replica] = {}
        self.supervisor = Supervisor(
            host.config, self, EventFeed(), self._planned, _no_peer, epoch=asyncio.get_running_loop().time()
        )
        self.ram_held = 0
        self._host = host
        self._ledger: Ledger | None = None
        self._obstacles: dict[str, tuple[tuple[str, ...], Holdup]] = {}

    def ledger(self) -> Ledger:
        """As of the last plan."""
        if self._ledger is None:
            self._ledger, self._obstacles = self.supervisor.scheduler.ledger(), {}
        return self._ledger

    def obstacles(self, instance_id: str) -> tuple[tuple[str, ...], Holdup]:
        ledger = self.ledger()
        if instance_id not in self._obstacles:
            occupant = ledger.occupants[instance_id]
            self._obstacles[instance_id] = ledger.rivals(occupant), ledger.holdup(occupant)
        return self._obstacles[instance_id]

    def add(self, record: InstanceRecord, engine: SimulatedEngine) -> Replica:
        replica = self.replicas[record.assignment.id] = Replica(self.supervisor.add(record, engine), self)
        self._ledger = None
        return replica

    def _planned(self) -> None:
        self._ledger, host = None, self._host
        if host.config.worker.sleep_ram_gib is not None:
            self.ram_held = sum(each.ram for each in self.ledger().occupants.values() if each.holds_ram)
            held = sum(group.ram_held for group in host.groups)
            for group in host.groups:
                # Like a standby's RAM, that of the other groups is not there for this one's sleepers.
                group.supervisor.scheduler.standby_bytes = held - group.ram_held
        host.listener.planned(self.replicas.values())
        self.replicas = {key: each for key, each in self.replicas.items() if each.instance.phase is not Phase.STOPPED}


class SimulatedHost:
    """It is also its routers' `Backend`."""

    def __init__(self, machine: HostReport, scenario: Scenario, run: Run, listener: HostObserver) -> None:
        config, devices = scenario.config, list(machine.gpu_info)
        # No engine hangs here, and looking for one would fill the quiet hours of a trace with work.
        worker = evolve(config.worker, hang_timeout_s=_NEVER_S, reserve_gib=machine.reserve_bytes / GIB)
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
        )
        self._timings_of = scenario.timings_of
        self._run = run
        self._moves: Moves = {}

    def add(self, assignment: Assignment) -> Replica:
        used = set(assignment.allocation.devices)
        group = next((each for each in self.groups if used & each.devices.keys()), self.groups[-1])
        record = InstanceRecord(assignment=assignment, created_at=group.supervisor.now(), wanted=assignment.warm)
        return group.add(
            record, SimulatedEngine(record, self._timings_of(assignment.spec.alias), self._run, self._moves)
        )

    def report(self) -> HostReport:
        reports = reports_of(each for group in self.groups for each in group.replicas.values())
        return evolve(self._base, instances={each.id: each for each in reports})

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        for group in self.groups:
            if found := group.supervisor.instances.get(instance):
                if found.slots.inflight + found.slots.queued >= found.record.slots:
                    self.listener.overloaded(found)
                return await group.supervisor.infer(instance, call, sink)
        raise PoolError(Code.MODEL_NOT_FOUND, "That instance has been stopped.")

    async def close(self) -> None:
        for group in self.groups:
            await group.supervisor.close()


def reports_of(replicas: Iterable[Replica]) -> list[InstanceReport]:
    return [each.report() for each in replicas if each.instance.phase is not Phase.STOPPED]


def _no_peer(url: str) -> NoReturn:
    raise AssertionError("No simulated instance spans hosts.")
