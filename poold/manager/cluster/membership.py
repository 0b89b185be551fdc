"""Tracks workers as they join, report, drain and go silent."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeGuard

from attrs import evolve

from poold.config.loading import full_url
from poold.config.schema import WorkerConfig
from poold.domain.errors import Code, PoolError, invalid, no_such
from poold.domain.events import EventKind
from poold.manager.cluster.controller import Controller
from poold.manager.cluster.drains import Drains, lent_in
from poold.manager.cluster.fleet import Member
from poold.manager.cluster.polls import note_answer
from poold.manager.state.definitions import merge
from poold.manager.state.records import PoolSecret, WorkerRecord
from poold.manager.state.registry import Change, Registry
from poold.manager.state.seals import host_seal
from poold.models.host import HostReport
from poold.telemetry.events import EventFeed
from poold.util.errors import is_shortage
from poold.util.tasks import Tasks
from poold.wire import messages as m
from poold.wire import operations as ops
from poold.wire.daemons import HeartbeatReply, Orders
from poold.wire.operations import Peer

# With a new store, placement waits this long for workers to join.
_GATHER_S = 2.5


class Membership:
    def __init__(
        self,
        registry: Registry,
        controller: Controller,
        events: EventFeed,
        connect: Callable[[str, str], Peer],
        tasks: Tasks,
    ) -> None:
        self._registry = registry
        self._controller = controller
        self._fleet = controller.fleet
        self._events = events
        self._connect = connect
        self._tasks = tasks
        self._began = self._ticked = time.monotonic()
        self._roll_call = controller.roll_call
        self.drains = Drains(registry, controller, events, self._record_of)

    async def ask_known_workers(self) -> None:
        """Ask the known workers for their reports, as their next heartbeats may be far off."""

        async def ask(worker_id: str, url: str) -> None:
            report = await self._report_from(worker_id, url)
            if (
                isinstance(report, HostReport)
                and report.worker_id == worker_id
                and worker_id not in self._fleet.members
            ):
                self._admit(report)
                with suppress(PoolError):
                    # Empty orders give the worker the new term, so that it refuses the previous leader.
                    await self._connect(worker_id, url).call(ops.GIVE_ORDERS, Orders(term=self._controller.term))
            elif (known := self._registry.workers.get(worker_id)) and known.lost:
                self._stop_awaiting(worker_id)

        await asyncio.gather(*(ask(each, known.worker_url) for each, known in self._registry.workers.items()))

    def tick(self, interval_s: float) -> None:
        now, timeout_s = time.monotonic(), self._controller.config.cluster.heartbeat_timeout_s
        # Time during which this process was blocked does not count as the workers' silence.
        held_up_s = now - self._ticked - interval_s
        held_up_s, self._ticked = held_up_s if held_up_s > interval_s else 0, now
        self._began += held_up_s
        overdue_s = (self._controller.config.cluster.heartbeat_interval_s + timeout_s) / 2
        for member in self._fleet.members.values():
            member.seen_at = min(member.seen_at + held_up_s, now)
            if member.lost or member.being_given_up:
                continue
            if now - member.seen_at > timeout_s:
                member.being_given_up = True
                self._tasks.spawn(self._time_out(member))
            elif now - member.seen_at > overdue_s:
                # Its heartbeats may be going to a manager that is gone.
                self._call_back(member, self._accept_if_alive)
        self.drains.expire()
        if self._roll_call.is_gathering and now - self._began > _GATHER_S:
            self._roll_call.is_gathering = False
            self._controller.mark_all_due()
        if now - self._began > timeout_s:
            for worker_id in list(self._roll_call.awaited):
                message = f"{worker_id} is INACTIVE: it has not reported to this manager"
                self._events.emit(EventKind.WORKER_LOST, message, worker_id=worker_id)
                self._registry.edit_later(self._worker_change(worker_id, lost=True))
                self._stop_awaiting(worker_id)
            self._controller.feed.settle()

    async def register(self, report: HostReport) -> HeartbeatReply:
        url = full_url(report.worker_url, "http", WorkerConfig().port, "worker_url")
        member = self._fleet.members.get(report.worker_id)
        if member and report.leaving and report.run == member.report.run:
            return self._accept_heartbeat(member, report)
        if member and not member.lost and member.report.run != report.run:
            other = await self._report_from(report.worker_id, member.report.worker_url)
            if _is_from(other, member):
                message = (
                    f"The worker at {member.report.worker_url} already has the id {report.worker_id!r}. "
                    f"Give the one at {url} another id under [node]."
                )
                raise PoolError(Code.WORKER_EXISTS, message)
        member = self._admit(evolve(report, worker_url=url))
        self._call_back(member, self._update_reachability)
        return self._accept_heartbeat(member, report)

    async def heartbeat(self, report: HostReport, *, is_whole: bool = True) -> HeartbeatReply:
        member = self._fleet.members.get(report.worker_id)
        if member is None or member.lost or report.run != member.report.run:
            raise PoolError(Code.NOT_FOUND, f"The worker {report.worker_id!r} must register first.")
        if member.unreachable:
            self._call_back(member, self._update_reachability)
        elif member.unanswered:
            self._call_back(member, note_answer)
        return self._accept_heartbeat(member, report, is_whole=is_whole)

    async def take_changes(self, report: HostReport) -> HeartbeatReply:
        return await self.heartbeat(report, is_whole=False)

    async def list_workers(self, _: m.Nothing) -> m.WorkerList:
        return m.WorkerList(tuple(map(self._view, sorted(self._registry.workers | self._fleet.members))))

    async def forget(self, request: m.ByWorker) -> m.Done:
        registry, node = self._registry, request.worker_id

        def plan() -> Iterable[Change]:
            member = self._fleet.members.get(node)
            if node not in registry.submissions and node not in registry.hosts:
                self._check_known(node)
            if member and not member.lost and not member.unreachable and node not in registry.hosts:
                raise invalid(f"{node} is still running, and would join again. Drain it and stop its poold first.")
            if joined := registry.hosts.get(node):
                seal = PoolSecret(host_seal(registry, joined.fingerprint))
                yield registry.forgotten_hosts.change(joined.fingerprint, seal)
            yield registry.hosts.change(node, None)
            yield registry.workers.change(node, None)
            yield registry.submissions.change(node, None)
            rest = {each: submission for each, submission in registry.submissions.items() if each != node}
            yield from merge(registry, rest, time.time())[0]

        await registry.edit(plan, essential=True)
        self._fleet.forget(node)
        self._stop_awaiting(node)
        self._publish()
        return m.Done(message=f"{node} is forgotten.")

    def _admit(self, report: HostReport) -> Member:
        worker_id, url = report.worker_id, report.worker_url
        before, known = self._fleet.members.get(worker_id), self._registry.workers.get(worker_id)
        if before and before.report.run == report.run and not before.lost:
            member = before
            member.report = evolve(member.report, worker_url=url)
        else:
            member = Member(report, time.monotonic(), draining=bool(known and known.draining), lent=lent_in(known))
            member.last_event = before.last_event if before and before.report.run == report.run else 0
            self._fleet.members[worker_id] = member
            self._controller.surveyor.forget()
            self._events.emit(EventKind.WORKER_JOINED, f"{worker_id} joined from {url}", worker_id=worker_id)
        self._fleet.accept(member, report)
        self._registry.edit_later(self._worker_change(worker_id, lost=False))
        self._controller.reconcile_due()
        self._publish()
        self._stop_awaiting(worker_id)
        self._controller.mark_unsettled_due()
        return member

    async def _time_out(self, member: Member) -> None:
        """Write to the store first. If it is this manager that is cut off, that write fails and ends its term."""
        worker_id = member.report.worker_id
        with suppress(PoolError):
            await self._registry.edit(self._worker_change(worker_id, lost=True))
        member.being_given_up, silent_s = False, time.monotonic() - member.seen_at
        if (
            self._fleet.members.get(worker_id) is not member
            or silent_s < self._controller.config.cluster.heartbeat_timeout_s
        ):
            self._registry.edit_later(self._worker_change(worker_id, lost=False))
        elif self._registry.leading and not member.lost:
            self._lose(worker_id, f"no heartbeat for {silent_s:.0f} s")

    def _worker_change(self, worker_id: str, *, lost: bool) -> Callable[[], Iterable[Change]]:
        def plan() -> Iterable[Change]:
            known = self._registry.workers.get(worker_id)
            if known or worker_id in self._fleet.members:
                record = evolve(self._record_of(worker_id), worker_url=self._view(worker_id).worker_url, lost=lost)
                yield self._registry.workers.change(worker_id, record)

        return plan

    def _accept_heartbeat(self, member: Member, report: HostReport, *, is_whole: bool = True) -> HeartbeatReply:
        member.seen_at = time.monotonic()
        for event in report.events:
            if event.number > member.last_event:
                member.last_event = event.number
                self._events.add(event)
        self._fleet.accept(member, report, is_whole=is_whole)
        if report.leaving and not member.lost:
            self._lose(report.worker_id, "its poold has stopped", EventKind.WORKER_CHANGED)
        return HeartbeatReply(
            term=self._controller.term,
            heartbeat_interval_s=self._controller.config.cluster.heartbeat_interval_s,
            warning=member.unreachable and f"{report.worker_id} {member.unreachable}.",
            takes_changes=True,
        )

    def _lose(self, worker_id: str, why: str, kind: EventKind = EventKind.WORKER_LOST) -> None:
        self._fleet.members[worker_id].lost = True
        self._events.emit(kind, f"{worker_id} is INACTIVE: {why}", worker_id=worker_id)
        self._fleet.refresh(worker_id)

    def _stop_awaiting(self, worker_id: str) -> None:
        if worker_id in self._roll_call.awaited:
            self._roll_call.awaited.remove(worker_id)
            if not self._roll_call.awaited:
                self._controller.mark_all_due()
                self._controller.reconcile_due()
                self._controller.feed.settle()

    def _publish(self) -> None:
        self._controller.feed.set_workers({key: each.report.worker_url for key, each in self._fleet.members.items()})

    def _call_back(self, member: Member, then: Callable[[Member, HostReport | PoolError], None]) -> None:
        worker_id = member.report.worker_id

        async def call() -> None:
            found = await self._report_from(worker_id, member.report.worker_url)
            member.being_called = False
            if self._fleet.members.get(worker_id) is member and not member.lost:
                then(member, found)

        if not member.being_called:
            member.being_called = True
            self._tasks.spawn(call())

    def _accept_if_alive(self, member: Member, found: HostReport | PoolError) -> None:
        if _is_from(found, member):
            self._accept_heartbeat(member, found)

    def _update_reachability(self, member: Member, found: HostReport | PoolError) -> None:
        if isinstance(found, PoolError) and is_shortage(found):
            return
        worker_id, url = member.report.worker_id, member.report.worker_url
        before, member.unreachable = member.unreachable, None
        if isinstance(found, PoolError) or found.worker_id != worker_id:
            cause = found.message if isinstance(found, PoolError) else f"{url} is the worker {found.worker_id}."
            fix = "Set host and advertise_host under its [node] to an address that the manager can reach"
            member.unreachable = f"reports, but cannot be called back. {cause} {fix}"
        if member.unreachable != before:
            message = f"{worker_id} {member.unreachable or 'can be reached again'}"
            self._events.emit(EventKind.WORKER_CHANGED, message, worker_id=worker_id)
            self._fleet.refresh(worker_id)
            self._controller.mark_all_due()

    async def _report_from(self, worker_id: str, url: str) -> HostReport | PoolError:
        try:
            return await self._connect(worker_id, url).call(ops.WORKER_INFO, m.Nothing())
        except PoolError as error:
            return error

    def _record_of(self, worker_id: str) -> WorkerRecord:
        self._check_known(worker_id)
        return self._registry.workers.get(worker_id) or WorkerRecord(worker_url=self._view(worker_id).worker_url)

    def _check_known(self, worker_id: str) -> None:
        known = self._registry.workers | self._fleet.members
        if worker_id not in known:
            raise no_such("worker", worker_id, known)

    def _view(self, worker_id: str) -> m.WorkerView:
        member = self._fleet.members.get(worker_id)
        if member is None:
            url = self._registry.workers[worker_id].worker_url
            error = "It has not reported to this manager."
            return m.WorkerView(worker_id=worker_id, worker_url=url, status=m.WorkerStatus.INACTIVE, error=error)
        report, known = member.report, self._registry.workers.get(worker_id)
        unanswered = member.unanswered and not member.lost and f"It is unreachable. {member.unanswered}"
        working = m.WorkerStatus.DRAINING if member.draining else m.WorkerStatus.ACTIVE
        return m.WorkerView(
            worker_id=worker_id,
            worker_url=report.worker_url,
            status=m.WorkerStatus.INACTIVE if member.lost else working,
            gpu_info=report.gpu_info,
            labels=report.labels,
            runtimes=report.runtimes,
            engines=report.engines,
            reserve_bytes=report.reserve_bytes,
            sleep_ram_bytes=report.spare_room.ram_bytes if report.spare_room else None,
            instances_count=len(member.instances()),
            last_seen=time.time() - (time.monotonic() - member.seen_at),
            version=report.version,
            error=(member.unreachable and f"It {member.unreachable}.") or unanswered or report.trouble,
            gpu_faults=report.gpu_faults,
            drained_until=known.drained_until if known else None,
            lent_gpus=known.lent_gpus if known else {},
        )


def _is_from(found: HostReport | PoolError, member: Member) -> TypeGuard[HostReport]:
    """Whether the answer came from the same run of the same worker as `member`."""
    known = member.report
    return isinstance(found, HostReport) and (found.worker_id, found.run) == (known.worker_id, known.run)
