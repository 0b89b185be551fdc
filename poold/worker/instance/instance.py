"""An instance's task, which follows the lifecycle table. Nothing but an `Instance` writes its record."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any

from poold.domain.events import EventKind
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.instance import Level
from poold.engines.client import ErrorStatus
from poold.launchers.base import CannotStop, Handle
from poold.net.address import Address
from poold.util.errors import is_shortage
from poold.util.tasks import cancel, first_of, restart_on_error
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import (
    Driver,
    EngineExited,
    ForkFailed,
    MemberLeft,
    NotRecorded,
    ReloadFailed,
    WrongAnswer,
)
from poold.worker.instance.events import EventReporter
from poold.worker.instance.lifecycle import TRANSITIONS, Inputs, Phase, Trigger, pending_trigger
from poold.worker.instance.record import InstanceRecord, LastFailure
from poold.worker.instance.state import InstanceState
from poold.worker.scheduling.decision import Step

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 60
_CLEAN_UP_RETRY_S = 1
_SHORTAGE_RETRY_S = 0.2
_FULL_DISK_RETRY_S = 1
_LONGEST_HOLD_OFF_S = 3600
# After a failed start, its neighbours get the GPU for so many times as long.
_PROBATION = 9


class Instance(InstanceState):
    def __init__(self, record: InstanceRecord, driver: Driver, surroundings: InstanceContext) -> None:
        super().__init__(record, driver, surroundings)
        self._reporter = EventReporter(record, surroundings.events, surroundings.config().node.id)
        self._granted: Step | None = None
        self._began = self._started_at = self._now()
        self._least_backoff_s = self._failed_start_s = 0.0
        self._gave_way = 0
        driver.on_spawn = self._store_handle

    @restart_on_error
    async def run(self) -> None:
        while self.phase is not Phase.STOPPED:
            if self._halting and self.phase in (Phase.UNLOADED, Phase.FAILED):
                await self.driver.save()
                return
            try:
                self._enter(await self._next_trigger())
            except CannotStop:
                # The record stays, so that the next poold ends the engine.
                return
        await self.driver.forget()

    async def _next_trigger(self) -> Trigger:
        logged = ""
        while True:
            try:
                return await self._work_until_trigger()
            except CannotStop as why:
                if self.detail != str(why):
                    log.warning("The engine of %s may still run, since %s.", self.spec.alias, why)
                self.note_progress(str(why))
                if self._halting:
                    raise
            except Exception as error:
                if is_shortage(error):
                    # The work is idempotent, and the engine is not at fault.
                    self.note_progress("waiting, since poold is short of descriptors or memory")
                    await asyncio.sleep(_SHORTAGE_RETRY_S)
                    self.detail = None
                    continue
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
                    await cancel(work)
                    # The scheduler may have replaced its grant meanwhile, as when a start gives way.
                    return self._pending_trigger() or trigger
                self._signal.clear()
                await self._signal.wait()
            return work.result()
        finally:
            if not work.done():
                await cancel(work)

    def _pending_trigger(self) -> Trigger | None:
        inputs = Inputs(
            halting=self._halting,
            engine_exited=self.driver.exited or self.span.lost is not None,
            leaving=self.record.leaving,
            granted=None if self.step is None else self.step.level,
            resizing=self.resizing,
            needed=self.needed,
            retrying=self._retry or (self.phase is Phase.FAILED and bool(self.slots.queued or self.slots.batch.queue)),
        )
        return pending_trigger(self.phase, inputs)

    def _enter(self, trigger: Trigger) -> None:
        record, left = self.record, self.phase
        self.previous_phase, record.phase = left, TRANSITIONS[left][trigger]
        self._granted, self.step = self.step, None
        self._note_turn(left, trigger)
        self._began, self.detail = self._now(), None
        self._retry = self.resizing = False
        self._suspicion.clear()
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
            self._failure = self._failure or self.span.lost or EngineExited()
            self._restrict_sleep(left)
        elif trigger is Trigger.LAUNCH:
            record.epoch = self.span.summoned or record.epoch + 1
        elif trigger is Trigger.HALT:
            record.wanted |= record.process is not None or record.serving
        elif trigger is Trigger.SLEEP:
            assert self._granted
            record.depth = self._granted.level
            record.paused = bool(self.slots.held)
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
            self.urgent = record.wanted = record.paused = False
            # The instance may have woken only to reach a deeper sleep, but it first serves the requests that came
            # meanwhile.
            self.yielding = self.overtime = False
            self._update_admission()
        self.changes.announce()
        self._context.changed()

    def _note_turn(self, left: Phase, trigger: Trigger) -> None:
        """Keep what decides the instance's next place in the line."""
        now, step = self._now(), self._granted
        took_s = now - self._began
        if trigger in (Trigger.LAUNCH, Trigger.WAKE):
            self.overdue = step is not None and step.overdue
        elif left is Phase.ACTIVE:
            self.asked_to_pause = False
            if not (step and step.keeps_place):
                self.lost_gpu_at = now
        elif left is Phase.LAUNCHING and trigger is Trigger.DONE:
            self._gave_way, self.probation_until = 0, -math.inf
            self.record.start_s = took_s
        elif left is Phase.LAUNCHING and trigger is Trigger.UNLOAD:
            # Otherwise a neighbour that is used every minute would be evicted, and would end this start, for ever.
            self._gave_way += 1
            self.warm_start_at = now + min((2 ** min(self._gave_way, 20) - 1) * took_s, _LONGEST_HOLD_OFF_S)
        self._failed_start_s = took_s if left is Phase.LAUNCHING else 0

    def _restrict_sleep(self, left: Phase) -> None:
        """A level is given up only for a fault of its own, and not for a crash or a lack of memory."""
        if left is Phase.WAKING and isinstance(self._failure, WrongAnswer | ReloadFailed):
            if self.record.depth is Level.SLEEP_1:
                self.record.level1_failed = True
            else:
                self.record.level2_failed = True

    def _load_changed(self) -> None:
        if self.phase is not Phase.ACTIVE:
            self._signal.set()
        elif self.record.lacks_probe:
            self.changes.announce()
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
        async with self.span.around_work():
            return await work.get(self.phase, _wait_forever)() or Trigger.DONE

    async def _prepare(self) -> None:
        if assignment := await self.driver.prepare(self.note_progress):
            self.record.set_prepared(assignment)

    async def _store_handle(self, handle: Handle, address: Address) -> None:
        self.record.set_spawned(handle, address)
        await self.driver.save()

    async def _launch(self) -> None:
        self.note_progress("loading")
        if self.record.process is None:
            self.record.adapters = dict(self.spec.loras)
        if started := await self.driver.launch():
            self.record.set_started(started)
        self.record.has_run, self.record.trouble = True, None
        self.idle_since = self._started_at = self._now()
        self._report(EventKind.STARTED, note=started.how if started else "")

    async def _sleep(self) -> None:
        await self.slots.batch.until_revoked_are_gone()
        if slept := await self.driver.sleep(self.record.depth):
            self.record.set_slept(slept)
        paused = f"{len(self.slots.held)} request(s) paused" if self.record.paused else ""
        self._report(EventKind.SLEPT, self.record.depth, paused)

    async def _wake(self) -> None:
        await self.driver.wake(self.record.depth)
        if self.record.depth is Level.SLEEP_2 and self.record.probe and self.record.probe.comparable:
            self.record.woke_from_level2 |= not self.record.paused
        self._report(EventKind.WOKE, self.record.depth)

    async def _watch(self) -> None:
        watches = self._check_health_when_suspected, self._watch_for_hang, self._record_probe, self._change_adapters
        await first_of(*(each() for each in watches))

    async def _change_adapters(self) -> None:
        while True:
            await self.changes.until(lambda: self.record.stale_adapters)
            name, error = self.record.stale_adapters[0], None
            source, lease = self.spec.loras.get(name), self.slots.acquire_background()
            try:
                await self.driver.change_adapter(name, source)
            except ErrorStatus as refusal:
                error = refusal.message
            finally:
                lease.release()
            self.record.set_adapter(name, source, error)
            self._reporter.adapter(name)
            self._context.changed()
            await self.driver.save()

    async def _record_probe(self) -> None:
        """The requests that waited for the start go first. The planner lets the engine sleep only after this."""
        if self.record.lacks_probe:
            await self.changes.until(lambda: self.yielding or not self.slots.held)
            self.record.probe = await self.driver.record_probe()
            await self.driver.save()
            self._context.changed()
        await _wait_forever()

    async def _check_health_when_suspected(self) -> None:
        while True:
            await self._suspicion.wait()
            await self.driver.check_health()
            self._suspicion.clear()
            self._update_admission()
            self.changes.announce()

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
        crash = self._crash_name(record.process) if record.process else None
        failure = self.span.exited(await self.driver.terminate(self._failure))
        record.set_exited()
        if failure is None or record.leaving or self._halting:
            if crash:
                self._report(EventKind.UNLOADED)
            return Trigger.DONE
        if isinstance(failure, ForkFailed | MemberLeft):
            record.wanted = True
            return Trigger.DONE
        if self._failed_start_s and not failure.corrected:
            self.probation_until = self._now() + min(_PROBATION * self._failed_start_s, _LONGEST_HOLD_OFF_S)
        return self._count_failure(failure, crash)

    def _count_failure(self, failure: EngineFailure, crash: str | None) -> Trigger:
        record, earlier = self.record, self.record.trouble
        message = self.spec.hide_secrets(failure.message)
        excerpt = failure.excerpt and self.spec.hide_secrets(failure.excerpt)
        record.trouble = LastFailure(
            message=message, code=failure.code, retry=failure.retry, excerpt=excerpt, at=self._now()
        )
        record.wanted = True
        if failure.remedy:
            record.add_remedy(failure.remedy)
        self._least_backoff_s = 0
        if isinstance(failure, NotRecorded):
            self._least_backoff_s = _FULL_DISK_RETRY_S
            self.slots.refuse_all(self._failure_error())
            if earlier is None or earlier.message != message:
                self._reporter.failure(EventKind.START_FAILED, message)
            return Trigger.CRASHED
        if crash and crash == self._pardoned:
            kind = EventKind.CRASHED
        elif failure.retry is Retry.SOON:
            record.crashes += 1
            self._counted_crashes.append(crash or "")
            looping = record.crashes >= self._context.config().worker.crash_limit
            kind = EventKind.CRASH_LOOP if looping else EventKind.CRASHED
        else:
            kind = EventKind.START_FAILED
        self._reporter.failure(kind, message)
        return Trigger.CRASHED if kind is EventKind.CRASHED else Trigger.GAVE_UP

    async def _back_off(self) -> None:
        first = self._context.config().worker.restart_backoff_s
        wait_s = max(min(first * 2 ** min(self.record.crashes - 1, 20), _LONGEST_BACKOFF_S), self._least_backoff_s)
        self.note_progress(f"restarting after {wait_s:g} s")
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

    def _report(self, kind: EventKind, level: Level | None = None, note: str = "") -> None:
        self._reporter.transition(kind, self._granted, self._now() - self._began, level, note)


async def _wait_forever() -> None:
    await asyncio.get_running_loop().create_future()
