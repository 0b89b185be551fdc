"""An instance's place in the line for its GPUs."""

import math

from attrs import define

from poold.worker.instance.lifecycle import Phase, Trigger
from poold.worker.scheduling.decision import Step

_LONGEST_HOLD_OFF_S = 3600
# After a failed start, its neighbours get the GPU for so many times as long.
_PROBATION = 9


@define(kw_only=True)
class Turn:
    """`Occupant` says what the fields mean to the planner. None of them outlives poold."""

    awake_since: float
    lost_gpu_at: float
    urgent: bool
    """It is in line although no request waits."""
    has_spilled: bool = False
    """A request has waited for it, and has gone elsewhere."""
    overdue: bool = False
    yielding: bool = False
    yielding_since: float = 0
    overtime: bool = False
    """It admits requests although it has to yield."""
    probation_until: float = -math.inf
    warm_start_at: float = -math.inf
    _gave_way: int = 0
    _failed_start_s: float = 0

    def leave(self, phase: Phase, trigger: Trigger, step: Step | None, took_s: float, now: float) -> None:
        if trigger in (Trigger.LAUNCH, Trigger.WAKE):
            self.overdue = step is not None and step.overdue
        elif phase is Phase.ACTIVE and not (step and step.keeps_place):
            self.lost_gpu_at = now
        elif phase is Phase.LAUNCHING and trigger is Trigger.DONE:
            self._gave_way, self.probation_until = 0, -math.inf
        elif phase is Phase.LAUNCHING and trigger is Trigger.UNLOAD:
            # Otherwise a neighbour that is used every minute would be evicted, and would end this start, for ever.
            self._gave_way += 1
            self.warm_start_at = now + min((2 ** min(self._gave_way, 20) - 1) * took_s, _LONGEST_HOLD_OFF_S)
        self._failed_start_s = took_s if phase is Phase.LAUNCHING else 0

    def begin(self, now: float) -> None:
        """An instance that woke only to reach a deeper sleep still serves the requests that came meanwhile."""
        self.awake_since = now
        self.urgent = self.has_spilled = self.yielding = self.overtime = False

    def put_on_probation(self, now: float) -> None:
        """This does nothing unless it was a start that failed."""
        if self._failed_start_s:
            self.probation_until = now + min(_PROBATION * self._failed_start_s, _LONGEST_HOLD_OFF_S)
