"""A member other than rank 0: turns the orders of rank 0 into claims on this host's GPUs."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from attrs import evolve

from poold.config.schema import Config
from poold.domain.errors import PoolError
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.level import Level
from poold.util.tasks import Tasks, restart_on_error, within
from poold.wire.groups import GroupStage, MemberOrder, MemberState
from poold.worker.group.base import EXCHANGE_EVERY_S, RISING, GroupSpan
from poold.worker.instance.driver import MemberLeft
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.scheduler import Scheduler
from poold.worker.scheduling.ledger import Occupant

_HOLDING = (*RISING, Phase.ACTIVE, Phase.FALLING_ASLEEP, Phase.ASLEEP)
_HAS_RISEN = (GroupStage.AWAKE, GroupStage.YIELD, GroupStage.ASLEEP)
# A host that is stopping gives up on a silent rank 0 sooner, since that may have stopped too.
_SILENCE_WHILE_STOPPING_S = 5


class GroupFollower(GroupSpan):
    def __init__(
        self, instance: Instance, scheduler: Scheduler, config: Callable[[], Config], now: Callable[[], float]
    ) -> None:
        super().__init__(instance, scheduler, config, now)
        self._order = MemberOrder(alias=instance.id, epoch=instance.record.epoch, stage=GroupStage.HOLD)
        self._heard_at = self._summoned_at = now()
        self._told: tuple[MemberOrder, MemberState] | None = None
        self._yield_to: Level | None = None
        self._failure: tuple[int, PoolError] | None = None
        """With the epoch in which it happened."""
        self._fetching: asyncio.Task[object] | None = None
        self._fetch_detail: str | None = None
        self._is_stopping = False
        self._tasks = Tasks()

    @restart_on_error
    async def run(self) -> None:
        """Without rank 0, nobody knows what the engine holds. So a reservation expires by ending the engine."""
        try:
            while True:
                await self._changes.until(lambda: self._order.stage is not GroupStage.DOWN)
                await asyncio.sleep(EXCHANGE_EVERY_S)
                if self._now() - self._heard_at > self._timeout_s:
                    self._order = evolve(self._order, stage=GroupStage.DOWN)
                    self._instance.reconsider()
        finally:
            await self._tasks.close()

    async def drain(self) -> None:
        """Return once rank 0 needs this engine no more. Only rank 0 knows of the group's requests."""
        self._is_stopping = True
        self._changes.announce()
        while self._order.stage is not GroupStage.DOWN and self._now() - self._heard_at < _SILENCE_WHILE_STOPPING_S:
            if self._instance.phase in (Phase.FAILED, Phase.STOPPED):
                return
            await self._changes.next(EXCHANGE_EVERY_S)

    async def take(self, order: MemberOrder) -> MemberState:
        """If rank 0 knows the reply already, this waits a while for a change."""
        if order.run == self._order.run and order.sequence < self._order.sequence:
            return MemberState()
        if order != self._order or self._scheduler.contended:
            self._scheduler.kick()
        self._order, self._heard_at = order, self._now()
        self._follow()
        with suppress(TimeoutError):
            await within(self._changes.until(lambda: self._told != (self._order, self._state())), EXCHANGE_EVERY_S)
        if self._order is not order:
            return MemberState()
        self._told = order, self._state()
        if order.stage is GroupStage.FETCH and self._told[1].error:
            self._fetching = None
        return self._told[1]

    @asynccontextmanager
    async def around_work(self) -> AsyncIterator[None]:
        phase = self._instance.phase
        self._has_begun = False
        if phase in RISING:
            await self._changes.until(lambda: self._order.stage in (GroupStage.SPAWN, *_HAS_RISEN))
            await self._begin()
        if phase is Phase.WAKING:
            await self._changes.until(lambda: self._order.stage in _HAS_RISEN)
        elif phase is Phase.FALLING_ASLEEP:
            # Until rank 0 has been heard from after a restart, the sleep may not have happened.
            await self._changes.until(lambda: self._order.stage is not GroupStage.YIELD and self._order.run)
        yield
        if phase is Phase.LAUNCHING:
            await self._changes.until(lambda: self._order.stage in _HAS_RISEN)
            await self._instance.driver.check_progress()

    def planned(self, yield_to: Level | None) -> None:
        self._yield_to = yield_to
        self._follow()

    def adjust(self, occupant: Occupant) -> Occupant:
        order, instance = self._order, self._instance
        is_busy = occupant.awake and (order.idle_s == 0 or instance.phase in RISING)
        used_at = -math.inf if order.idle_s is None else self._heard_at - order.idle_s
        # The level has been decided by rank 0, from what this host had said that it could do.
        is_bound = instance.asked in (Level.SLEEP_1, Level.SLEEP_2)
        return evolve(
            occupant,
            waiting_since=self._summoned_at if self.summoned or is_busy else None,
            wanted=False,
            last_used=used_at,
            idle_since=max(used_at, instance.turn.awake_since),
            is_led=instance.record.epoch == order.epoch
            and order.stage not in (GroupStage.DOWN, GroupStage.FETCH, *_HAS_RISEN[1:]),
            gathering=self._is_gathering,
            holds_ram=occupant.holds_ram or instance.asked is Level.SLEEP_1,
            policy=evolve(
                occupant.policy,
                level1_after_s=0,
                level2_after_s=0,
                unload_after_s=0,
                can_sleep=occupant.policy.can_sleep or is_bound,
                can_level1=occupant.policy.can_level1 or is_bound,
                can_level2=order.can_level2 or is_bound,
                pause_levels=(),
            ),
        )

    def exited(self, failure: EngineFailure | None) -> EngineFailure | None:
        """Rank 0 counts the failures of the whole group."""
        if failure and not isinstance(failure, MemberLeft):
            epoch = (
                self._order.epoch if self._instance.previous_phase is Phase.PREPARING else self._instance.record.epoch
            )
            self._failure = epoch, failure
        self.lost = None
        return None

    @property
    def _error(self) -> PoolError | None:
        order, task = self._order, self._fetching
        if order.stage is GroupStage.FETCH:
            error = task.exception() if task and task.done() and not task.cancelled() else None
            return error if isinstance(error, PoolError | None) else EngineFailure(f"poold failed: {error!r}.")
        if self._failure and self._failure[0] == order.epoch:
            return self._failure[1]
        return self._scheduler.no_room_for(self._instance) if self.summoned else None

    def _follow(self) -> None:
        instance, order = self._instance, self._order
        phase, is_current = instance.phase, instance.record.epoch == order.epoch
        has_failed = self._failure is not None and self._failure[0] == order.epoch
        may_rise = not is_current and phase not in _HOLDING if order.starts else is_current and phase is Phase.ASLEEP
        summoned = order.epoch if order.stage is GroupStage.RESERVE and may_rise and not has_failed else 0
        if order.run:
            instance.join(order.commit, order.port)
        if summoned != self.summoned:
            self.summoned, self._summoned_at = summoned, self._now() if summoned else self._summoned_at
            instance.reconsider()
        if phase in _HOLDING and (order.stage in (GroupStage.DOWN, GroupStage.FETCH) or not is_current):
            self._end_engine()
        elif phase is Phase.ACTIVE and order.stage is GroupStage.YIELD and instance.asked is None:
            instance.ask(order.level, "with rank 0")
        if order.stage is not GroupStage.FETCH and self._fetching:
            self._fetching.cancel()
            self._fetching = None
        elif order.stage is GroupStage.FETCH and not self._fetching:
            self._fetching = self._tasks.spawn(instance.driver.prepare(self._note_fetch))
            self._fetching.add_done_callback(lambda _: self._changes.announce())
        self._changes.announce()

    def _end_engine(self) -> None:
        instance = self._instance
        if instance.phase in (Phase.ACTIVE, Phase.ASLEEP):
            if instance.asked is not Level.UNLOADED:
                instance.ask(Level.UNLOADED, "with rank 0")
        elif not self.lost:
            self.lost = MemberLeft("Rank 0 has ended its part.")
            instance.reconsider()

    def _note_fetch(self, detail: str) -> None:
        self._fetch_detail = detail

    def _state(self) -> MemberState:
        instance, order, error = self._instance, self._order, self._error
        has_engine = instance.record.epoch == order.epoch and instance.phase in _HOLDING and not self.lost
        if order.stage is GroupStage.FETCH:
            ready = self._fetching is not None and self._fetching.done()
        elif order.stage is GroupStage.YIELD:
            ready = has_engine and instance.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP)
        else:
            ready = has_engine and instance.phase in (*RISING, Phase.ACTIVE) and instance.asked is None
            ready &= not (order.stage is GroupStage.SPAWN and self._is_gathering)
        is_due = order.stage not in (GroupStage.DOWN, GroupStage.FETCH) and (
            not order.starts or instance.record.epoch == order.epoch
        )
        ledger = self._scheduler.ledger()
        own = ledger.occupants.get(instance.id)
        rivals = [ledger.occupants[each] for each in ledger.rivals(own)] if own else []
        waits = self._scheduler.decision.waits.get(instance.id) or instance.detail
        return MemberState(
            ready=ready and not error,
            detail=self._fetch_detail if order.stage is GroupStage.FETCH else waits,
            # While it exits, the cause is not known yet.
            gone=is_due and not has_engine and instance.phase is not Phase.EXITING and not self.lost,
            error=instance.spec.hide_secrets(error.message) if error else None,
            error_code=error.code if error else MemberState().error_code,
            is_final=isinstance(error, EngineFailure) and error.retry is not Retry.SOON,
            yield_to=self._yield_to,
            is_stopping=self._is_stopping,
            has_ram=own is None or ledger.lightest_sleep(own) is Level.SLEEP_1,
            rivals_idle_s=min(
                (0 if each.busy else min(self._now() - each.last_used, 1e9) for each in rivals), default=None
            ),
        )
