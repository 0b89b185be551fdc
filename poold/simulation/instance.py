"""The worker's own `Instance`, with timers in place of its task and its engine."""

from collections.abc import Callable
from typing import NamedTuple, cast

from poold.domain.instance import InstanceReport, Level
from poold.engines.base import Probe
from poold.simulation.clock import Clock
from poold.simulation.scenario import Timings
from poold.worker.driver import Driver
from poold.worker.instance import Instance, Surroundings
from poold.worker.ledger import Occupant
from poold.worker.lifecycle import Phase, Trigger
from poold.worker.record import ProcessId, Record


class _SoundEngine:
    """All that is asked of a driver outside an instance's task."""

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
        record: Record,
        surroundings: Surroundings,
        clock: Clock,
        timings: Timings,
        base: InstanceReport,
        entered: Callable[["SimulatedInstance", Phase], None],
    ) -> None:
        """`entered` is called after each change of phase, with the phase that was left."""
        super().__init__(record, cast(Driver, _SoundEngine()), surroundings)
        self.base = base
        self.view: Occupant | None = None
        """The planner's view of it, kept until something happens to it."""
        self.reported: Reported | None = None
        self._clock = clock
        self._timings = timings
        self._entered = entered
        self._moves = 0
        self._notice()

    def _notice(self) -> None:
        self._set_gate()
        self._clock.soon(self._follow_triggers)

    def _set_gate(self) -> None:
        self.view = None
        super()._set_gate()

    def _load_changed(self) -> None:
        self.view = None
        if self.phase is not Phase.ACTIVE:
            self._clock.soon(self._follow_triggers)
        self._around.load_changed(self)

    def _follow_triggers(self) -> None:
        while trigger := self._come_up():
            self._move(trigger)

    def _move(self, trigger: Trigger) -> None:
        left = self.phase
        self._enter(trigger)
        self._set_gate()
        self._moves = move = self._moves + 1
        if self.phase is Phase.LAUNCHING:
            self.record.process = ProcessId(pid=1, started=0, boot_id="")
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
            record.process, record.holds_ram = None, False
        self._move(Trigger.DONE)
        self._follow_triggers()
