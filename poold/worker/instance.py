"""The one owner of an instance: a task that walks the lifecycle table."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from attrs import frozen

from poold.config.schema import Config
from poold.domain.budget import Budget
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.instance import Level
from poold.domain.spec import ModelSpec
from poold.domain.tasks import Changes, cancel, first_of
from poold.engines.base import Failure, Retry
from poold.telemetry.events import EventFeed
from poold.worker.driver import Driver, Exited, WrongAnswer
from poold.worker.figures import Figures
from poold.worker.lifecycle import TRANSITIONS, Phase, Trigger
from poold.worker.narrator import Narrator
from poold.worker.planner import Step
from poold.worker.record import Record, Trouble
from poold.worker.slots import Slots

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 60


@frozen(kw_only=True)
class Surroundings:
    """What all instances of a worker share."""

    config: Callable[[], Config]
    now: Callable[[], float]
    """Unix time that never steps."""
    events: EventFeed
    bodies: Budget
    changed: Callable[[], None]
    """The phase, or what is wanted of the instance, has changed."""
    load_changed: Callable[["Instance"], None]


class Instance:
    def __init__(self, record: Record, driver: Driver, surroundings: Surroundings) -> None:
        self.record = record
        self.driver = driver
        self.id = record.assignment.id
        self.figures = Figures()
        self.changes = Changes()
        self.step: Step | None = None
        """The scheduler's grant, from the moment that it is given until the instance takes it up."""
        self.asked: Level | None = None
        self.settled_at = Level.ACTIVE
        self.previous_phase = Phase.UNLOADED
        self.yielding = False
        self.probing = False
        self.resizing = False
        self.detail: str | None = None
        self.urgent = record.assignment.urgent and not record.has_run
        self.awake_since = self.lost_gpu_at = surroundings.now()
        self.idle_since = record.last_used or surroundings.now()
        self._around = surroundings
        self._now = surroundings.now
        self.slots = Slots(
            self.spec.alias,
            self.spec.slots,
            surroundings.config().worker.max_queue,
            surroundings.bodies,
            self._load_changed,
            surroundings.now,
        )
        self._narrator = Narrator(record, surroundings.events, surroundings.config().node.id)
        self._signal = asyncio.Event()
        self._suspicion = asyncio.Event()
        self._failure: Failure | None = None
        self._granted: Step | None = None
        self._began = self._started_at = self._now()
        self._retry = False
        self._halting = False
        driver.on_exit = self._notice

    @property
    def spec(self) -> ModelSpec:
        return self.record.assignment.spec

    @property
    def phase(self) -> Phase:
        return self.record.phase

    @property
    def needed(self) -> bool:
        if self.record.leaving or self._halting:
            return False
        return bool(self.slots.queued or self.record.wanted or self.spec.always_on)

    @property
    def failing(self) -> bool:
        return self._failure is not None or self.record.trouble is not None

    # What others may ask. None of it changes the phase.

    def grant(self, step: Step) -> None:
        self.step = step
        self._notice()

    def set_yielding(self, yielding: bool) -> None:
        if yielding != self.yielding:
            self.yielding = yielding
            self._set_gate()

    def suspect(self) -> None:
        """A request has failed. Admit no other until the engine has shown that it is alive."""
        if self.phase is Phase.ACTIVE:
            self._suspicion.set()
            self._set_gate()

    def ask(self, level: Level) -> None:
        self.asked = level
        self.urgent = self.record.wanted = False
        self.reconsider()

    def size_anew(self) -> None:
        """Its share no longer fits, and only a new start can give it a smaller one."""
        if self.phase is Phase.ASLEEP:
            self.ask(Level.UNLOADED)
        elif self.phase is Phase.PREPARED:
            self.resizing = True
            self._notice()

    def settle(self, level: Level) -> None:
        """It is as near to the level asked for as it can get."""
        self.asked, self.settled_at = None, level
        self.changes.announce()
        self.reconsider()

    def load(self) -> None:
        """Forget its crashes, and bring it up."""
        self.record.crashes = 0
        self.record.wanted = self.urgent = self.phase is not Phase.ACTIVE
        self.idle_since = self._now()
        self._retry = self.phase in (Phase.FAILED, Phase.BACKING_OFF)
        self.reconsider()

    def retire(self) -> None:
        self.record.leaving = True
        self.slots.refuse_all(self._gone())
        self.reconsider()

    def halt(self) -> None:
        """Stop the engine now, for a shutdown. The instance stays on record."""
        self._halting = True
        self.slots.refuse_all(self._gone())
        self._notice()

    def reconsider(self) -> None:
        self._notice()
        self._around.changed()

    def check_can_serve(self) -> None:
        """Raise if waiting for a slot would be in vain. After a cool-down, a request tries a failed one again."""
        if self.record.leaving or self._halting:
            raise self._gone()
        trouble = self.record.trouble
        if self.phase is Phase.FAILED and trouble and not self._retry:
            cooldown_s = self._around.config().worker.crash_cooldown_s
            if self._now() < trouble.at + cooldown_s:
                raise self._failed()

    def _gone(self) -> PoolError:
        if self._halting:
            return PoolError(Code.WORKER_UNAVAILABLE, f"{self._around.config().node.id} is shutting down.")
        return PoolError(Code.MODEL_NOT_FOUND, f"That instance of {self.spec.alias!r} has been stopped.")

    def _failed(self) -> PoolError:
        trouble = self.record.trouble
        assert trouble
        return PoolError(trouble.code, f"{self.spec.alias!r} cannot serve. {trouble.message}", retry_after_s=60)

    # The task.

    async def run(self) -> None:
        while self.phase is not Phase.STOPPED:
            if self._halting and self.phase in (Phase.UNLOADED, Phase.FAILED):
                await self.driver.save()
                return
            self._enter(await self._next_trigger())
        await self.driver.forget()

    async def _next_trigger(self) -> Trigger:
        """Do the phase's work until it ends, or until something comes up that the phase has a row for."""
        self._set_gate()
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: self._signal.set())
        try:
            while not work.done():
                if trigger := self._come_up():
                    return trigger
                self._signal.clear()
                await self._signal.wait()
            return work.result()
        except Exception as error:
            if not isinstance(error, Failure):
                log.exception("The instance %s of %s met an unexpected error.", self.id, self.spec.alias)
            self._failure = error if isinstance(error, Failure) else Failure(f"poold failed: {error!r}.")
            return Trigger.FAULT if Trigger.FAULT in TRANSITIONS[self.phase] else await self._recover()
        finally:
            if not work.done():
                await cancel(work)

    async def _recover(self) -> Trigger:
        """Clearing up failed. The memory may still be held, so there is no way on but to try again."""
        await asyncio.sleep(1)
        return await self._next_trigger()

    def _come_up(self) -> Trigger | None:
        granted = None if self.step is None else self.step.level
        conditions = {
            Trigger.HALT: self._halting,
            Trigger.FAULT: self.driver.exited,
            Trigger.RETIRE: self.record.leaving,
            Trigger.LAUNCH: granted is Level.ACTIVE,
            Trigger.WAKE: granted is Level.ACTIVE,
            Trigger.SLEEP: granted in (Level.SLEEP_1, Level.SLEEP_2),
            Trigger.UNLOAD: granted is Level.UNLOADED,
            Trigger.RESIZE: self.resizing,
            Trigger.NEEDED: self.needed,
            Trigger.UNNEEDED: not self.needed,
            Trigger.RETRY: self._retry or (self.phase is Phase.FAILED and self.slots.queued > 0),
        }
        rows = TRANSITIONS[self.phase]
        return next((trigger for trigger, holds in conditions.items() if holds and trigger in rows), None)

    def _enter(self, trigger: Trigger) -> None:
        record, left = self.record, self.phase
        self.previous_phase, record.phase = left, TRANSITIONS[left][trigger]
        self._granted, self.step = self.step, None
        self._began, self.detail = self._now(), None
        self._retry = self.resizing = False
        self._suspicion.clear()
        if left is Phase.ACTIVE:
            self.lost_gpu_at = self._began
        if record.phase is Phase.EXITING and left not in (Phase.PREPARING, Phase.LAUNCHING):
            lived_s = self._began - self._started_at
            record.crashes = 0 if lived_s >= self._around.config().worker.crash_cooldown_s else record.crashes
        if left is Phase.EXITING:
            # Not sooner: a report in between would say RUNNING, and the engine that it is to replace would be stopped.
            self._failure = None
        if record.phase is Phase.PREPARING:
            record.awake_use = {}
        if trigger is Trigger.FAULT:
            self._failure = self._failure or Exited()
            self._lose_trust(left)
        elif trigger is Trigger.HALT:
            record.wanted |= record.process is not None
        elif trigger is Trigger.SLEEP:
            assert self._granted
            record.depth = self._granted.level
            record.holds_ram |= record.depth is Level.SLEEP_1
            record.awake_use = {str(index): size for index, size in self.driver.measured.items()}
        elif trigger is Trigger.RETRY:
            record.crashes, record.trouble, record.wanted = 0, None, True
        elif trigger is Trigger.GAVE_UP:
            self.driver.give_up_port()
            self.slots.refuse_all(self._failed())
        if record.phase is Phase.ACTIVE:
            self.awake_since = self._began
            self.urgent = record.wanted = False
            # It may have been woken only to sleep more deeply, but whoever has come since is served first.
            self.yielding = False
            self._set_gate()
        self.changes.announce()
        self._around.changed()

    def _lose_trust(self, left: Phase) -> None:
        if left is Phase.WAKING:
            self.record.level2_failed = True
            if isinstance(self._failure, WrongAnswer) and self.record.depth is Level.SLEEP_1:
                self.record.level1_failed = True

    def _notice(self) -> None:
        self._set_gate()
        self._signal.set()

    def _set_gate(self) -> None:
        closed = (
            self.step
            or self.yielding
            or self.asked is not None
            or self.record.leaving
            or self._halting
            or self._suspicion.is_set()
            or self.driver.exited
        )
        self.slots.set(is_open=self.phase is Phase.ACTIVE and not closed, capacity=self.spec.slots)

    def _load_changed(self) -> None:
        if self.phase is not Phase.ACTIVE:
            self._signal.set()
        self._around.load_changed(self)

    # The work of each phase.

    async def _work(self) -> Trigger:
        work: dict[Phase, Callable[[], Coroutine[Any, Any, Trigger | None]]] = {
            Phase.PREPARING: lambda: self.driver.prepare(self._progress),
            Phase.LAUNCHING: self._launch,
            Phase.ACTIVE: self._watch,
            Phase.FALLING_ASLEEP: self._sleep,
            Phase.WAKING: self._wake,
            Phase.EXITING: self._exit,
            Phase.BACKING_OFF: self._back_off,
            Phase.FAILED: self._await_second_chance,
        }
        await self.driver.save()
        return await work.get(self.phase, _rest)() or Trigger.DONE

    def _progress(self, detail: str) -> None:
        if detail != self.detail:
            self.detail = detail
            self._around.changed()

    async def _launch(self) -> None:
        self._progress("loading")
        await self.driver.launch()
        self.record.has_run, self.record.trouble = True, None
        self.idle_since = self._started_at = self._now()
        self._tell(EventKind.STARTED)

    async def _sleep(self) -> None:
        await self.driver.sleep(self.record.depth)
        self._tell(EventKind.SLEPT, self.record.depth)

    async def _wake(self) -> None:
        await self.driver.wake(self.record.depth)
        self._tell(EventKind.WOKE, self.record.depth)

    async def _watch(self) -> None:
        await first_of(self._answer_suspicions(), self._watch_for_hang())

    async def _answer_suspicions(self) -> None:
        while True:
            await self._suspicion.wait()
            await self.driver.check_health()
            self._suspicion.clear()
            self._set_gate()

    async def _watch_for_hang(self) -> None:
        while True:
            await asyncio.sleep(self._around.config().worker.hang_timeout_s / 2)
            if self.step is None and not self._halting:
                # The probe is a request in flight like any other, which no sleep may cut.
                self.probing = True
                try:
                    await self.driver.check_progress()
                finally:
                    self.probing = False
                    self._around.changed()

    async def _exit(self) -> Trigger:
        record = self.record
        had_process = record.process is not None
        failure = await self.driver.terminate(self._failure)
        record.holds_ram = False
        if failure is None or record.leaving or self._halting:
            if had_process:
                self._tell(EventKind.UNLOADED)
            return Trigger.DONE
        return self._count(failure)

    def _count(self, failure: Failure) -> Trigger:
        record = self.record
        message = self.spec.hide_secrets(failure.message)
        excerpt = failure.excerpt and self.spec.hide_secrets(failure.excerpt)
        record.trouble = Trouble(
            message=message, code=failure.code, retry=failure.retry, excerpt=excerpt, at=self._now()
        )
        record.wanted = True
        if failure.retry is Retry.SOON:
            record.crashes += 1
            looping = record.crashes >= self._around.config().worker.crash_limit
            kind = EventKind.CRASH_LOOP if looping else EventKind.CRASHED
        else:
            kind = EventKind.START_FAILED
        self._narrator.failure(kind, message)
        return Trigger.CRASHED if kind is EventKind.CRASHED else Trigger.GAVE_UP

    async def _back_off(self) -> None:
        first = self._around.config().worker.restart_backoff_s
        wait_s = min(first * 2 ** min(self.record.crashes - 1, 20), _LONGEST_BACKOFF_S)
        self._progress(f"restarting after {wait_s:g} s")
        await asyncio.sleep(wait_s)

    async def _await_second_chance(self) -> Trigger:
        """A model that has worked before is tried again after a cool-down. Any other waits to be asked for."""
        trouble = self.record.trouble
        assert trouble
        if trouble.retry is Retry.WHEN_FILES_APPEAR:
            await self.driver.files_appeared()
        elif trouble.retry is Retry.SOON and self.record.has_run:
            await asyncio.sleep(trouble.at + self._around.config().worker.crash_cooldown_s - self._now())
        else:
            await _rest()
        return Trigger.RETRY

    def _tell(self, kind: EventKind, level: Level | None = None) -> None:
        self._narrator.transition(kind, self._granted, self._now() - self._began, level)


async def _rest() -> None:
    await asyncio.get_running_loop().create_future()
