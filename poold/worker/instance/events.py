"""Writes an instance's transitions and failures to the event feed."""

from poold.domain.events import EventKind
from poold.domain.gpus import label
from poold.domain.models.level import Level
from poold.telemetry.events import EventFeed
from poold.util.units import plural
from poold.worker.instance.record import InstanceRecord
from poold.worker.scheduling.decision import Step


class EventReporter:
    def __init__(self, record: InstanceRecord, events: EventFeed, host: str) -> None:
        self._record = record
        self._events = events
        self._host = host
        self._name = record.assignment.spec.alias

    def transition(
        self, kind: EventKind, step: Step | None, took_s: float, level: Level | None, note: str = ""
    ) -> None:
        """`kind` is also the verb. A transition that was adopted half done has no `step`."""
        why = f" {step.why}" if step and step.why else ""
        how = f"level {level.value}, {took_s:.1f} s" if level else f"{took_s:.1f} s"
        self._events.emit(
            EventKind.EVICTED if step and step.evicts else kind,
            f"{kind} {self._name} on {self._place}{why} ({how}{note and f', {note}'})",
            model=self._name,
            level=level,
            duration_s=took_s,
        )

    def failure(self, kind: EventKind, cause: str) -> None:
        crashes = plural(self._record.failures.crashes, "time")
        what = {
            EventKind.START_FAILED: f"cannot start on {self._place}",
            EventKind.CRASH_LOOP: f"failed {crashes} on {self._place}, and is given up",
            EventKind.CRASHED: f"failed on {self._place}, and will restart",
        }
        self._events.emit(kind, f"{self._name} {what[kind]}: {cause}", model=self._name)

    def adapter(self, name: str) -> None:
        verb = "loaded" if name in self._record.adapters.given else "unloaded"
        message = (
            self._record.adapters.errors.get(name) or f"{verb} the adapter {name} of {self._name} on {self._place}"
        )
        self._events.emit(EventKind.ADAPTER_CHANGED, message, model=self._name)

    @property
    def _place(self) -> str:
        devices = self._record.assignment.allocation.devices
        return f"{self._host} {label(devices)}" if devices else self._host
