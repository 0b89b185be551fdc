"""Rank 0: derives an order for each other member from its own phase, and acts on their replies."""

import asyncio
import itertools
import math
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from attrs import evolve

from poold.config.schema import Config
from poold.domain.errors import Code, PoolError
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.level import Level
from poold.util.tasks import first_of, restart_on_error
from poold.wire import operations as ops
from poold.wire.groups import GroupStage, MemberOrder, MemberState
from poold.worker.group.base import RISING, GroupSpan
from poold.worker.instance.driver import MemberLeft
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.scheduler import Scheduler
from poold.worker.scheduling.ledger import Occupant

_RETRY_S = 0.25
_STAGES = {
    Phase.PREPARING: GroupStage.FETCH,
    Phase.PREPARED: GroupStage.FETCH,
    Phase.ACTIVE: GroupStage.AWAKE,
    Phase.FALLING_ASLEEP: GroupStage.YIELD,
    Phase.ASLEEP: GroupStage.ASLEEP,
}


class GroupLeader(GroupSpan):
    def __init__(
        self,
        instance: Instance,
        scheduler: Scheduler,
        config: Callable[[], Config],
        now: Callable[[], float],
        connect: Callable[[str], ops.Peer],
    ) -> None:
        super().__init__(instance, scheduler, config, now)
        self._connect = connect
        self._ranks = range(1, len(self._member.hosts))
        self._turn = 0
        """The highest rank that has been asked for room, or for a sleep."""
        self._begun = 0
        """The highest rank that has been told to begin its start or its wake."""
        self._replies: dict[int, tuple[MemberOrder, MemberState, float]] = {}
        self._yielded_in: float | None = None
        self._winding_down_since: float | None = None
        self._run, self._sequence = secrets.token_hex(6), itertools.count(1)

    @restart_on_error
    async def run(self) -> None:
        await first_of(*map(self._keep_in_step, self._ranks))

    @asynccontextmanager
    async def around_work(self) -> AsyncIterator[None]:
        phase = self._instance.phase
        try:
            for rank in self._ranks if phase in (*RISING, Phase.FALLING_ASLEEP) else ():
                self._turn = rank
                await self._until_ready(rank)
            if phase in RISING:
                await self._begin()
                for rank in self._ranks:
                    self._begun = rank
                    await self._until_ready(rank)
            yield
            for rank in self._ranks if phase is Phase.PREPARING else ():
                await self._until_ready(rank)
        finally:
            self._turn, self._begun, self._has_begun = 0, 0, False

    def planned(self, yield_to: Level | None) -> None:
        self._changes.announce()

    def adjust(self, occupant: Occupant) -> Occupant:
        replies, policy = self._replies.values(), occupant.policy
        policy = evolve(
            policy,
            can_level1=policy.can_level1 and all(state.has_ram for _, state, _ in replies),
            # The way from level 1 to level 2 leads through a wake, which would evict models on the other hosts.
            level2_after_s=policy.level2_after_s if occupant.awake else 0,
            pause_levels=(),
        )
        quiet_s = max(policy.min_awake_s, occupant.batch_quiet_s if occupant.has_batch else 0)
        quiet_at = [at - state.rivals_idle_s + quiet_s for _, state, at in replies if state.rivals_idle_s is not None]
        return evolve(
            occupant,
            policy=policy,
            gathering=self._is_gathering,
            warm_start_at=max([occupant.warm_start_at, *quiet_at]),
        )

    def exited(self, failure: EngineFailure | None) -> EngineFailure | None:
        self.lost = None
        self._replies.clear()
        return failure

    async def _until_ready(self, rank: int) -> None:
        self._changes.announce()
        while not ((state := self._state_of(rank)) and state.ready):
            self._instance.note_progress(f"{(state and state.detail) or 'waiting'} on {self._member.worker_of(rank)}")
            await self._changes.next()

    def _state_of(self, rank: int) -> MemberState | None:
        """The reply to the present order."""
        reply = self._replies.get(rank)
        return reply[1] if reply and reply[0] == self._order_for(rank) else None

    def _order_for(self, rank: int) -> MemberOrder:
        instance, record = self._instance, self._instance.record
        stage, starts = _STAGES.get(instance.phase, GroupStage.DOWN), instance.phase is Phase.LAUNCHING
        if instance.phase in RISING and rank <= self._begun:
            stage = GroupStage.SPAWN
        elif instance.phase in RISING:
            stage = GroupStage.RESERVE if rank <= self._turn else GroupStage.HOLD
        elif stage is GroupStage.YIELD and rank > self._turn:
            stage = GroupStage.AWAKE
        is_busy = instance.slots.inflight or instance.slots.queued
        assert record.assignment.member
        return MemberOrder(
            alias=self._member.id_of(rank),
            epoch=record.epoch,
            stage=stage,
            starts=starts,
            level=record.sleep.depth,
            can_level2=self._scheduler.policy_of(instance).can_level2,
            commit=record.assignment.commit,
            port=record.assignment.member.port,
            idle_s=0 if is_busy else record.last_used and max(self._now() - record.last_used, math.ulp(0)),
        )

    async def _keep_in_step(self, rank: int) -> None:
        peer, heard_at = self._connect(self._member.url_of(rank)), self._now()
        while True:
            order = self._order_for(rank)
            is_outdated = partial(self._is_outdated, rank, order)
            if order.stage is GroupStage.DOWN and (self._state_of(rank) or self._now() - heard_at > self._timeout_s):
                await self._changes.until(is_outdated)
                heard_at = self._now()
                continue
            call = peer.call(ops.LEAD_MEMBER, evolve(order, run=self._run, sequence=next(self._sequence)))
            try:
                state = await first_of(call, self._changes.until(is_outdated))
            except PoolError as error:
                if not is_outdated() and order.stage is not GroupStage.DOWN:
                    self._note_silence(rank, order, error, self._now() - heard_at)
                await asyncio.sleep(_RETRY_S)
                continue
            if isinstance(state, MemberState) and not is_outdated():
                heard_at = self._now()
                self._take(rank, order, state)

    def _is_outdated(self, rank: int, order: MemberOrder) -> bool:
        return self._order_for(rank) != order

    def _note_silence(self, rank: int, order: MemberOrder, error: PoolError, silent_s: float) -> None:
        # Before the start, the manager's order may not have reached that worker yet.
        is_removed = error.code is Code.MODEL_NOT_FOUND and order.stage is not GroupStage.FETCH
        if is_removed or silent_s > self._timeout_s:
            self._lose(EngineFailure(f"Its member on {self._member.worker_of(rank)} is lost. {error.message}"))

    def _take(self, rank: int, order: MemberOrder, state: MemberState) -> None:
        instance, host = self._instance, self._member.worker_of(rank)
        before, self._replies[rank] = self._state_of(rank), (order, state, self._now())
        if order.stage is GroupStage.DOWN:
            return
        if state.is_stopping:
            self._wind_down(host)
        if state.error:
            retry = Retry.NEVER if state.is_final else Retry.SOON
            self._lose(EngineFailure(f"Its member on {host} failed. {state.error}", retry, state.error_code))
        elif state.gone and instance.phase is Phase.ASLEEP:
            instance.ask(Level.UNLOADED, f"since {host} has unloaded its part")
        elif state.gone:
            self._lose(MemberLeft(f"{host} has ended its part."))
        elif state.yield_to and instance.phase is Phase.ACTIVE and instance.asked is None:
            # If it is asked twice in one turn, it has been unable to sleep.
            level = Level.UNLOADED if self._yielded_in == instance.turn.awake_since else state.yield_to
            self._yielded_in = instance.turn.awake_since
            instance.ask(level, f"to make room on {host}")
        if state != before or self._scheduler.contended:
            self._scheduler.kick()

    def _wind_down(self, host: str) -> None:
        """Retiring lets the running requests finish, but refuses the queue. So those that wait already go first."""
        instance, oldest = self._instance, self._instance.slots.oldest
        self._winding_down_since = self._winding_down_since or self._now()
        if not instance.record.leaving and (oldest is None or oldest > self._winding_down_since):
            instance.retire(f"{host} is stopping")

    def _lose(self, failure: EngineFailure) -> None:
        self.lost = self.lost or failure
        self._instance.reconsider()
