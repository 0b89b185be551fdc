"""Keeps the manager informed: a registration, then what has changed, and a whole report on a timer."""

import asyncio
import logging
import math
from contextlib import suppress

from attrs import evolve

from poold.domain.errors import Code, PoolError
from poold.models.host import HostReport
from poold.models.instance import InstanceReport
from poold.util.tasks import restart_on_error, set_within, within
from poold.util.units import GIB
from poold.util.warn_once import WarnOnce
from poold.wire import operations as ops
from poold.wire.operations import Peer
from poold.worker.worker import Worker

log = logging.getLogger(__name__)

_EVENTS_IN_A_REPORT = 200
_SHORTEST_GAP_S = 0.02
_LONGEST_RETRY_S = 2
# While requests queue, the autoscaler needs frequent reports.
_GAP_UNDER_LOAD_S = 1


class ManagerLink:
    def __init__(self, worker: Worker, manager: Peer) -> None:
        self._worker = worker
        self._manager = manager
        self.joined = asyncio.Event()
        self._registered = False
        self._events_sent = 0
        self._asked_interval_s = math.inf
        self._last_sent: HostReport | None = None
        """None if the manager may have missed it."""
        self._orders_reported = 0
        self._whole_due = 0.0
        self._changed = worker.changed
        self._outage = WarnOnce(log, "The manager answers again.")
        self._warning = WarnOnce(log, "The manager can reach this worker again.")
        worker.events.listeners.append(lambda _: self._changed.set())

    @restart_on_error
    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        due, retry_s = 0.0, 0.1
        while True:
            await set_within(self._changed, max(due - loop.time(), 0))
            self._changed.clear()
            report = self._report()
            if loop.time() >= due or report.events or self._is_news(report):
                sent = await self._send(report)
                interval_s = self._interval_s
                if not sent:
                    await asyncio.sleep(min(retry_s, interval_s))
                    due, retry_s = 0, min(retry_s * 2, _LONGEST_RETRY_S)
                    continue
                queueing = any(each.queued_requests for each in report.instances.values())
                due, retry_s = loop.time() + min(interval_s, _GAP_UNDER_LOAD_S if queueing else math.inf), 0.1
            await asyncio.sleep(_SHORTEST_GAP_S)

    async def report_now(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            await within(self._send(self._report()), timeout_s)

    @property
    def _interval_s(self) -> float:
        return min(self._worker.config.cluster.heartbeat_interval_s, self._asked_interval_s)

    def _is_news(self, report: HostReport) -> bool:
        """The reply to an order is a report too. So after an order, one is sent even if it equals the last."""
        last, changed = self._last_sent, self._changed_in(report)
        if last is None or changed is None or self._worker.orders_taken != self._orders_reported:
            return True
        return _host_key(report) != _host_key(last) or any(
            _instance_key(each) != _instance_key(last.instances[name]) for name, each in changed.items()
        )

    def _changed_in(self, report: HostReport) -> dict[str, InstanceReport] | None:
        """The instances that are not as in the last report, or None if some have come or gone."""
        if self._last_sent is None or (last := self._last_sent.instances).keys() != report.instances.keys():
            return None
        return {name: each for name, each in report.instances.items() if each is not last[name]}

    def _report(self) -> HostReport:
        return evolve(self._worker.report(), events=self._worker.events.after(self._events_sent)[:_EVENTS_IN_A_REPORT])

    async def _send(self, report: HostReport) -> bool:
        worker, now = self._worker, asyncio.get_running_loop().time()
        term_before, orders_taken = worker.term, worker.orders_taken
        changed = self._changed_in(report) if now < self._whole_due and orders_taken == self._orders_reported else None
        self._last_sent = None
        try:
            if changed is None:
                reply = await self._manager.call(ops.HEARTBEAT if self._registered else ops.REGISTER_WORKER, report)
                self._whole_due = now + self._interval_s if reply.takes_changes else now
            else:
                reply = await self._manager.call(ops.REPORT_CHANGES, evolve(report, instances=changed))
        except PoolError as error:
            if error.code is Code.NOT_FOUND and self._registered:
                self._registered = False
            else:
                self._outage.warn(f"{error.message} This worker serves on, and keeps trying.")
            return False
        self._registered, self._last_sent, self._orders_reported = True, report, orders_taken
        self._events_sent = max((event.number for event in report.events), default=self._events_sent)
        if len(report.events) == _EVENTS_IN_A_REPORT:
            self._changed.set()
        if worker.term == term_before:
            # Only a leader answers, so its term is accepted even if a restored backup has lowered the number.
            worker.term = reply.term
        self._asked_interval_s = reply.heartbeat_interval_s or math.inf
        self.joined.set()
        self._outage.clear()
        if reply.warning:
            self._warning.warn(reply.warning)
        else:
            self._warning.clear()
        return True


def _host_key(report: HostReport) -> object:
    foreign = [device.foreign_bytes // GIB for device in report.gpu_info]
    return foreign, report.labels, report.runtimes, report.engines, report.reserve_bytes


def _instance_key(each: InstanceReport) -> object:
    """The parts of a report whose change is sent at once. Counters that change with each request wait."""
    return (
        (each.id, each.status, each.sleep_level, each.pid, each.detail, each.error),
        (each.rivals, each.holdup, each.contested, each.queued_requests > 0, each.still_serving),
        (each.allocation, each.spec_hash, each.adapters_pending, each.revision),
    )
