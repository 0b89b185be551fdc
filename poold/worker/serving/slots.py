"""An instance's request slots, and the queue for them."""

import asyncio
import math
from collections.abc import Callable, Iterator
from itertools import chain

from poold.domain.errors import Code, PoolError
from poold.worker.serving.batch_slots import BatchSlots
from poold.worker.serving.lease import BY_HAND, Lease

# Batch lines leave one in so many slots free, and take only one in so many of a model that clients use.
_KEPT_FREE = 16
_BESIDE_CLIENTS = 4


class _Queue:
    """Higher priorities go first. Within one, the keys take turns, and each key's requests keep their order."""

    def __init__(self) -> None:
        self.by_age: dict[Lease, None] = {}
        self._by_priority: dict[int, dict[str, dict[Lease, None]]] = {}

    def __len__(self) -> int:
        return len(self.by_age)

    def __iter__(self) -> Iterator[Lease]:
        return iter(self.by_age)

    def add(self, lease: Lease) -> None:
        self.by_age[lease] = None
        self._by_priority.setdefault(lease.priority, {}).setdefault(lease.key, {})[lease] = None

    def remove(self, lease: Lease) -> None:
        del self.by_age[lease]
        keys = self._by_priority[lease.priority]
        del keys[lease.key][lease]
        if not keys[lease.key]:
            del keys[lease.key]
        if not keys:
            del self._by_priority[lease.priority]

    def pop(self) -> Lease:
        keys = self._by_priority[max(self._by_priority)]
        key = next(iter(keys))
        keys[key] = keys.pop(key)
        lease = next(iter(keys[key]))
        self.remove(lease)
        return lease

    def displaced_by(self, key: str, priority: int) -> Lease | None:
        """The lease that gives up its place in a full queue, so that one key cannot shut the others out."""
        lowest = min(self._by_priority, default=priority + 1)
        if lowest > priority:
            return None
        keys = self._by_priority[lowest]
        longest = max(keys.values(), key=len)
        if lowest == priority and len(longest) <= len(keys.get(key, ())) + 1:
            return None
        return next(reversed(longest))


class Slots:
    """Issues an instance's leases.

    `changed` is called when the queue forms or empties, and when the last slot or the last straggler's is freed.
    """

    def __init__(
        self,
        name: str,
        capacity: int,
        max_queue: int,
        changed: Callable[[], None],
        batch_changed: Callable[[], None],
        now: Callable[[], float],
        *,
        is_paid: bool = False,
    ) -> None:
        self.held: set[Lease] = set()
        """The leases that have a slot."""
        self.stragglers: set[Lease] = set()
        """Those that had it already when the instance last had to yield."""
        self.background: set[Lease] = set()
        self.batch = BatchSlots(self._batch_limit, batch_changed, self._admit_all, is_paid=is_paid)
        self._last_asked_at = -math.inf
        self._name = name
        self._capacity = capacity
        self._max_queue = max_queue
        self._changed = changed
        self._now = now
        self._open = False
        self._queue = _Queue()

    @property
    def inflight(self) -> int:
        return len(self.held)

    @property
    def taken(self) -> int:
        """The slots that a new request cannot have."""
        return len(self.held) + len(self.batch.kept)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def oldest(self) -> float | None:
        return next((lease.since for lease in self._queue), None)

    @property
    def has_requests(self) -> bool:
        return any(lease.key != BY_HAND for lease in chain(self.held, self._queue))

    def set(self, *, is_open: bool, capacity: int) -> None:
        self._open, self._capacity = is_open, capacity
        self._admit_all()

    def new_lease(self, key: str = "", priority: int = 0) -> Lease:
        """An interactive lease, which holds nothing until it is acquired."""
        return Lease(self, key, priority, self._now())

    def try_acquire(self, lease: Lease) -> bool:
        if self._open and self.taken < self._capacity:
            self._hold(lease)
            return True
        return False

    async def acquire(self, lease: Lease) -> None:
        """Wait until the lease has a slot. Raises `PoolError` if the queue is full. Cancelling releases the lease."""
        self._make_place(lease.key, lease.priority)
        lease.waiter = asyncio.get_running_loop().create_future()
        self._queue.add(lease)
        self._admit()
        if len(self._queue) == 1:
            self._changed()
        try:
            await lease.waiter
        except asyncio.CancelledError:
            lease.release()
            raise

    def acquire_background(self) -> Lease:
        lease = Lease(self, "", 0, self._now())
        self.background.add(lease)
        return lease

    def acquire_inherited(self) -> Lease:
        """A lease for a request that an earlier poold is still relaying. It takes a slot even if none is free."""
        self.held.add(lease := self.new_lease())
        self._changed()
        return lease

    def free(self, lease: Lease) -> None:
        if lease in self.held:
            self.held.remove(lease)
            if self._queue.by_age:
                self._admit()
            if self.batch.queue:
                self.batch.admit()
            if was_straggler := lease in self.stragglers:
                self.stragglers.remove(lease)
            if not self.held or (was_straggler and not self.stragglers):
                self._changed()
        elif lease in self._queue.by_age:
            self._queue.remove(lease)
            if not self._queue:
                self._changed()
        elif lease in self.background:
            self.background.remove(lease)
            self._changed()

    def revoke(self, lease: Lease, error: PoolError) -> None:
        if lease in self._queue.by_age:
            self._refuse(lease, error)
        else:
            lease.cancel(error)

    def refuse_all(self, error: PoolError) -> None:
        for lease in list(self._queue):
            lease.revoke(error)
        self.batch.refuse_waiting(error)

    def revoke_held(self, error: PoolError) -> None:
        for lease in list(self.held):
            lease.revoke(PoolError(error.code, error.message))

    def read_ahead(self) -> None:
        """Let no slow client hold its slot for longer than the engine works on its request."""
        for lease in self.held:
            if lease.ticket:
                lease.ticket.read_ahead()

    def _admit_all(self) -> None:
        self._admit()
        self.batch.admit()

    def _admit(self) -> None:
        while self._queue and self._open and self.taken < self._capacity:
            lease = self._queue.pop()
            if not lease.waiter.cancelled():
                self._hold(lease)
                lease.waiter.set_result(None)

    def _hold(self, lease: Lease) -> None:
        self.held.add(lease)
        self._last_asked_at = lease.since
        if self.batch.running:
            self.batch.keep_at_most(self._capacity - len(self.held))

    def _batch_limit(self) -> int:
        if not self._open:
            return 0
        free = self._capacity - len(self.held) - (max(self._capacity // _KEPT_FREE, 1) if self._capacity > 1 else 0)
        # Every running line slows the engine's other requests a little.
        is_in_use = self._now() < self._last_asked_at + self.batch.quiet_s
        return min(free, max(self._capacity // _BESIDE_CLIENTS, 1)) if is_in_use else free

    def _make_place(self, key: str, priority: int) -> None:
        # Even with max_queue = 0, one request must wait at a sleeping instance in order to wake it.
        if len(self._queue) < max(self._max_queue, not self._open):
            return
        message = f"{self._max_queue} requests already wait for {self._name!r}. Try again, or raise max_queue."
        full = PoolError(Code.WORKER_BUSY, message)
        displaced = self._queue.displaced_by(key, priority)
        if displaced is None:
            raise full
        self._refuse(displaced, full)

    def _refuse(self, lease: Lease, error: PoolError) -> None:
        self._queue.remove(lease)
        if not lease.waiter.cancelled():
            lease.waiter.set_exception(PoolError(error.code, error.message))
