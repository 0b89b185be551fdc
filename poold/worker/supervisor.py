"""A worker's instances, and the entry for every request to them. All its I/O goes through drivers."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from poold.config.schema import Config
from poold.domain.budget import Budget
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.inference import Answer, Call, NotDelivered, Sink, UpstreamFailed
from poold.domain.models.instance import Assignment, InstanceReport, Level
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver
from poold.worker.instance.instance import Instance
from poold.worker.instance.lease import Lease
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord
from poold.worker.scheduler import Hardware, Scheduler
from poold.worker.views import level_of, report_of

_DELIVERY_TRIES = 3


class Supervisor:
    def __init__(
        self, config: Config, hardware: Hardware, events: EventFeed, changed: Callable[[], None], epoch: float
    ) -> None:
        """`epoch` is the current Unix time. `changed` is called when the worker's report may have changed."""
        self.config = config
        self.instances: dict[str, Instance] = {}
        loop_time = asyncio.get_running_loop().time
        offset = epoch - loop_time()
        self.now: Callable[[], float] = lambda: loop_time() + offset
        self.scheduler = Scheduler(self.instances, hardware, lambda: self.config, self.now, changed)
        self._context = InstanceContext(
            config=lambda: self.config,
            now=self.now,
            events=events,
            bodies=Budget(config.router.max_queued_mb),
            changed=self.scheduler.kick,
            load_changed=self._load_changed,
        )
        self._bases: dict[str, tuple[Assignment, InstanceReport]] = {}
        self._tasks = Tasks()
        self._runs: dict[str, asyncio.Task[None]] = {}

    def add(self, record: InstanceRecord, driver: Driver) -> Instance:
        instance = self.instances[record.assignment.id] = Instance(record, driver, self._context)
        self._runs[instance.id] = self._tasks.spawn(self._run(instance))
        self.scheduler.kick()
        return instance

    def names(self) -> dict[str, Instance]:
        """The instances by name.

        A model's first instance is named by the alias, and the next takes that name when it leaves.
        """
        seen: Counter[str] = Counter()
        names = {}
        for instance in sorted(self.instances.values(), key=lambda each: each.record.leaving):
            alias = instance.spec.alias
            seen[alias] += 1
            names[alias if seen[alias] == 1 else f"{alias}~{seen[alias]}"] = instance
        return names

    def find(self, id_or_name: str) -> Instance:
        instance = self.instances.get(id_or_name) or self.names().get(id_or_name)
        if instance is None:
            raise PoolError(Code.MODEL_NOT_FOUND, f"{self.config.node.id} has no instance {shown(id_or_name)}.")
        return instance

    def reports(self) -> dict[str, InstanceReport]:
        ledger, now = self.scheduler.ledger(), self.now()
        reports = {}
        for alias, instance in self.names().items():
            occupant = ledger.occupants[instance.id]
            reports[alias] = report_of(
                instance,
                self._base_report(instance),
                occupant,
                alias=alias,
                no_room=self.scheduler.no_room_for(instance),
                waiting_for=self.scheduler.decision.waits.get(instance.id),
                rivals=ledger.rivals(occupant),
                holdup=ledger.holdup(occupant),
                now=now,
            )
        return reports

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        target = self.find(instance)
        began = time.monotonic()
        for _ in range(_DELIVERY_TRIES):
            lease = target.slots.new_lease(call.key, call.priority, len(call.body))
            if not target.slots.try_acquire(lease):
                await self._wait_for_slot(target, lease, call.patience_s - (time.monotonic() - began), sink)
            target.stats.mark_busy(self.now())
            try:
                answer = await lease.attempt(target.driver.relay(call, sink))
            except NotDelivered:
                # The engine has just died. The request waits for the restart, as a new request would.
                target.suspect()
            except UpstreamFailed:
                target.suspect()
                raise
            else:
                if answer.status == 200:
                    target.stats.ttft.add(answer.first_byte_at - began)
                    target.stats.e2e.add(time.monotonic() - began)
                return answer
            finally:
                target.mark_used()
                lease.release()
        raise UpstreamFailed(f"The engine of {target.spec.alias!r} refuses connections.")

    async def wake(self, instance: Instance) -> None:
        if instance.phase is Phase.ACTIVE and instance.step is None and instance.asked is None:
            instance.idle_since = self.now()
            return
        lease = instance.slots.new_lease()
        await self._wait_for_slot(instance, lease, self.config.router.queue_timeout_s, None)
        instance.mark_used()
        lease.release()

    async def sleep(self, instance: Instance, level: Level) -> Level:
        """Return the level reached, once the requests in flight have finished."""
        if level is Level.ACTIVE:
            await self.wake(instance)
            return level
        if instance.spec.always_on:
            raise invalid(f"{instance.spec.alias!r} is always_on, so it never sleeps. Turn always_on off first.")
        starting = (Phase.PREPARING, Phase.PREPARED, Phase.BACKING_OFF)
        await instance.changes.until(
            lambda: instance.phase not in starting or level is Level.UNLOADED or self.scheduler.no_room_for(instance)
        )
        instance.ask(max(level, instance.asked or level))
        await instance.changes.until(lambda: instance.asked is None or instance.phase is Phase.STOPPED)
        return instance.settled_at

    async def stop(self, instance: Instance) -> None:
        instance.retire()
        await instance.changes.until(lambda: instance.id not in self.instances)

    async def halt(self) -> None:
        """Stop every engine at once. The instances stay on record."""
        self.scheduler.stop()
        for instance in self.instances.values():
            instance.halt()
        if self._runs:
            await asyncio.wait(self._runs.values(), timeout=self.config.worker.stop_timeout_s + 30)

    async def close(self) -> None:
        """Stop supervising, and leave the engines running."""
        self.scheduler.stop()
        await self._tasks.close()

    async def _run(self, instance: Instance) -> None:
        await instance.run()
        if instance.phase is Phase.STOPPED:
            del self.instances[instance.id], self._runs[instance.id]
            self._bases.pop(instance.id, None)
            instance.changes.announce()
            self.scheduler.kick()

    async def _wait_for_slot(self, instance: Instance, lease: Lease, patience_s: float, sink: Sink | None) -> None:
        instance.check_can_serve()
        sized_by_poold = not (instance.spec.memory_gib or instance.spec.gpu_memory_utilization)
        if sized_by_poold and self.scheduler.no_room_for(instance):
            instance.resize()
        began = self.now()
        if sink:
            sink.queued()
        try:
            async with asyncio.timeout(patience_s):
                await instance.slots.acquire(lease)
        except TimeoutError:
            doing = self.scheduler.decision.waits.get(instance.id) or instance.detail
            doing = doing or ("busy" if instance.phase is Phase.ACTIVE else f"at {level_of(instance).name}")
            raise PoolError(
                Code.MODEL_NOT_READY,
                f"{instance.spec.alias!r} had no slot free within queue_timeout_s; it is {doing}. Try again.",
                retry_after_s=5,
            ) from None
        if sink:
            sink.admitted(self.now() - began, max(instance.awake_since - began, 0))

    def _load_changed(self, instance: Instance) -> None:
        if not instance.slots.inflight:
            instance.stats.mark_idle(self.now())
        if self.scheduler.contended or instance.slots.queued:
            self.scheduler.kick()

    def _base_report(self, instance: Instance) -> InstanceReport:
        """Hashing a spec is too slow to do for every report."""
        assignment, base = self._bases.get(instance.id, (None, None))
        if base is None or assignment is not instance.record.assignment:
            base = InstanceReport.expected(instance.record.assignment, self.config.node.id)
            self._bases[instance.id] = instance.record.assignment, base
        return base
