"""The half of an `Instance` that other tasks use: what they can see, and what they can ask of it.

Nothing here changes the phase. Only the instance's own task does that.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress

from attrs import evolve

from poold.domain.errors import Code, PoolError, invalid
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.instance import Assignment, Level
from poold.domain.models.spec import ModelSpec
from poold.launchers.base import Handle
from poold.util.tasks import ChangeSignal, within
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver
from poold.worker.instance.health import HEALTH_TIMEOUT_S
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord
from poold.worker.instance.span import Span
from poold.worker.scheduling.decision import Step
from poold.worker.serving.slots import Slots
from poold.worker.serving.stats import Stats

_CRASHES_REMEMBERED = 20


class InstanceState(ABC):
    def __init__(self, record: InstanceRecord, driver: Driver, surroundings: InstanceContext) -> None:
        self.record = record
        self.driver = driver
        self.id = record.assignment.id
        self.span = Span()
        self.stats = Stats()
        self.changes = ChangeSignal()
        self.step: Step | None = None
        """The scheduler's grant, until the instance's task acts on it."""
        self.asked: Level | None = None
        self.settled_at = Level.ACTIVE
        self.previous_phase = Phase.UNLOADED
        self.yielding = False
        self.yielding_since = 0.0
        self.overtime = False
        """It admits requests although it has to yield."""
        self.overdue = False
        self.asked_to_pause = False
        self.why_leaving = ""
        self.why_asked = "on request"
        self.probation_until = self.warm_start_at = -math.inf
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
            self._load_changed,
            surroundings.now,
        )
        self.slots.batch.changed = self.reconsider
        self._signal = asyncio.Event()
        self._suspicion = asyncio.Event()
        self._failure: EngineFailure | None = None
        self._retry = False
        self._halting = False
        self._counted_crashes: deque[str] = deque(maxlen=_CRASHES_REMEMBERED)
        self._pardoned: str | None = None
        driver.on_exit = self._wake_task
        driver.is_waited_for = lambda: self.slots.queued > 0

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
        if self.record.assignment.follows:
            return bool(self.span.summoned)
        return bool(self.slots.queued or self.slots.batch.queue or self.record.wanted or self.spec.always_on)

    @property
    def is_dormant(self) -> bool:
        """It is unloaded and nothing is asked of it, so nothing about it changes."""
        return self.record.phase is Phase.UNLOADED and not (
            self.needed or self.record.leaving or self.urgent or self.asked is not None
        )

    @property
    def failing(self) -> bool:
        return self._failure is not None or self.record.trouble is not None

    def grant(self, step: Step) -> None:
        self.step = step
        self._wake_task()

    def set_yielding(self, yielding: bool, *, overtime: bool = False) -> None:
        if (yielding, overtime) == (self.yielding, self.overtime):
            return
        if yielding and not self.yielding:
            self.yielding_since, self.slots.stragglers = self._now(), set(self.slots.held)
        self.yielding, self.overtime = yielding, overtime
        self._update_admission()
        if yielding:
            self.slots.read_ahead()
            self.changes.announce()

    def suspect(self) -> None:
        """A request has failed. Admit no more until the engine has passed a health check."""
        if self.phase is Phase.ACTIVE:
            self._suspicion.set()
            self._update_admission()

    async def crash_of(self, process: Handle) -> str | None:
        """After `suspect`, wait for the health check. Return the name of the crash, if that engine has had one."""
        with suppress(TimeoutError):
            await within(self.changes.until(lambda: not self._suspicion.is_set()), 2 * HEALTH_TIMEOUT_S)
        return None if self.phase is Phase.ACTIVE and self.record.process == process else self._crash_name(process)

    def pardon(self, crash: str) -> None:
        """One request caused this crash, so it does not count against the model. This is idempotent."""
        if self.record.process and crash == self._crash_name(self.record.process):
            self._pardoned = crash
        elif crash in self._counted_crashes and self.record.crashes:
            self._counted_crashes.remove(crash)
            self.record.crashes -= 1
            trouble = self.record.trouble
            self._retry |= self.phase is Phase.FAILED and trouble is not None and trouble.retry is Retry.SOON
            self.reconsider()

    def ask(self, level: Level, why: str = "on request") -> None:
        self.asked, self.why_asked = level, why
        self.urgent = self.record.wanted = False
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
            self._wake_task()

    def settle(self, level: Level) -> None:
        """The instance is as near to the requested level as it can get."""
        self.asked, self.settled_at = None, level
        self.changes.announce()
        self.reconsider()

    def load(self) -> None:
        """Reset the crash count, and start or wake the engine."""
        self.record.crashes, self.probation_until = 0, -math.inf
        self.record.wanted = self.urgent = self.phase is not Phase.ACTIVE
        self.idle_since = self._now()
        self._retry = self.phase in (Phase.FAILED, Phase.BACKING_OFF)
        self.reconsider()

    def insist(self) -> None:
        """Keep the instance's place in the line, although the request that waited for it has gone elsewhere."""
        if self.phase is not Phase.ACTIVE:
            self.record.wanted = self.urgent = True
            self.reconsider()

    def want(self) -> None:
        """Start or wake the engine once that disturbs no model in use."""
        self.record.wanted = self.phase is not Phase.ACTIVE
        self.reconsider()

    def update(self, assignment: Assignment) -> None:
        """Take a changed spec that needs no new engine."""
        held = self.record.assignment
        self.record.assignment = evolve(held, spec=assignment.spec, level2_failed=assignment.level2_failed)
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
            self._context.changed()

    def mark_used(self) -> None:
        self.idle_since = self.record.last_used = self._now()

    def retire(self, why: str = "") -> None:
        self.record.leaving, self.why_leaving = True, why or self.why_leaving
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
        self.check_leads()
        trouble = self.record.trouble
        if self.phase is Phase.FAILED and trouble and not self._retry:
            cooldown_s = self._context.config().worker.crash_cooldown_s
            if self._now() < trouble.at + cooldown_s:
                raise self._failure_error()

    def _crash_name(self, process: Handle) -> str:
        return f"{self.id}:{process.pid}"

    def _gone_error(self) -> PoolError:
        if self._halting:
            return PoolError(Code.WORKER_UNAVAILABLE, f"{self._context.config().node.id} is shutting down.")
        return PoolError(Code.MODEL_NOT_FOUND, f"That instance of {self.spec.alias!r} has been stopped.")

    def _failure_error(self) -> PoolError:
        trouble = self.record.trouble
        assert trouble
        code = Code.MODEL_NOT_READY if self.record.assignment.on_trial and not self.record.has_run else trouble.code
        return PoolError(code, f"{self.spec.alias!r} cannot serve. {trouble.message}", retry_after_s=60)

    def _wake_task(self) -> None:
        self._update_admission()
        self._signal.set()

    def _update_admission(self) -> None:
        winding_down = (self.yielding or self.asked is not None or self.record.leaving) and not self.overtime
        closed = self.step or winding_down or self._halting or self._suspicion.is_set() or self.driver.exited
        if self.step or winding_down or self._halting:
            self.slots.batch.keep_at_most(0)
        can_serve = self.phase is Phase.ACTIVE and not (self.span.lost or self.record.assignment.follows)
        self.slots.set(is_open=can_serve and not closed, capacity=self.record.slots)

    @abstractmethod
    def _load_changed(self) -> None: ...
