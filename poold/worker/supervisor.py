"""A worker's instances, and the entry for every request to them. All its I/O goes through drivers."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import unquote

from poold.config.schema import Config
from poold.domain.access import ADMIN, ANONYMOUS
from poold.domain.checks import shown
from poold.domain.endpoints import REALTIME, Endpoint
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.failures import ServiceFailed
from poold.domain.inference import Answer, Backend, Call, NotDelivered, RequestLine, Sink, UpstreamFailed
from poold.domain.models.arguments import hide_arguments
from poold.domain.models.level import Level
from poold.domain.paths import is_listed
from poold.launchers.base import Handle
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks, first_of, within
from poold.wire.groups import MemberOrder, MemberState
from poold.wire.operations import Peer
from poold.worker.group.base import GroupSpan
from poold.worker.group.follower import GroupFollower
from poold.worker.group.leader import GroupLeader
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord
from poold.worker.instance.runner import Runner
from poold.worker.leased_socket import LeasingSink
from poold.worker.reporter import Reporter
from poold.worker.scheduler import Hardware, Scheduler
from poold.worker.serving.lease import BY_HAND, Lease
from poold.worker.views import level_of

_DELIVERY_TRIES = 3
_HANDED_OVER = "A new poold has taken over."


class Supervisor:
    def __init__(
        self,
        config: Config,
        hardware: Hardware,
        events: EventFeed,
        changed: Callable[[], None],
        connect: Callable[[str], Peer],
        epoch: float,
    ) -> None:
        """`epoch` is the current Unix time. `changed` is called when the worker's report may have changed.

        `connect` gives the worker at a URL, for instances that span hosts.
        """
        self.config = config
        self.instances: dict[str, Instance] = {}
        self._connect = connect
        loop_time = asyncio.get_running_loop().time
        offset = epoch - loop_time()
        self.now: Callable[[], float] = lambda: loop_time() + offset
        self.scheduler = Scheduler(self.instances, hardware, lambda: self.config, self.now, changed)
        self._context = InstanceContext(
            config=lambda: self.config,
            now=self.now,
            events=events,
            changed=self.scheduler.stir,
            is_contended=lambda: self.scheduler.contended,
        )
        self.reporter = Reporter(config.node.id, self.instances, self.scheduler, self.now)
        self._tasks = Tasks()
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._inherited: dict[str, list[Lease]] = {}
        self._successor: Backend | None = None
        self._closed = False
        self._takes_batch_lines = True

    def add(self, record: InstanceRecord, driver: Driver) -> Instance:
        runner = Runner(record, driver, self._context)
        instance = self.instances[record.assignment.id] = runner.instance
        if record.assignment.follows:
            instance.span = GroupFollower(instance, self.scheduler, lambda: self.config, self.now)
        elif record.assignment.member:
            instance.span = GroupLeader(instance, self.scheduler, lambda: self.config, self.now, self._connect)
        self._runs[instance.id] = self._tasks.spawn(self._run(runner))
        self.scheduler.add(instance)
        return instance

    def find(self, id_or_name: str) -> Instance:
        instance = self.instances.get(id_or_name) or self.reporter.names().get(id_or_name)
        if instance is None:
            raise PoolError(Code.MODEL_NOT_FOUND, f"{self.config.node.id} has no instance {shown(id_or_name)}.")
        return instance

    def reports(self) -> dict[str, InstanceReport]:
        return self.reporter.all()

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        try:
            return await self._infer(instance, call, sink)
        except PoolError as error:
            # An error may quote the engine, and that its command line.
            if call.key not in (ADMIN, ANONYMOUS) and (failed := self.instances.get(instance)):
                error.message = hide_arguments(failed.spec, error.message)
            raise

    async def _infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        began = time.monotonic()
        if call.quiet_s is not None:
            return await self._serve_batch_line(self.find(instance), call, sink, call.quiet_s)
        if call.endpoint.upgrades:
            # A socket cannot be passed on to a successor, so its caller connects again.
            target = self.find(instance)
            leasing = LeasingSink(sink, target, call, partial(self._lease_again, target))
            return await self._serve(target, call, leasing, began)
        if self._successor is None:
            try:
                return await self._serve(self.find(instance), call, sink, began)
            except PoolError as error:
                if self._successor is None or error.message != _HANDED_OVER:
                    raise
            # The wait here is over. The successor reports its own, if there is one.
            sink.admitted(waited_s := time.monotonic() - began, 0)
            call.patience_s -= waited_s
        return await self._successor.infer(instance, call, sink)

    def hand_over(self, successor: Backend) -> None:
        """After `close`: pass on every request that has no slot yet. Those with a slot run on."""
        self._successor = successor
        for instance in self.instances.values():
            instance.slots.refuse_all(PoolError(Code.WORKER_UNAVAILABLE, _HANDED_OVER))
            # The successor cannot reach these requests when their model has to yield.
            instance.slots.read_ahead()

    def end_batch_work(self) -> None:
        """For a stop or a restart, which must not wait for it. The lines are sent again."""
        self._takes_batch_lines = False
        for instance in self.instances.values():
            instance.slots.batch.refuse_waiting(self._stopping())
            instance.slots.batch.give_way()

    def _stopping(self) -> PoolError:
        return PoolError(Code.WORKER_UNAVAILABLE, f"{self.config.node.id} is stopping.")

    def own_leases(self) -> dict[str, int]:
        """How many slots the requests of this daemon hold, by instance."""
        held = Counter({each.id: each.slots.inflight for each in self.instances.values()})
        held.subtract({instance_id: len(leases) for instance_id, leases in self._inherited.items()})
        return dict(+held)

    def set_inherited(self, counts: Mapping[str, int]) -> None:
        """Hold this many slots of each instance for the requests that earlier daemons are still relaying."""
        for instance_id in {*counts, *self._inherited}:
            leases, instance = self._inherited.pop(instance_id, []), self.instances.get(instance_id)
            while instance and len(leases) < counts.get(instance_id, 0):
                leases.append(instance.slots.acquire_inherited())
                instance.stats.mark_busy(self.now())
            while instance and len(leases) > counts.get(instance_id, 0):
                instance.mark_used()
                leases.pop().release()
            if instance and leases:
                self._inherited[instance_id] = leases

    async def _serve(self, target: Instance, call: Call, sink: Sink, began: float) -> Answer:
        if call.line:
            _check_listed(target.spec, call.endpoint, call.line)
        deadline = self.now() + call.patience_s
        for _ in range(_DELIVERY_TRIES):
            if self._successor:
                raise PoolError(Code.WORKER_UNAVAILABLE, _HANDED_OVER)
            lease = target.slots.new_lease(call.key, call.priority)
            if not target.slots.try_acquire(lease):
                await self._wait_for_slot(target, lease, deadline - self.now(), sink)
            lease.ticket, call.make_way = call.ticket, target.slots.batch.give_way
            if target.turn.yielding and call.ticket:
                call.ticket.read_ahead()
            target.stats.mark_busy(self.now())
            process = target.record.engine.process
            try:
                with lease:
                    answer = await target.driver.relay(call, sink)
            except NotDelivered:
                # The engine has just died. The request waits for the restart, as a new request would.
                target.suspect()
            except UpstreamFailed as error:
                await self._look_for_crash(target, process, error)
                raise
            except ServiceFailed as error:
                target.outage.failed(error)
                raise
            else:
                if target.outage.failures:
                    target.outage.answered()
                if answer.status == 200:
                    target.stats.ttft.add(answer.first_byte_at - began)
                    target.stats.e2e.add(time.monotonic() - began)
                return answer
            finally:
                target.mark_used()
                lease.release()
        raise UpstreamFailed(f"The engine of {target.spec.alias!r} refuses connections.")

    async def _lease_again(self, target: Instance, lease: Lease) -> None:
        """For a WebSocket that has been silent."""
        if self._closed:
            raise self._stopping()
        if not target.slots.try_acquire(lease):
            await self._wait_for_slot(target, lease, self.config.router.queue_timeout_s, None)

    async def _serve_batch_line(self, target: Instance, call: Call, sink: Sink, quiet_s: float) -> Answer:
        if not self._takes_batch_lines:
            raise self._stopping()
        target.check_can_serve()
        began = self.now()
        try:
            lease = await within(target.slots.batch.acquire(call.key, quiet_s, began), call.patience_s)
        except TimeoutError:
            raise PoolError(Code.MODEL_NOT_READY, f"{target.spec.alias!r} has had no slot to spare.") from None
        process = target.record.engine.process
        try:
            with lease:
                sink.admitted(self.now() - began, 0)
                answer = await target.driver.relay(call, sink)
        except ServiceFailed as error:
            target.outage.failed(error)
            raise
        except NotDelivered:
            target.suspect()
            raise PoolError(Code.MODEL_NOT_READY, f"The engine of {target.spec.alias!r} has just exited.") from None
        except UpstreamFailed as error:
            await self._look_for_crash(target, process, error)
            raise
        else:
            target.outage.answered()
            return answer
        finally:
            # This delays the idle sleep, but is no use that would protect the model from another.
            target.idle_since = self.now()
            lease.release()

    async def _look_for_crash(self, target: Instance, process: Handle | None, error: UpstreamFailed) -> None:
        target.suspect()
        if process and not self._closed:
            error.crash = await target.crash_of(process)

    async def follow(self, order: MemberOrder) -> MemberState:
        if not isinstance(span := self.find(order.alias).span, GroupFollower):
            raise invalid(f"The instance {shown(order.alias)} follows no other host.")
        return await span.take(order)

    async def wake(self, instance: Instance) -> None:
        instance.check_leads()
        if instance.phase is Phase.ACTIVE and instance.step is None and instance.asked is None:
            instance.idle_since = self.now()
            return
        lease, last_wake = instance.slots.new_lease(BY_HAND), instance.turn.awake_since
        # The lease puts the instance in line. A backlog may keep it from a slot long after the wake.
        await first_of(
            self._wait_for_slot(instance, lease, self.config.router.queue_timeout_s, None),
            instance.changes.until(lambda: instance.turn.awake_since != last_wake),
        )
        instance.mark_used()
        lease.release()

    async def sleep(self, instance: Instance, level: Level) -> Level:
        """Return the level reached, once the requests in flight have finished."""
        instance.check_leads()
        if level is Level.ACTIVE:
            await self.wake(instance)
            return level
        if instance.spec.always_on:
            why = "is always_on, so it never sleeps. Turn always_on off first"
            why = "is always_on or within its awake_hours, so it does not sleep" if instance.spec.awake_hours else why
            raise invalid(f"{instance.spec.alias!r} {why}.")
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
        self._closed = True
        self.scheduler.stop()
        await self._tasks.close()

    async def _run(self, runner: Runner) -> None:
        instance, span = runner.instance, runner.instance.span
        await (first_of(runner.run(), span.run()) if isinstance(span, GroupSpan) else runner.run())
        if instance.phase is Phase.STOPPED:
            del self.instances[instance.id], self._runs[instance.id]
            self.scheduler.remove(instance)
            self.reporter.forget(instance)
            instance.changes.announce()

    async def _wait_for_slot(self, instance: Instance, lease: Lease, patience_s: float, sink: Sink | None) -> None:
        instance.check_can_serve()
        sized_by_poold = not (instance.spec.memory_gib or instance.spec.gpu_memory_utilization)
        if sized_by_poold and self.scheduler.no_room_for(instance):
            instance.resize()
        if instance.record.sleep.depth is Level.SLEEP_2 and instance.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP):
            instance.driver.prefetch()
        began = self.now()
        if sink:
            sink.queued()
        try:
            async with asyncio.timeout(patience_s):
                await instance.slots.acquire(lease)
        except TimeoutError:
            if instance.spec.spill_after_s is not None:
                # Otherwise a cold model would never start, and all its requests would spill.
                instance.insist()
            doing = self.scheduler.decision.waits.get(instance.id) or instance.detail
            doing = doing or ("busy" if instance.phase is Phase.ACTIVE else level_of(instance).in_words)
            raise PoolError(
                Code.MODEL_NOT_READY,
                f"{instance.spec.alias!r} had no slot free within queue_timeout_s; it is {doing}. Try again.",
                retry_after_s=5,
            ) from None
        if sink:
            sink.admitted(self.now() - began, max(instance.turn.awake_since - began, 0))


def _check_listed(spec: ModelSpec, endpoint: Endpoint, line: RequestLine) -> None:
    if not is_listed(unquote(line.target.partition("?")[0]), (REALTIME.path,) if endpoint is REALTIME else spec.paths):
        raise PoolError(Code.NOT_FOUND, f"That path is not among those that the spec of {spec.alias!r} lists.")
