"""Where an instance's lifecycle meets the other hosts of its group."""

from contextlib import AbstractAsyncContextManager, nullcontext

from poold.domain.failures import EngineFailure
from poold.domain.models.level import Level
from poold.worker.scheduling.ledger import Occupant


class Span:
    """That of an instance on one host, which has nobody to keep in step with. `worker/group/` has the others."""

    lost: EngineFailure | None = None
    """Set if the rest of the group is gone, which ends this engine too."""
    summoned = 0
    """For a member other than rank 0: the epoch for which it is to start or wake now."""

    def around_work(self) -> AbstractAsyncContextManager[object]:
        """Entered for the work of the instance's present phase."""
        return nullcontext()

    def planned(self, yield_to: Level | None) -> None:
        """Called after each run of the planner, with the level to which it needs the whole group to go."""

    def adjust(self, occupant: Occupant) -> Occupant:
        return occupant

    def exited(self, failure: EngineFailure | None) -> EngineFailure | None:
        """Returns the failure if it counts on this host."""
        return failure
