"""An instance's state, and what other tasks can ask of it. Only its runner changes its phase, through `enter`."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from attrs import evolve

from poold.domain.errors import Code, PoolError, invalid
from poold.domain.models.level import Level
from poold.launchers.base import Handle
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.util.tasks import ChangeSignal, within
from poold.worker.instance import sleep
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver, EngineExited
from poold.worker.instance.failures import FailureCount
from poold.worker.instance.health import HEALTH_TIMEOUT_S
from poold.worker.instance.lifecycle import TRANSITIONS, Inputs, Phase, Trigger, pending_trigger
from poold.worker.instance.record import InstanceRecord
from poold.worker.instance.span import Span
from poold.worker.instance.turn import Turn
from poold.worker.scheduling.decision import Step
from poold.worker.serving.outage import Outage
from poold.worker.serving.slots import Slots
from poold.worker.serving.stats import Stats


class Instance:
    def __init__(
        self, record: InstanceRecord, driver: Driver, context: InstanceContext, wake_runner: Callable[[], None]
    ) -> None:
        """`wake_runner` is called when a trigger may have become due."""
        now = context.now()
        self.record = record
        self.driver = driver
        self.id = record.assignment.id
        self.change_count = 0
        """Requests that come and go while nobody waits do not count."""
        self.span = Span()
        self.stats = Stats()
        self.changes = ChangeSignal()
        self.failures = FailureCount(record, context)
        self.outage = Outage(self.spec.alias, context.events, self.note_change)
        self.turn = Turn(awake_since=now, lost_gpu_at=now, urgent=record.assignment.urgent and not record.has_run)
        max_queue = context.config().worker.max_queue
        self.slots = Slots(
            self.spec.alias,
            self.spec.slots,
            max_queue,
            self._load_changed,
            self.reconsider,
            context.now,
            is_paid=self.spec.rules.is_remote,
        )
        self.step: Step | None = None
        """The scheduler's grant, until the runner acts on it."""
        self.granted: Step | None = None
        """The grant by which the present phase began."""
        self.previous_phase = Phase.UNLOADED
        self.entered_at = self._started_at = now
        self.idle_since = record.last_used or now
        self.detail: str | None = None
        self.asked: Level | None = None
        self.why_asked = "on request"
        self.settled_at = Level.ACTIVE
        self.asked_to_pause = self.resizing = self.halting = False
        self.why_leaving = ""
        self.suspicion = asyncio.Event()
        self._retry = False
        self._context = context
        self._now = context.now
        self._wake_runner = wake_runner
        driver.watch(self._update_and_wake)

    @property
    def spec(self) -> ModelSpec:
        return self.record.assignment.spec

    @property
    def phase(self) -> Phase:
        return self.record.phase

    @property
    def needed(self) -> bool:
        if self.record.leaving or self.halting:
            return False
        if self.record.assignment.follows:
            return bool(self.span.summoned)
        return bool(self.slots.queued or self.slots.batch.queue or self.record.wanted or self.spec.always_on)

    @property
    def is_left_alone(self) -> bool:
        """Nothing is asked of it, and no other host can ask anything unseen."""
        record, slots = self.record, self.slots
        is_asked = self.needed or self.step or self.asked is not None or record.leaving or self.turn.urgent
        is_working = slots.held or slots.background or slots.batch.running
        return not (is_asked or is_working or self.turn.yielding or self.driver.exited or record.assignment.member)

    @property
    def is_winding_down(self) -> bool:
        return self.turn.yielding or self.asked is not None or self.record.leaving

    @property
    def failing(self) -> bool:
        return self.failures.present is not None or self.record.failures.last is not None

    def grant(self, step: Step) -> None:
        self.step = step
        self._update_and_wake()

    def set_yielding(self, yielding: bool, *, overtime: bool = False) -> None:
        if (yielding, overtime) == (self.turn.yielding, self.turn.overtime):
            return
        if yielding and not self.turn.yielding:
            self.turn.yielding_since, self.slots.stragglers = self._now(), set(self.slots.held)
        self.turn.yielding, self.turn.overtime = yielding, overtime
        self.update_admission()
        if yielding:
            self.slots.read_ahead()
            self.changes.announce()

    def suspect(self) -> None:
        """A request has failed. Admit no more until the engine has passed a health check."""
        if self.phase is Phase.ACTIVE:
            self.suspicion.set()
            self.update_admission()

    async def crash_of(self, process: Handle) -> str | None:
        """After `suspect`, wait for the health check. Return the name of the crash, if that engine has had one."""
        with suppress(TimeoutError):
            await within(self.changes.until(lambda: not self.suspicion.is_set()), 2 * HEALTH_TIMEOUT_S)
        has_survived = self.phase is Phase.ACTIVE and self.record.engine.process == process
        return None if has_survived else self.failures.crash_name(process)

    def pardon(self, crash: str) -> None:
        """One request caused this crash, so it does not count against the model. This is idempotent."""
        if self.failures.pardon(crash):
            self._retry |= self.phase is Phase.FAILED and self.failures.may_pass
            self.reconsider()

    def ask(self, level: Level, why: str = "on request") -> None:
        self.asked, self.why_asked = level, why
        self.turn.urgent = self.record.wanted = False
        self.reconsider()

    def pause(self) -> None:
        """Sleep once with the requests in flight kept. They wake the engine again."""
        self.asked_to_pause = True
        self.reconsider()

    def resize(self) -> None:
        """The instance's share no longer fits, and only a new start can give it a smaller one."""
        if self.phase is Phase.ASLEEP:
            self.ask(Level.UNLOADED)
        elif self.phase is Phase.PREPARED:
            self.resizing = True
            self._update_and_wake()

    def settle(self, level: Level) -> None:
        """The instance is as near to the requested level as it can get."""
        self.asked, self.settled_at = None, level
        self.changes.announce()
        self.reconsider()

    def load(self) -> None:
        """Reset the crash count, and start or wake the engine."""
        self.failures.reset_count()
        self.turn.probation_until = -math.inf
        self.record.wanted = self.turn.urgent = self.phase is not Phase.ACTIVE
        self.idle_since = self._now()
        self._retry = self.phase in (Phase.FAILED, Phase.BACKING_OFF)
        self.reconsider()

    def insist(self) -> None:
        """Keep the instance's place in the line, although the request that waited for it has gone elsewhere."""
        if self.phase is not Phase.ACTIVE:
            self.record.wanted = self.turn.urgent = self.turn.has_spilled = True
            self.reconsider()

    def want(self) -> None:
        """Start or wake the engine once that disturbs no model in use."""
        self.record.wanted = self.phase is not Phase.ACTIVE
        self.reconsider()

    def update(self, assignment: Assignment) -> None:
        """Take a changed spec that needs no new engine."""
        held = self.record.assignment
        self.record.assignment = evolve(
            held, spec=assignment.spec, level2_failed=assignment.level2_failed, spare=assignment.spare
        )
        # The capacity may be why the start failed.
        self._retry |= self.phase is Phase.FAILED and assignment.spec.slots != held.spec.slots
        self.changes.announce()
        self.reconsider()

    def join(self, commit: str | None, port: int) -> None:
        """Take what rank 0 has chosen for the whole group."""
        held = self.record.assignment
        if held.member and (held.commit, held.member.port) != (commit, port):
            self.record.assignment = evolve(held, commit=commit, member=evolve(held.member, port=port))

    def check_leads(self) -> None:
        if (member := self.record.assignment.member) and member.rank:
            raise invalid(f"This is rank {member.rank} of {self.spec.alias!r}. Ask rank 0, on {member.worker_of(0)}.")

    def note_progress(self, detail: str) -> None:
        if detail != self.detail:
            self.detail = detail
            self.note_change()

    def mark_used(self) -> None:
        self.idle_since = self.record.last_used = self._now()

    def retire(self, why: str = "") -> None:
        self.record.leaving, self.why_leaving = True, why or self.why_leaving
        self.slots.refuse_all(self._gone_error())
        self.reconsider()

    def halt(self) -> None:
        """Stop the engine now, for a shutdown. The instance stays on record."""
        self.halting = True
        self.slots.refuse_all(self._gone_error())
        self._update_and_wake()

    def note_change(self) -> None:
        self.change_count += 1
        self._context.changed(self.id)

    def reconsider(self) -> None:
        self._update_and_wake()
        self.note_change()

    def check_can_serve(self) -> None:
        """Raise if no slot will become free. After the cool-down, a request may try a failed instance again."""
        if self.record.leaving or self.halting:
            raise self._gone_error()
        self.check_leads()
        if self.phase is Phase.FAILED and not self._retry and self.failures.cooldown_left_s > 0:
            raise self.failures.error()

    def pending_trigger(self) -> Trigger | None:
        inputs = Inputs(
            halting=self.halting,
            engine_exited=self.driver.exited or self.span.lost is not None,
            leaving=self.record.leaving,
            granted=None if self.step is None else self.step.level,
            resizing=self.resizing,
            needed=self.needed,
            retrying=self._retry or (self.phase is Phase.FAILED and bool(self.slots.queued or self.slots.batch.queue)),
        )
        return pending_trigger(self.phase, inputs)

    def enter(self, trigger: Trigger) -> None:
        """Follow the trigger's row of the lifecycle table."""
        left, now = self.phase, self._now()
        self.previous_phase, self.record.phase = left, TRANSITIONS[left][trigger]
        self.granted, self.step = self.step, None
        self.turn.leave(left, trigger, self.granted, now - self.entered_at, now)
        self._leave(left, trigger, now)
        self.entered_at, self.detail = now, None
        self._retry = self.resizing = False
        self.suspicion.clear()
        self._act_on(trigger)
        if self.phase is Phase.PREPARING:
            self.record.sleep = evolve(self.record.sleep, awake_use={})
        elif self.phase is Phase.ACTIVE:
            self.record.wanted = False
            self.turn.begin(now)
            self.update_admission()
        self.changes.announce()
        self.note_change()

    def _leave(self, phase: Phase, trigger: Trigger, now: float) -> None:
        record = self.record
        if phase is Phase.LAUNCHING and trigger is Trigger.DONE:
            record.has_run, record.start_s = True, now - self.entered_at
            self.idle_since = self._started_at = now
            self.failures.forget_last()
        elif phase is Phase.WAKING and trigger is Trigger.DONE:
            record.sleep = sleep.after_wake(record)
        elif phase is Phase.ACTIVE:
            self.asked_to_pause = False
        elif phase is Phase.EXITING:
            # If this were cleared sooner, a report could say RUNNING, and the manager would stop the instance that this
            # one replaces.
            self.failures.present = None
        has_lasted = now - self._started_at >= self._context.config().worker.crash_cooldown_s
        if self.phase is Phase.EXITING and phase not in (Phase.PREPARING, Phase.LAUNCHING) and has_lasted:
            self.failures.reset_count()

    def _act_on(self, trigger: Trigger) -> None:
        record, failures = self.record, self.failures
        if trigger is Trigger.FAULT:
            failures.present = failures.present or self.span.lost or EngineExited()
            if self.previous_phase in (Phase.FALLING_ASLEEP, Phase.WAKING):
                record.sleep = evolve(record.sleep, has_crashed=True)
            if self.previous_phase is Phase.WAKING:
                record.sleep = sleep.after_failed_wake(record.sleep, failures.present)
        elif trigger is Trigger.LAUNCH:
            record.epoch = self.span.summoned or record.epoch + 1
        elif trigger is Trigger.HALT:
            record.wanted |= record.engine.process is not None or record.engine.serving
        elif trigger is Trigger.SLEEP:
            assert self.granted
            paused, in_use = bool(self.slots.held), self.driver.measured
            record.sleep = sleep.falling_asleep(record.sleep, self.granted.level, paused=paused, in_use=in_use)
        elif trigger is Trigger.RETRY:
            record.wanted = True
            failures.reset_count()
            failures.forget_last()
        elif trigger is Trigger.GAVE_UP:
            self.driver.give_up_port()
            record.engine = evolve(record.engine, port=None)
            self.slots.refuse_all(failures.error())

    def update_admission(self) -> None:
        winding_down = self.is_winding_down and not self.turn.overtime
        closed = self.step or winding_down or self.halting or self.suspicion.is_set() or self.driver.exited
        if self.step or winding_down or self.halting:
            self.slots.batch.give_way()
        can_serve = self.phase is Phase.ACTIVE and not (self.span.lost or self.record.assignment.follows)
        self.slots.set(is_open=can_serve and not closed, capacity=self.record.slots)

    def _gone_error(self) -> PoolError:
        if self.halting:
            return PoolError(Code.WORKER_UNAVAILABLE, f"{self._context.config().node.id} is shutting down.")
        return PoolError(Code.MODEL_NOT_FOUND, f"That instance of {self.spec.alias!r} has been stopped.")

    def _update_and_wake(self) -> None:
        self.update_admission()
        self._wake_runner()

    def _load_changed(self) -> None:
        if self.phase is not Phase.ACTIVE:
            self._wake_runner()
        elif self.record.engine.lacks_probe:
            self.changes.announce()
        if not self.slots.inflight:
            self.stats.mark_idle(self._now())
        if self.slots.queued or self._context.is_contended():
            self.note_change()
