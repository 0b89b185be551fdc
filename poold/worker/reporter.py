"""Makes the reports on a worker's instances. One that has not changed stays the same object, which is cheap to see."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from attrs import evolve

from poold.models.instance import Holdup, InstanceReport
from poold.util.units import GIB
from poold.worker.instance.instance import Instance
from poold.worker.scheduler import Scheduler
from poold.worker.scheduling.ledger import Ledger
from poold.worker.views import report_of

# The statistics of an instance at rest still decay. The rivals of a dormant one are this old at most, since
# otherwise each swap would change the reports and the routes of all the unloaded models on its GPU.
_FRESH_S = 60


class _Kept(NamedTuple):
    inputs: object
    report: InstanceReport


class Reporter:
    def __init__(
        self, worker_id: str, instances: Mapping[str, Instance], scheduler: Scheduler, now: Callable[[], float]
    ) -> None:
        self._worker_id = worker_id
        self._instances = instances
        self._scheduler = scheduler
        self._now = now
        self._kept: dict[str, _Kept] = {}
        self._bases: dict[str, _Kept] = {}
        self._reports: dict[str, InstanceReport] = {}
        self._names: dict[str, str] = {}
        self._made_for: object = None

    def names(self) -> dict[str, Instance]:
        """A model's first instance is named by the alias, and the next takes that name when it leaves."""
        seen: Counter[str] = Counter()
        names = {}
        for instance in sorted(self._instances.values(), key=lambda each: each.record.leaving):
            alias = instance.spec.alias
            seen[alias] += 1
            names[alias if seen[alias] == 1 else f"{alias}~{seen[alias]}"] = instance
        return names

    def all(self) -> dict[str, InstanceReport]:
        """By name."""
        ledger, live = self._scheduler.ledger(), self._scheduler.live
        # An instance that has become dormant needs one last report.
        made_for = self._scheduler.roster, {key: live[key].record.leaving for key in live}, self._outlook(ledger)
        if made_for != self._made_for:
            names = self.names()
            self._names = {instance.id: name for name, instance in names.items()}
            self._reports = {name: self.on(instance, name, ledger) for name, instance in names.items()}
            self._made_for = made_for
        else:
            for key, instance in live.items():
                self._reports[self._names[key]] = self.on(instance, self._names[key], ledger)
        return dict(self._reports)

    def on(self, instance: Instance, name: str, ledger: Ledger) -> InstanceReport:
        scheduler, now, kept = self._scheduler, self._now(), self._kept.get(instance.id)
        decision, occupant = scheduler.decision, ledger.occupants.get(instance.id)
        if occupant:
            rivals, holdup, unfit = ledger.rivals(occupant), ledger.holdup(occupant), decision.hopeless.get(instance.id)
            waiting_for, contested = decision.waits.get(instance.id), instance.id in decision.contested
            seen: object = occupant, rivals, holdup, unfit, waiting_for, contested, now // _FRESH_S
        else:
            seen = self._outlook(ledger)
        inputs = (name, instance.change_count, seen) if scheduler.is_at_rest(instance) else None
        if kept and inputs and kept.inputs == inputs:
            return kept.report
        if not occupant:
            occupant = scheduler.view_of(instance)
            rivals, holdup, unfit = ledger.rivals(occupant), Holdup.NOTHING, ledger.unfit_device(occupant)
            waiting_for, contested = None, False
        report = report_of(
            instance,
            self._base(instance),
            occupant,
            alias=name,
            no_room=unfit and scheduler.too_little_room(instance, *unfit),
            waiting_for=waiting_for,
            rivals=rivals,
            holdup=holdup,
            now=now,
            contested=contested,
        )
        if kept and inputs and report == kept.report:
            report = kept.report
        self._kept[instance.id] = _Kept(inputs, report)
        return report

    def forget(self, instance: Instance) -> None:
        self._kept.pop(instance.id, None)
        self._bases.pop(instance.id, None)

    def _base(self, instance: Instance) -> InstanceReport:
        """Hashing a spec and working out a profile are too slow to do for every report."""
        record, kept = instance.record, self._bases.get(instance.id)
        inputs = record.assignment, record.engine.context, record.engine.warm_up_path, record.failures.remedies
        if kept is None or kept.inputs != inputs:
            expected = InstanceReport.expected(record.assignment, self._worker_id)
            kept = self._bases[instance.id] = _Kept(inputs, evolve(expected, profile=record.profile))
        return kept.report

    def _outlook(self, ledger: Ledger) -> object:
        """What decides whether a dormant instance could get room."""
        return self._now() // _FRESH_S, [size // GIB for size in ledger.room.values()], self._scheduler.always_on
