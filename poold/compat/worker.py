"""Released parts of the worker and the engines that have been split, each rebuilt from today's parts."""

from collections.abc import Callable

import attrs

from poold.domain.budget import Budget, out_of_room
from poold.domain.errors import PoolError
from poold.domain.models.instance import Assignment, Level
from poold.domain.models.rules import rules_named
from poold.domain.models.spec import ModelSpec
from poold.engines.base import Progress
from poold.engines.errors import EngineFailure
from poold.engines.vllm.remedies import is_set_by_user
from poold.launchers.base import Handle
from poold.net.address import Address
from poold.worker.drivers.adoption import adopt
from poold.worker.drivers.engine import EngineDriver
from poold.worker.instance.context import DriverContext
from poold.worker.instance.driver import Slept, Started
from poold.worker.instance.instance import Instance
from poold.worker.instance.record import InstanceRecord
from poold.worker.serving.lease import Lease, Waiter
from poold.worker.serving.slots import Slots


class ProcessDriver(EngineDriver):
    """Also writes what it learns into the record, since it may be used without an `Instance`."""

    def __init__(self, record: InstanceRecord, host: DriverContext) -> None:
        super().__init__(record, host)
        self.on_spawn = self._store_handle

    async def adopt(self) -> bool:
        if self._record.port:
            self._context.ports.keep(self._record.assignment.id, self._record.port)
        adoption = await adopt(self._record, self._context)
        for name, value in attrs.asdict(adoption.record, recurse=False).items():
            setattr(self._record, name, value)
        if adoption.running:
            self._attach(adoption.running, self._record.address)
        return adoption.continues

    async def create(self) -> None:
        assignment = self._record.assignment
        self._record.port = self._context.ports.take(assignment.id, assignment.allocation.gpus)
        await self.file.create(self._record)

    async def prepare(self, progress: Progress) -> Assignment:
        self._record.set_prepared(assignment := await super().prepare(progress))
        return assignment

    async def launch(self) -> Started:
        self._record.set_started(started := await super().launch())
        return started

    async def sleep(self, level: Level) -> Slept:
        self._record.set_slept(slept := await super().sleep(level))
        return slept

    async def terminate(self, failure: EngineFailure | None) -> EngineFailure | None:
        failure = await super().terminate(failure)
        self._record.set_exited()
        if failure and failure.remedy:
            self._record.add_remedy(failure.remedy)
        return failure

    def give_up_port(self) -> None:
        super().give_up_port()
        self._record.port = None

    def let_go(self) -> None:
        self.detach()

    async def _store_handle(self, handle: Handle, address: Address) -> None:
        self._record.set_spawned(handle, address)
        await self.save()


class BudgetedSlots(Slots):
    """Also counts the bodies of waiting requests, which `Admission` now does for the whole daemon."""

    def __init__(
        self,
        name: str,
        capacity: int,
        max_queue: int,
        bodies: Budget,
        changed: Callable[[], None],
        now: Callable[[], float],
    ) -> None:
        super().__init__(name, capacity, max_queue, changed, now)
        self._bodies = bodies
        self._sizes: dict[Lease, int] = {}

    async def wait(self, key: str, priority: int, size: int) -> None:
        await self.acquire(self._sized_lease(key, priority, size))

    def join(self, key: str, priority: int, granted: Waiter, size: int = 0) -> Callable[[], None]:
        self.enqueue(lease := self._sized_lease(key, priority, size), granted)
        return lease.release

    def enqueue(self, lease: Lease, waiter: Waiter) -> None:
        try:
            super().enqueue(lease, waiter)
        finally:
            self._settle()

    def free(self, lease: Lease) -> None:
        super().free(lease)
        self._settle()

    def set(self, *, is_open: bool, capacity: int) -> None:
        super().set(is_open=is_open, capacity=capacity)
        self._settle()

    def revoke(self, lease: Lease, error: PoolError) -> None:
        super().revoke(lease, error)
        self._settle()

    def _sized_lease(self, key: str, priority: int, size: int) -> Lease:
        lower = [each for each in self._sizes if each.priority < priority]
        if size <= self._bodies.left + sum(self._sizes[each] for each in lower):
            for each in sorted(lower, key=lambda each: (each.priority, -each.since)):
                if size > self._bodies.left:
                    each.revoke(out_of_room())
        self._bodies.take(size)
        self._sizes[lease := self.new_lease(key, priority)] = size
        return lease

    def _settle(self) -> None:
        for lease in [each for each in self._sizes if each not in self._queue.by_age]:
            self._bodies.left += self._sizes.pop(lease)


def take(self: Slots) -> bool:
    return self.try_acquire(self.new_lease())


async def wait(self: Slots, key: str, priority: int, size: int) -> None:
    await self.acquire(self.new_lease(key, priority))


def join(self: Slots, key: str, priority: int, granted: Waiter, size: int = 0) -> Callable[[], None]:
    self.enqueue(lease := self.new_lease(key, priority), granted)
    return lease.release


def release(self: Slots) -> None:
    next(iter(self.held)).release()


def decides(self: ModelSpec, flag: str) -> bool:
    return is_set_by_user(self, flag)


def _probing(instance: Instance) -> bool:
    return bool(instance.slots.background)


probing = property(_probing)
continues_exactly = property(lambda name: rules_named(name).can_resume_streams)
