"""What rank 0 and the other members have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from poold.config.schema import Config
from poold.util.tasks import ChangeSignal
from poold.worker.instance.instance import Instance
from poold.worker.instance.span import Span
from poold.worker.scheduler import Scheduler

EXCHANGE_EVERY_S = 1
_STILLNESS_WAIT_S = 10
_STILLNESS_CHECK_S = 0.05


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

    @abstractmethod
    async def run(self) -> None:
        """Runs beside the instance's own task, and never returns."""

    @property
    def _timeout_s(self) -> float:
        """After this much silence, the manager takes a host for lost too."""
        return self._config().cluster.heartbeat_timeout_s

    async def _until_still(self) -> None:
        """Other models may move while a start waits for the other hosts, and would falsify its measurement.

        The wait has a bound, since the member of another group may be waiting for this start.
        """
        deadline = self._now() + _STILLNESS_WAIT_S
        while self._now() < deadline:
            ledger = self._scheduler.ledger()
            if not ledger.movers(ledger.occupants[self._instance.id]):
                return
            await asyncio.sleep(_STILLNESS_CHECK_S)
