"""A simulated worker: the real scheduler and instances, on the virtual clock."""

import math
from collections.abc import Callable, Iterable

from attrs import evolve

from poold.domain.gpus import Device, DeviceKind
from poold.domain.models.host import HostReport
from poold.domain.models.instance import Assignment, Holdup, InstanceReport
from poold.simulation.clock import Clock
from poold.simulation.instance import Reported, SimulatedInstance
from poold.simulation.scenario import Scenario
from poold.telemetry.events import EventFeed
from poold.util.units import GIB
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord
from poold.worker.scheduler import Scheduler
from poold.worker.scheduling.ledger import Ledger, Occupant
from poold.worker.views import occupant_of, report_of

_AMPLE_RAM = 1 << 60
# The statistics of an idle instance only decay, and slowly, so its report is reused for this long.
_STATS_VALID_S = 120

Entered = Callable[[SimulatedInstance, Phase], None]
Planned = Callable[[Iterable[SimulatedInstance]], None]


class GpuGroup:
    """The GPUs of one host that must be planned together. Groups share nothing but the sleepers' RAM."""

    ram_bytes = _AMPLE_RAM

    def __init__(self, devices: Iterable[Device], scenario: Scenario, clock: Clock, planned: Planned) -> None:
        config = scenario.config
        self.devices = {device.index: device for device in devices}
        self.instances: dict[str, SimulatedInstance] = {}
        self.scheduler = Scheduler(self.instances, self, lambda: config, clock.now, lambda: None)
        self.surroundings = InstanceContext(
            config=lambda: config,
            now=clock.now,
            events=EventFeed(),
            changed=self.kick,
            is_contended=lambda: self.scheduler.contended,
        )
        self.others: list[GpuGroup] = []
        """The groups with which it shares a limited RAM."""
        self._ram_held = 0
        self._empty = self.scheduler.ledger()
        self._sleep = config.sleep
        self._clock = clock
        self._planned = planned
        self._known: dict[str, tuple[tuple[str, ...], Holdup]] = {}
        self._kicked = False
        self._review_at = self._timer_at = math.inf

    def kick(self) -> None:
        if not self._kicked:
            self._kicked = True
            self._clock.soon(self._plan)

    def report(self, instance: SimulatedInstance) -> InstanceReport:
        """Building reports is slow, so each is cached until the instance or its rivals change."""
        now = self._clock.time
        occupant, (rivals, holdup) = self._view(instance), self._obstacles(instance)
        last, contested = instance.reported, instance.id in self.scheduler.decision.contested
        stands = last and last.view is occupant and now - last.at < _STATS_VALID_S
        if last and stands and _obstacles_in(last.report) == (rivals, holdup, contested):
            return last.report
        report = report_of(
            instance,
            instance.base,
            occupant,
            alias=instance.spec.alias,
            no_room=self.scheduler.no_room_for(instance),
            waiting_for=None,
            rivals=rivals,
            holdup=holdup,
            now=now,
            contested=contested,
        )
        instance.reported = Reported(report, occupant, now)
        return report

    def _view(self, instance: SimulatedInstance) -> Occupant:
        instance.view = instance.view or occupant_of(instance, self.devices, self._sleep)
        return instance.view

    def _obstacles(self, instance: SimulatedInstance) -> tuple[tuple[str, ...], Holdup]:
        if instance.id not in self._known:
            ledger, occupant = self._ledger(), self._view(instance)
            self._known[instance.id] = ledger.rivals(occupant), ledger.holdup(occupant)
        return self._known[instance.id]

    def _ledger(self) -> Ledger:
        occupants = {each.id: each.view or self._view(each) for each in self.instances.values()}
        ram = self._empty.ram_budget - sum(each._ram_held for each in self.others)
        return evolve(self._empty, occupants=occupants, ram_budget=ram)

    def _plan(self) -> None:
        self._kicked = False
        self._review_at = self.scheduler.act(self._ledger(), self._clock.time) or math.inf
        if self.others:
            self._ram_held = sum(each.ram for each in map(self._view, self.instances.values()) if each.holds_ram)
        self._set_timer()
        self._known.clear()
        self._planned(self.instances.values())

    def _set_timer(self) -> None:
        if self._review_at < self._timer_at:
            self._timer_at = self._review_at
            self._clock.at(self._timer_at, self._review)

    def _review(self) -> None:
        if self._clock.time >= self._timer_at:
            self._timer_at = math.inf
            if self._clock.time >= self._review_at:
                self.kick()
            else:
                self._set_timer()


class SimulatedHost:
    def __init__(
        self, name: str, gpus: int, scenario: Scenario, clock: Clock, entered: Entered, planned: Planned
    ) -> None:
        size = int(scenario.gpu_gib * GIB)
        devices = [Device(index=index, kind=DeviceKind.SIMULATED, total_bytes=size) for index in range(gpus)]
        are_linked = any(spec.fewest_gpus > 1 for spec in scenario.models.values())
        groups = [devices] if are_linked else [[device] for device in devices]
        self.id = name
        self._groups = [GpuGroup(group, scenario, clock, planned) for group in groups]
        for group in self._groups if scenario.config.worker.sleep_ram_gib is not None else ():
            group.others = [each for each in self._groups if each is not group]
        self._base = HostReport(
            worker_id=name,
            gpu_info=tuple(devices),
            reserve_bytes=int(scenario.config.worker.reserve_gib * GIB),
            engines=tuple({spec.engine for spec in scenario.models.values()}),
            cached_models=tuple(spec.model_name for spec in scenario.models.values() if spec.model_name),
        )
        self._timings = scenario.timings
        self._clock = clock
        self._entered = entered

    def add(self, assignment: Assignment) -> tuple[SimulatedInstance, GpuGroup]:
        group = next(group for group in self._groups if assignment.allocation.devices[0] in group.devices)
        record = InstanceRecord(assignment=assignment, created_at=self._clock.time, wanted=assignment.warm)
        base = InstanceReport.expected(assignment, self.id)
        instance = SimulatedInstance(record, group.surroundings, self._clock, self._timings, base, self._entered)
        group.instances[instance.id] = instance
        group.kick()
        return instance, group

    def report(self) -> HostReport:
        reports = {each.id: group.report(each) for group in self._groups for each in group.instances.values()}
        return evolve(self._base, instances=reports)


def _obstacles_in(report: InstanceReport) -> tuple[tuple[str, ...], Holdup, bool]:
    return report.rivals, report.holdup, report.contested
