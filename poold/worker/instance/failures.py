"""Counts an instance's failures, and says when to try again."""

from collections import deque

from attrs import evolve

from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.failures import EngineFailure, Retry
from poold.launchers.base import Handle
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import NotRecorded
from poold.worker.instance.record import InstanceRecord, LastFailure

_CRASHES_REMEMBERED = 20
_LONGEST_BACKOFF_S = 60
_FULL_DISK_RETRY_S = 1


class FailureCount:
    def __init__(self, record: InstanceRecord, context: InstanceContext) -> None:
        self.present: EngineFailure | None = None
        """The failure for which the engine is being ended."""
        self._record = record
        self._context = context
        self._counted: deque[str] = deque(maxlen=_CRASHES_REMEMBERED)
        self._pardoned: str | None = None
        self._least_backoff_s = 0.0

    def crash_name(self, process: Handle) -> str:
        return f"{self._record.assignment.id}:{process.pid}"

    def count(self, failure: EngineFailure, crash: str | None) -> EventKind:
        """Return the event that the failure comes to. Only after CRASHED does the engine start again by itself."""
        before, hide = self._record.failures, self._record.assignment.spec.hide_secrets
        is_blameless = isinstance(failure, NotRecorded) or (crash is not None and crash == self._pardoned)
        counts = failure.retry is Retry.SOON and not is_blameless
        self._least_backoff_s = _FULL_DISK_RETRY_S if isinstance(failure, NotRecorded) else 0
        self._record.failures = evolve(
            before,
            crashes=before.crashes + counts,
            remedies=before.remedies | dict([failure.remedy] if failure.remedy else []),
            last=LastFailure(
                message=hide(failure.message),
                code=failure.code,
                retry=failure.retry,
                excerpt=failure.excerpt and hide(failure.excerpt),
                at=self._context.now(),
            ),
        )
        if not counts:
            return EventKind.CRASHED if is_blameless else EventKind.START_FAILED
        self._counted.append(crash or "")
        is_looping = self._record.failures.crashes >= self._context.config().worker.crash_limit
        return EventKind.CRASH_LOOP if is_looping else EventKind.CRASHED

    def pardon(self, crash: str) -> bool:
        """Return whether the crash had been counted already."""
        failures, process = self._record.failures, self._record.engine.process
        if process and crash == self.crash_name(process):
            self._pardoned = crash
        elif crash in self._counted and failures.crashes:
            self._counted.remove(crash)
            self._record.failures = evolve(failures, crashes=failures.crashes - 1)
            return True
        return False

    def reset_count(self) -> None:
        self._record.failures = evolve(self._record.failures, crashes=0)

    def forget_last(self) -> None:
        self._record.failures = evolve(self._record.failures, last=None)

    @property
    def may_pass(self) -> bool:
        last = self._record.failures.last
        return last is not None and last.retry is Retry.SOON

    @property
    def backoff_s(self) -> float:
        doublings, first = min(self._record.failures.crashes - 1, 20), self._context.config().worker.restart_backoff_s
        return max(min(first * 2.0**doublings, _LONGEST_BACKOFF_S), self._least_backoff_s)

    @property
    def cooldown_left_s(self) -> float:
        last = self._record.failures.last
        return last.at + self._context.config().worker.crash_cooldown_s - self._context.now() if last else 0

    def error(self) -> PoolError:
        """What a request is told."""
        record, last = self._record, self._record.failures.last
        assert last
        code = Code.MODEL_NOT_READY if record.assignment.on_trial and not record.has_run else last.code
        return PoolError(code, f"{record.assignment.spec.alias!r} cannot serve. {last.message}", retry_after_s=60)
