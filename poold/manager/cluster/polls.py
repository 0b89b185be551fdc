"""Asks workers for fresh reports while someone is watching.

Workers send their request counters only with heartbeats. The rate of polls depends neither on the number of clients nor
on the pool's size.
"""

import asyncio
import heapq
import time
from collections.abc import Collection

from poold.domain.errors import PoolError
from poold.manager.cluster.controller import Controller
from poold.manager.cluster.fleet import Member
from poold.models.host import HostReport
from poold.util.errors import is_shortage
from poold.util.tasks import Tasks
from poold.wire import messages as m
from poold.wire import operations as ops

_REPLY_TIMEOUT_S = 0.3


class Polls:
    def __init__(self, controller: Controller, tasks: Tasks, *, workers_in_a_round: int, round_every_s: float) -> None:
        self._controller = controller
        self._tasks = tasks
        self._workers_in_a_round = workers_in_a_round
        self._round_every_s = round_every_s
        self._round_at = float("-inf")
        self._asked_at: dict[str, float] = {}
        self._under_way: set[str] = set()

    async def refresh(self, favoured: Collection[str] = (), suspects: Collection[str] = ()) -> None:
        """A round takes those that were asked longest ago, one of the `favoured`, and every suspect."""
        now, members = time.monotonic(), self._controller.fleet.members
        if now - self._round_at < self._round_every_s:
            return
        living = [key for key, each in members.items() if not (each.lost or each.unreachable)]
        self._round_at, self._asked_at = now, {key: self._asked_at.get(key, 0) for key in living}
        free, age = set(living) - self._under_way, self._asked_at.__getitem__
        due = {*heapq.nsmallest(1, free.intersection(favoured), key=age), *free.intersection(suspects)}
        due.update(heapq.nsmallest(max(self._workers_in_a_round - len(due), 1), free - due, key=age))
        self._asked_at.update(dict.fromkeys(due, now))
        self._under_way.update(due)
        if due:
            await asyncio.wait([self._tasks.spawn(self._ask(each)) for each in due], timeout=_REPLY_TIMEOUT_S)

    async def _ask(self, worker_id: str) -> None:
        fleet = self._controller.fleet
        member = fleet.members.get(worker_id)
        found: HostReport | PoolError
        try:
            found = await self._controller.worker(worker_id).call(ops.WORKER_INFO, m.Nothing())
        except PoolError as error:
            found = error
        finally:
            self._under_way.discard(worker_id)
        if member and fleet.members.get(worker_id) is member:
            note_answer(member, found)
            if isinstance(found, HostReport) and found.run == member.report.run:
                fleet.accept(member, found)


def note_answer(member: Member, found: HostReport | PoolError) -> None:
    if isinstance(found, HostReport):
        member.unanswered = None
    elif not is_shortage(found):
        member.unanswered = found.message
