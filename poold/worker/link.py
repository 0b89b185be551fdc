"""Keeps the manager informed: a registration, then a report on every change and on a timer."""

import asyncio
import logging
import math
from contextlib import suppress

from attrs import evolve

from poold.domain import operations as ops
from poold.domain.errors import Code, PoolError
from poold.domain.host import HostReport
from poold.domain.operations import Peer
from poold.domain.tasks import Complaint, set_within, within
from poold.domain.units import GIB
from poold.worker.worker import Worker

log = logging.getLogger(__name__)

_EVENTS_IN_A_REPORT = 200
_SHORTEST_GAP_S = 0.02
_LONGEST_RETRY_S = 2
# While requests queue, the autoscaler needs to see how that develops.
_GAP_UNDER_LOAD_S = 1


class ManagerLink:
    def __init__(self, worker: Worker, manager: Peer) -> None:
        self._worker = worker
        self._manager = manager
        self.joined = asyncio.Event()
        self._registered = False
        self._events_sent = 0
        self._asked_interval_s = math.inf
        self._told: object = None
        self._changed = asyncio.Event()
        self._trouble = Complaint(log, "The manager answers again.")
        self._warning = Complaint(log, "The manager can reach this worker again.")
        worker.on_change = self._changed.set
        worker.events.listeners.append(lambda _: self._changed.set())

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        due, retry_s = 0.0, 0.1
        while True:
            await set_within(self._changed, max(due - loop.time(), 0))
            self._changed.clear()
            report = self._report()
            if loop.time() >= due or report.events or (_gist(report), self._worker.orders_taken) != self._told:
                sent = await self._send(report)
                interval_s = min(self._worker.config.cluster.heartbeat_interval_s, self._asked_interval_s)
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

    def _report(self) -> HostReport:
        return evolve(self._worker.report(), events=self._worker.events.after(self._events_sent)[:_EVENTS_IN_A_REPORT])

    async def _send(self, report: HostReport) -> bool:
        worker = self._worker
        term_before = worker.term
        # The reply to an order is a report too, after which the manager may know something else than this one.
        told = _gist(report), worker.orders_taken
        try:
            reply = await self._manager.call(ops.HEARTBEAT if self._registered else ops.REGISTER_WORKER, report)
        except PoolError as error:
            if error.code is Code.NOT_FOUND and self._registered:
                self._registered = False
            else:
                self._trouble.make(f"{error.message} This worker serves on, and keeps trying.")
            return False
        self._registered, self._told = True, told
        self._events_sent = max((event.number for event in report.events), default=self._events_sent)
        if len(report.events) == _EVENTS_IN_A_REPORT:
            self._changed.set()
        if worker.term == term_before:
            # Only a leader answers, so this holds even where a restored backup has lowered the number.
            worker.term = reply.term
        self._asked_interval_s = reply.heartbeat_interval_s or math.inf
        self.joined.set()
        self._trouble.withdraw()
        if reply.warning:
            self._warning.make(reply.warning)
        else:
            self._warning.withdraw()
        return True


def _gist(report: HostReport) -> object:
    """What is worth a message of its own. Figures that move with each request wait for the next one."""
    return (
        [device.foreign_bytes // GIB for device in report.gpu_info],
        report.labels,
        report.runtimes,
        report.engines,
        report.reserve_bytes,
        [
            (name, each.id, each.status, each.sleep_level, each.pid, each.detail, each.error, each.rivals)
            for name, each in report.instances.items()
        ],
        [
            (each.allocation, each.spec_hash, each.holdup, each.queued_requests > 0)
            for each in report.instances.values()
        ],
    )
