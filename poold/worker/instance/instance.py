"""The owner of an instance: the task that follows the lifecycle table, and the only writer of its record."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from attrs import evolve

from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.models.instance import Assignment, Level
from poold.domain.models.spec import ModelSpec
from poold.engines.errors import EngineFailure, Retry
from poold.launchers.base import Handle
from poold.util.tasks import ChangeSignal, cancel, first_of, restart_on_error
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver, EngineExited, WrongAnswer
from poold.worker.instance.events import EventReporter
from poold.worker.instance.lifecycle import TRANSITIONS, Inputs, Phase, Trigger, pending_trigger
from poold.worker.instance.record import InstanceRecord, LastFailure
from poold.worker.instance.slots import Slots
from poold.worker.instance.stats import Stats
from poold.worker.scheduling.planner import Step

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 60
_CLEAN_UP_RETRY_S = 1


class Instance:
    def __init__(self, record: InstanceRecord, driver: Driver, surroundings: InstanceContext) -> None:
        self.record = record
        self.driver = driver
        self.id = record.assignment.id
        self.stats = Stats()
        self.changes = ChangeSignal()
        self.step: Step | None = None
        """The scheduler's grant, until the instance's task acts on it."""
        self.asked: Level | None = None
        self.settled_at = Level.ACTIVE
        self.previous_phase = Phase.UNLOADED
        self.yielding = False
        self.resizing = False
        self.detail: str | None = None
        self.urgent = record.assignment.urgent and not record.has_run
        self.awake_since = self.lost_gpu_at = surroundings.now()
        self.idle_since = record.last_used or surroundings.now()
        self._context = surroundings
        self._now = surroundings.now
        self.slots = Slots(
            self.spec.alias,
            self.spec.slots,
            surroundings.config().worker.max_queue,
            surroundings.bodies,
            self._load_changed,
            surroundings.now,
        )
        self._reporter = EventReporter(record, surroundings.events, surroundings.config().node.id)
        self._signal = asyncio.Event()
        self._suspicion = asyncio.Event()
        self._failure: EngineFailure | None = None
        self._granted: Step | None = None
        self._began = self._started_at = self._now()
        self._retry = False
        self._halting = False
        driver.on_exit = self._wake_task
        driver.on_spawn = self._store_handle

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

    # Requests from other tasks. None of them changes the phase.

    def grant(self, step: Step) -> None:
        self.step = step
        self._wake_task()

    def set_yielding(self, yielding: bool) -> None:
        if yielding != self.yielding:
            self.yielding = yielding
            self._update_admission()

    def suspect(self) -> None:
        """A request has failed. Admit no more until the engine has passed a health check."""
        if self.phase is Phase.ACTIVE:
            self._suspicion.set()
            self._update_admission()

    def ask(self, level: Level) -> None:
        self.asked = level
        self.urgent = self.record.wanted = False
        self.reconsider()

    def resize(self) -> None:
        """The instance's share no longer fits, and only a new start can give it a smaller one."""
        if self.phase is Phase.ASLEEP:
            self.ask(Level.UNLOADED)
        elif self.phase is Phase.PREPARED:
            self.resizing = True
            self._wake_task()

    def settle(self, level: Level) -> None:
        """The instance is as near to the requested level as it can get."""
        self.asked, self.settled_at = None, level
        self.changes.announce()
        self.reconsider()

    def load(self) -> None:
        """Reset the crash count, and start or wake the engine."""
        self.record.crashes = 0
        self.record.wanted = self.urgent = self.phase is not Phase.ACTIVE
        self.idle_since = self._now()
        self._retry = self.phase in (Phase.FAILED, Phase.BACKING_OFF)
        self.reconsider()

    def update(self, assignment: Assignment) -> None:
        """Take a changed spec that needs no new engine."""
        held = self.record.assignment
        self.record.assignment = evolve(held, spec=assignment.spec, level2_failed=assignment.level2_failed)
        self.reconsider()

    def mark_used(self) -> None:
        self.idle_since = self.record.last_used = self._now()

    def retire(self) -> None:
        self.record.leaving = True
        self.slots.refuse_all(self._gone_error())
        self.reconsider()

    def halt(self) -> None:
        """Stop the engine now, for a shutdown. The instance stays on record."""
        self._halting = True
        self.slots.refuse_all(self._gone_error())
        self._wake_task()

    def reconsider(self) -> None:
        self._wake_task()
        self._context.changed()

    def check_can_serve(self) -> None:
        """Raise if no slot will become free. After the cool-down, a request may try a failed instance again."""
        if self.record.leaving or self._halting:
            raise self._gone_error()
        trouble = self.record.trouble
        if self.phase is Phase.FAILED and trouble and not self._retry:
            cooldown_s = self._context.config().worker.crash_cooldown_s
            if self._now() < trouble.at + cooldown_s:
                raise self._failure_error()

    def _gone_error(self) -> PoolError:
        if self._halting:
            return PoolError(Code.WORKER_UNAVAILABLE, f"{self._context.config().node.id} is shutting down.")
        return PoolError(Code.MODEL_NOT_FOUND, f"That instance of {self.spec.alias!r} has been stopped.")

    def _failure_error(self) -> PoolError:
        trouble = self.record.trouble
        assert trouble
        return PoolError(trouble.code, f"{self.spec.alias!r} cannot serve. {trouble.message}", retry_after_s=60)

    # The task.

    @restart_on_error
    async def run(self) -> None:
        while self.phase is not Phase.STOPPED:
            if self._halting and self.phase in (Phase.UNLOADED, Phase.FAILED):
                await self.driver.save()
                return
            self._enter(await self._next_trigger())
        await self.driver.forget()

    async def _next_trigger(self) -> Trigger:
        logged = ""
        while True:
            try:
                return await self._work_until_trigger()
            except Exception as error:
                can_fault = Trigger.FAULT in TRANSITIONS[self.phase]
                if repr(error) != logged and not (can_fault and isinstance(error, EngineFailure)):
                    log.exception("The instance %s of %s met an unexpected error.", self.id, self.spec.alias)
                logged = repr(error)
                if can_fault:
                    self._failure = (
                        error if isinstance(error, EngineFailure) else EngineFailure(f"poold failed: {error!r}.")
                    )
                    return Trigger.FAULT
            # The clean-up failed. The engine may still hold its memory, so the only way on is to try again.
            await asyncio.sleep(_CLEAN_UP_RETRY_S)

    async def _work_until_trigger(self) -> Trigger:
        """Do the phase's work until it ends, or until another trigger ends the phase."""
        self._update_admission()
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: self._signal.set())
        try:
            while not work.done():
                if trigger := self._pending_trigger():
                    return trigger
                self._signal.clear()
                await self._signal.wait()
            return work.result()
        finally:
            if not work.done():
                await cancel(work)

    def _pending_trigger(self) -> Trigger | None:
        inputs = Inputs(
            halting=self._halting,
            engine_exited=self.driver.exited,
            leaving=self.record.leaving,
            granted=None if self.step is None else self.step.level,
            resizing=self.resizing,
            needed=self.needed,
            retrying=self._retry or (self.phase is Phase.FAILED and self.slots.queued > 0),
        )
        return pending_trigger(self.phase, inputs)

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
            record.crashes = 0 if lived_s >= self._context.config().worker.crash_cooldown_s else record.crashes
        if left is Phase.EXITING:
            # If this were cleared sooner, a report could say RUNNING, and the manager would stop the instance that this
            # one replaces.
            self._failure = None
        if record.phase is Phase.PREPARING:
            record.awake_use = {}
        if trigger is Trigger.FAULT:
            self._failure = self._failure or EngineExited()
            self._restrict_sleep(left)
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
            record.port = None
            self.slots.refuse_all(self._failure_error())
        if record.phase is Phase.ACTIVE:
            self.awake_since = self._began
            self.urgent = record.wanted = False
            # The instance may have woken only to reach a deeper sleep, but it first serves the requests that came
            # meanwhile.
            self.yielding = False
            self._update_admission()
        self.changes.announce()
        self._context.changed()

    def _restrict_sleep(self, left: Phase) -> None:
        if left is Phase.WAKING:
            self.record.level2_failed = True
            if isinstance(self._failure, WrongAnswer) and self.record.depth is Level.SLEEP_1:
                self.record.level1_failed = True

    def _wake_task(self) -> None:
        self._update_admission()
        self._signal.set()

    def _update_admission(self) -> None:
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
        self._context.load_changed(self)

    # The work of each phase.

    async def _work(self) -> Trigger:
        work: dict[Phase, Callable[[], Coroutine[Any, Any, Trigger | None]]] = {
            Phase.PREPARING: self._prepare,
            Phase.LAUNCHING: self._launch,
            Phase.ACTIVE: self._watch,
            Phase.FALLING_ASLEEP: self._sleep,
            Phase.WAKING: self._wake,
            Phase.EXITING: self._exit,
            Phase.BACKING_OFF: self._back_off,
            Phase.FAILED: self._wait_for_retry,
        }
        await self.driver.save()
        return await work.get(self.phase, _wait_forever)() or Trigger.DONE

    def _progress(self, detail: str) -> None:
        if detail != self.detail:
            self.detail = detail
            self._context.changed()

    async def _prepare(self) -> None:
        if assignment := await self.driver.prepare(self._progress):
            self.record.set_prepared(assignment)

    async def _store_handle(self, handle: Handle, port: int) -> None:
        self.record.set_spawned(handle, port)
        await self.driver.save()

    async def _launch(self) -> None:
        self._progress("loading")
        if started := await self.driver.launch():
            self.record.set_started(started)
        self.record.has_run, self.record.trouble = True, None
        self.idle_since = self._started_at = self._now()
        self._report(EventKind.STARTED)

    async def _sleep(self) -> None:
        if slept := await self.driver.sleep(self.record.depth):
            self.record.set_slept(slept)
        self._report(EventKind.SLEPT, self.record.depth)

    async def _wake(self) -> None:
        await self.driver.wake(self.record.depth)
        self._report(EventKind.WOKE, self.record.depth)

    async def _watch(self) -> None:
        await first_of(self._check_health_when_suspected(), self._watch_for_hang())

    async def _check_health_when_suspected(self) -> None:
        while True:
            await self._suspicion.wait()
            await self.driver.check_health()
            self._suspicion.clear()
            self._update_admission()

    async def _watch_for_hang(self) -> None:
        while True:
            await asyncio.sleep(self._context.config().worker.hang_timeout_s / 2)
            if self.step is None and not self._halting:
                # The lease keeps the engine from being put to sleep while the probe runs.
                lease = self.slots.acquire_background()
                try:
                    await self.driver.check_progress()
                finally:
                    lease.release()
                    self._context.changed()

    async def _exit(self) -> Trigger:
        record = self.record
        had_process = record.process is not None
        failure = await self.driver.terminate(self._failure)
        record.set_exited()
        if failure is None or record.leaving or self._halting:
            if had_process:
                self._report(EventKind.UNLOADED)
            return Trigger.DONE
        return self._count_failure(failure)

    def _count_failure(self, failure: EngineFailure) -> Trigger:
        record = self.record
        message = self.spec.hide_secrets(failure.message)
        excerpt = failure.excerpt and self.spec.hide_secrets(failure.excerpt)
        record.trouble = LastFailure(
            message=message, code=failure.code, retry=failure.retry, excerpt=excerpt, at=self._now()
        )
        record.wanted = True
        if failure.remedy:
            record.add_remedy(failure.remedy)
        if failure.retry is Retry.SOON:
            record.crashes += 1
            looping = record.crashes >= self._context.config().worker.crash_limit
            kind = EventKind.CRASH_LOOP if looping else EventKind.CRASHED
        else:
            kind = EventKind.START_FAILED
        self._reporter.failure(kind, message)
        return Trigger.CRASHED if kind is EventKind.CRASHED else Trigger.GAVE_UP

    async def _back_off(self) -> None:
        first = self._context.config().worker.restart_backoff_s
        wait_s = min(first * 2 ** min(self.record.crashes - 1, 20), _LONGEST_BACKOFF_S)
        self._progress(f"restarting after {wait_s:g} s")
        await asyncio.sleep(wait_s)

    async def _wait_for_retry(self) -> Trigger:
        """A model that has run before is tried again after a cool-down.

        Any other waits for a request or an operator.
        """
        trouble = self.record.trouble
        assert trouble
        if trouble.retry is Retry.WHEN_FILES_APPEAR:
            await self.driver.files_appeared()
        elif trouble.retry is Retry.SOON and self.record.has_run:
            await asyncio.sleep(trouble.at + self._context.config().worker.crash_cooldown_s - self._now())
        else:
            await _wait_forever()
        return Trigger.RETRY

    def _report(self, kind: EventKind, level: Level | None = None) -> None:
        self._reporter.transition(kind, self._granted, self._now() - self._began, level)


async def _wait_forever() -> None:
    await asyncio.get_running_loop().create_future()
