"""The slots that batch lines borrow from an instance. Each is taken back as soon as anyone else needs it.

A line at a paid service keeps its slot, since to send it again would be to pay twice.
"""

import asyncio
from collections.abc import Callable

from poold.domain.errors import Code, PoolError
from poold.util.tasks import ChangeSignal
from poold.worker.serving.lease import Lease


class BatchSlots:
    def __init__(
        self, limit: Callable[[], int], changed: Callable[[], None], freed: Callable[[], None], *, is_paid: bool
    ) -> None:
        """`limit` gives the number of lines that may run now.

        `changed` is called when lines begin to wait with none running, and when the last line is gone.
        """
        self.running: dict[Lease, None] = {}
        self.queue: dict[Lease, None] = {}
        self.quiet_s = 0.0
        """For how long a model must have been unused before these lines may evict it."""
        self.kept = self.running if is_paid else {}
        """The running lines that never give way."""
        self._changed = changed
        self._freed = freed
        self._limit = limit
        self._revoked: set[Lease] = set()
        self._released = ChangeSignal()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.queue)

    async def acquire(self, key: str, quiet_s: float, now: float) -> Lease:
        lease, self.quiet_s = Lease(self, key, 0, now), quiet_s
        lease.waiter = granted = asyncio.get_running_loop().create_future()
        self.queue[lease] = None
        self.admit()
        if len(self.queue) == 1 and not self.running:
            self._changed()
        try:
            await granted
        except asyncio.CancelledError:
            lease.release()
            raise
        return lease

    def admit(self) -> None:
        while self.queue and len(self.running) < self._limit():
            del self.queue[lease := next(iter(self.queue))]
            if not lease.waiter.cancelled():
                self.running[lease] = None
                lease.waiter.set_result(None)

    def keep_at_most(self, count: int) -> None:
        """The newest lines give way first, since they lose the least work."""
        while not self.kept and len(self.running) > max(count, 0):
            next(reversed(self.running)).revoke(PoolError(Code.MODEL_NOT_READY, "The line gave way to other work."))

    def give_way(self) -> None:
        self.keep_at_most(0)

    def refuse_waiting(self, error: PoolError) -> None:
        for lease in list(self.queue):
            lease.revoke(PoolError(error.code, error.message))

    async def until_revoked_are_gone(self) -> None:
        await self._released.until(lambda: not self._revoked)

    def revoke(self, lease: Lease, error: PoolError) -> None:
        if lease in self.running:
            del self.running[lease]
            self._revoked.add(lease)
            lease.cancel(error)
        elif lease in self.queue:
            del self.queue[lease]
            if not lease.waiter.cancelled():
                lease.waiter.set_exception(error)

    def free(self, lease: Lease) -> None:
        self.running.pop(lease, None)
        self.queue.pop(lease, None)
        if lease in self._revoked:
            self._revoked.remove(lease)
            self._released.announce()
        self._freed()
        if not self.has_work:
            self._changed()
