"""The worker's own `Instance`, with timers in place of its task and its engine."""

from collections.abc import Callable
from typing import NamedTuple, cast

from poold.domain.models.instance import InstanceReport, Level
from poold.engines.control import Probe
from poold.launchers.base import Handle
from poold.simulation.clock import Clock
from poold.simulation.scenario import Timings
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase, Trigger
from poold.worker.instance.record import InstanceRecord
from poold.worker.scheduling.ledger import Occupant


class _HealthyDriver:
    """The attributes of a driver that are read outside an instance's task."""

    can_sleep = True
    exited = False

    def __init__(self) -> None:
        self.measured: dict[int, int] = {}


class Reported(NamedTuple):
    report: InstanceReport
    view: Occupant
    at: float


class SimulatedInstance(Instance):
    def __init__(
        self,
        record: InstanceRecord,
        surroundings: InstanceContext,
        clock: Clock,
        timings: Timings,
        base: InstanceReport,
        entered: Callable[["SimulatedInstance", Phase], None],
    ) -> None:
        """`entered` is called after each change of phase, with the phase that was left."""
        super().__init__(record, cast(Driver, _HealthyDriver()), surroundings)
        self.base = base
        self.view: Occupant | None = None
        """The planner's view of the instance, cached until the instance changes."""
        self.reported: Reported | None = None
        self._clock = clock
        self._timings = timings
        self._entered = entered
        self._moves = 0
        self._wake_task()

    def _wake_task(self) -> None:
        self._update_admission()
        self._clock.soon(self._follow_triggers)

    def _update_admission(self) -> None:
        self.view = None
        super()._update_admission()

    def _load_changed(self) -> None:
        self.view = None
        if self.phase is not Phase.ACTIVE:
            self._clock.soon(self._follow_triggers)
        self._context.load_changed(self)

    def _follow_triggers(self) -> None:
        while trigger := self._pending_trigger():
            self._move(trigger)

    def _move(self, trigger: Trigger) -> None:
        left = self.phase
        self._enter(trigger)
        self._update_admission()
        self._moves = move = self._moves + 1
        if self.phase is Phase.LAUNCHING:
            self.record.process = Handle(pid=1, started=0, boot_id="")
        if (takes_s := self._work_takes_s()) is not None:
            self._clock.after(takes_s, lambda: self._finish_work(move))
        self._entered(self, left)

    def _work_takes_s(self) -> float | None:
        timings = self._timings
        return {
            Phase.PREPARING: 0,
            Phase.LAUNCHING: timings.start_s,
            Phase.FALLING_ASLEEP: timings.sleep_s,
            Phase.WAKING: timings.wake1_s if self.record.depth is Level.SLEEP_1 else timings.wake2_s,
            Phase.EXITING: timings.stop_s,
        }.get(self.phase)

    def _finish_work(self, move: int) -> None:
        if move != self._moves:
            return
        record = self.record
        if self.phase is Phase.LAUNCHING:
            record.has_run, record.probe = True, Probe(path="", text="sound")
            self.idle_since = self._now()
        elif self.phase is Phase.EXITING:
            record.set_exited()
        self._move(Trigger.DONE)
        self._follow_triggers()
