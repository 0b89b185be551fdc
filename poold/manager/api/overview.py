"""The whole pool in one reply, with statistics fresh enough for a live display.

Workers send their request counters only with heartbeats. So they are polled while a client is watching, at a rate that
depends neither on the number of clients nor on the pool's size.
"""

import asyncio
import heapq
import time
from contextlib import suppress

from poold.domain.errors import PoolError
from poold.domain.wire import messages as m
from poold.domain.wire import operations as ops
from poold.manager.cluster.controller import Controller
from poold.util.tasks import Tasks

_ROUND_EVERY_S = 0.5
_WORKERS_IN_A_ROUND = 25
_REPLY_TIMEOUT_S = 0.3


class Overview:
    def __init__(self, leader: ops.Peer, controller: Controller, tasks: Tasks) -> None:
        self._leader = leader
        self._controller = controller
        self._tasks = tasks
        self._round_at = float("-inf")
        self._asked_at: dict[str, float] = {}
        self._unanswered: set[str] = set()

    async def get(self, query: m.EventQuery) -> m.PoolView:
        if asking := self._ask_some():
            await asyncio.wait(asking, timeout=_REPLY_TIMEOUT_S)
        call = self._leader.call
        return m.PoolView(
            now=time.time(),
            workers=(await call(ops.LIST_WORKERS, m.Nothing())).workers,
            models=(await call(ops.LIST_MODELS, m.Nothing())).models,
            events=(await call(ops.LIST_EVENTS, query)).events,
        )

    def _ask_some(self) -> list[asyncio.Task[None]]:
        now = time.monotonic()
        if now - self._round_at < _ROUND_EVERY_S:
            return []
        living = [key for key, each in self._controller.fleet.members.items() if not (each.lost or each.unreachable)]
        self._round_at, self._asked_at = now, {key: self._asked_at.get(key, 0) for key in living}
        due = heapq.nsmallest(_WORKERS_IN_A_ROUND, set(living) - self._unanswered, key=self._asked_at.__getitem__)
        self._asked_at.update(dict.fromkeys(due, now))
        self._unanswered.update(due)
        return [self._tasks.spawn(self._ask(worker_id)) for worker_id in due]

    async def _ask(self, worker_id: str) -> None:
        fleet = self._controller.fleet
        try:
            with suppress(PoolError):
                report = await self._controller.worker(worker_id).call(ops.WORKER_INFO, m.Nothing())
                if (member := fleet.members.get(worker_id)) and report.run == member.report.run:
                    fleet.accept(member, report)
        finally:
            self._unanswered.discard(worker_id)
