"""The whole pool in one reply, with statistics fresh enough for a live display."""

import time

from poold.manager.cluster.controller import Controller
from poold.manager.cluster.polls import Polls
from poold.util.tasks import Tasks
from poold.wire import messages as m
from poold.wire import operations as ops


class Overview:
    def __init__(self, leader: ops.Peer, controller: Controller, tasks: Tasks) -> None:
        self._leader = leader
        self._polls = Polls(controller, tasks, workers_in_a_round=25, round_every_s=0.5)

    async def get(self, query: m.EventQuery) -> m.PoolView:
        await self._polls.refresh()
        call = self._leader.call
        return m.PoolView(
            now=time.time(),
            workers=(await call(ops.LIST_WORKERS, m.Nothing())).workers,
            models=(await call(ops.LIST_MODELS, m.Nothing())).models,
            events=(await call(ops.LIST_EVENTS, query)).events,
        )
