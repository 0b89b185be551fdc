"""What rank 0 and the other members have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from poold.config.schema import Config
from poold.domain.models.level import Level
from poold.util.tasks import ChangeSignal
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.span import Span
from poold.worker.scheduler import Scheduler

EXCHANGE_EVERY_S = 1
RISING = (Phase.LAUNCHING, Phase.WAKING)


class GroupSpan(Span, ABC):
    def __init__(
        self, instance: Instance, scheduler: Scheduler, config: Callable[[], Config], now: Callable[[], float]
    ) -> None:
        assert instance.record.assignment.member
        self._member = instance.record.assignment.member
        self._instance = instance
        self._scheduler = scheduler
        self._config = config
        self._now = now
        self._changes = ChangeSignal()
        self._has_begun = False

    @abstractmethod
    async def run(self) -> None:
        """Runs beside the instance's own task, and never returns."""

    @property
    def _timeout_s(self) -> float:
        """After this much silence, the manager takes a host for lost too."""
        return self._config().cluster.heartbeat_timeout_s

    @property
    def _is_gathering(self) -> bool:
        return self._instance.phase in RISING and not self._has_begun

    async def _begin(self) -> None:
        """Wait for the moves that a start or a wake must not overlap, and then keep further ones away.

        Hosts do this in the order of their ranks, and grant a sleep in that order too. So two groups never wait for
        each other.
        """
        while True:
            ledger = self._scheduler.ledger()
            if not ledger.obstacles(ledger.occupants[self._instance.id], Level.ACTIVE):
                break
            await self._changes.next()
        self._has_begun = True
        self._scheduler.kick()
