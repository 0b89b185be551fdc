"""The worker's own `Instance`, with timers in place of its task and its engine."""

from collections.abc import Callable
from typing import NamedTuple, cast

from attrs import evolve

from poold.domain.models.instance import InstanceReport, Level
from poold.engines.control import Probe
from poold.launchers.base import Handle
from poold.simulation.clock import Action, Clock
from poold.simulation.scenario import Timings
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase, Trigger
from poold.worker.instance.record import InstanceRecord
from poold.worker.scheduling.ledger import Occupant


class _HealthyDriver:
    """The attributes of a driver that are read outside an instance's task."""

    can_sleep = can_pause = True
    exited = False

    def __init__(self) -> None:
        self.measured: dict[int, int] = {}

    def watch(self, on_exit: Action) -> None:
        return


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
        super().__init__(
            record, cast(Driver, _HealthyDriver()), surroundings, lambda: clock.soon(self._follow_triggers)
        )
        self.base = base
        self.view: Occupant | None = None
        """The planner's view of the instance, cached until the instance changes."""
        self.reported: Reported | None = None
        self._clock = clock
        self._timings = timings
        self._entered = entered
        self._moves = 0
        self._paused_s = 0.0
        self._paused_at: float | None = None
        self._on_resume: list[Action] = []
        self._wake_task()

    def run_request(self, takes_s: float, done: Callable[[float], None]) -> None:
        """Call `done` once the engine has worked for `takes_s`, with the time for which it was paused meanwhile."""
        first = seen = self._paused_s

        def check() -> None:
            nonlocal seen
            if self._paused_at is not None:
                self._on_resume.append(check)
            elif seen < self._paused_s:
                seen = self._paused_s
                self._clock.at(due_at + seen - first, check)
            else:
                done(seen - first)

        due_at = self._clock.time + takes_s
        self._clock.at(due_at, check)

    def update_admission(self) -> None:
        self.view = None
        super().update_admission()

    def _load_changed(self) -> None:
        self.view = None
        super()._load_changed()

    def _follow_triggers(self) -> None:
        while trigger := self.pending_trigger():
            self._move(trigger)

    def _move(self, trigger: Trigger) -> None:
        left = self.phase
        self.enter(trigger)
        self.update_admission()
        self._moves = move = self._moves + 1
        if self.phase is Phase.LAUNCHING:
            self.record.engine = evolve(self.record.engine, process=Handle(pid=1, started=0, boot_id=""))
        self._count_pause()
        if (takes_s := self._work_takes_s()) is not None:
            self._clock.after(takes_s, lambda: self._finish_work(move))
        self._entered(self, left)

    def _count_pause(self) -> None:
        if self.record.sleep.paused and self._paused_at is None:
            self._paused_at = self._clock.time
        elif not self.record.sleep.paused and self._paused_at is not None:
            self._paused_s, self._paused_at = self._paused_s + self._clock.time - self._paused_at, None
            while self._on_resume:
                self._clock.soon(self._on_resume.pop())

    def _work_takes_s(self) -> float | None:
        timings = self._timings
        return {
            Phase.PREPARING: 0,
            Phase.LAUNCHING: timings.start_s,
            Phase.FALLING_ASLEEP: timings.sleep_s,
            Phase.WAKING: timings.wake1_s if self.record.sleep.depth is Level.SLEEP_1 else timings.wake2_s,
            Phase.EXITING: timings.stop_s,
        }.get(self.phase)

    def _finish_work(self, move: int) -> None:
        if move != self._moves:
            return
        record = self.record
        if self.phase is Phase.LAUNCHING:
            record.engine = evolve(record.engine, probe=Probe(path="", text="sound"))
            # The start has measured the cache. Only that fact matters here, and not the size.
            record.assignment = evolve(
                record.assignment, allocation=evolve(record.assignment.allocation, cache_bytes=1)
            )
        elif self.phase is Phase.EXITING:
            record.forget_process()
        self._move(Trigger.DONE)
        self._follow_triggers()
