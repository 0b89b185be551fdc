"""Finds the request that crashes an engine, and keeps it from doing so again.

Every request that an engine was running when it crashed is a suspect. Suspects are sent again one at a time, the
newest first, so that a second crash points to one of them. That one is refused from then on, and the others are
cleared of both crashes.
"""

import asyncio
import time
from collections.abc import Callable, Iterable

from attrs import define, field

from poold.domain.errors import Code, PoolError
from poold.domain.wire.routes import Route, Target
from poold.router.dispatch.job import DispatchJob
from poold.util.tasks import Tasks

_REMEMBERED_S = 600
_MOST_REMEMBERED = 10_000
# The failures of one crash arrive within this time.
_GATHER_S = 0.05
_TRIAL_S = 1
_TRIAL_AFTER_OUTPUT_S = 0.05
_ALL_TRIALS_S = 3
_POLL_S = 0.01


@define(eq=False)
class Crash:
    id: str
    alias: str
    target: Target
    message: str
    at: float = field(factory=time.monotonic)
    explained: bool = False
    """A culprit has been found, so the other requests are not suspected of it."""


@define
class _History:
    """What is known of one body, over all the times that it is sent."""

    crashes: list[Crash] = field(factory=list)
    convicted: bool = False

    @property
    def unexplained(self) -> list[Crash]:
        return [each for each in self.crashes if not each.explained]


class Blame:
    def __init__(self, tasks: Tasks, pardon: Callable[[Crash], None]) -> None:
        """`pardon` tells a crash's worker not to count it against the model."""
        self._tasks = tasks
        self._pardon = pardon
        self._crashes: dict[str, Crash] = {}
        self._histories: dict[tuple[str, int], dict[bytes, _History]] = {}
        """By model and length, and then by fingerprint, so that other bodies need not be hashed."""
        self._lines: dict[str, dict[DispatchJob, asyncio.Future[None]]] = {}
        self._on_trial: dict[str, DispatchJob] = {}

    def __bool__(self) -> bool:
        return bool(self._crashes)

    def note(self, job: DispatchJob, crash_id: str, message: str) -> Crash:
        """The engine crashed under the job's attempt."""
        assert job.target
        self._forget_old()
        crash = self._crashes.setdefault(crash_id, Crash(crash_id, job.alias, job.target, message))
        if job.has_body:
            by_fingerprint = self._histories.setdefault((job.alias, len(job.request.body.data)), {})
            history = by_fingerprint.setdefault(job.request.body.fingerprint(), _History())
            if crash not in history.crashes:
                history.crashes.append(crash)
            if self._on_trial.get(job.alias) is job and len(history.unexplained) > 1:
                self._convict(history)
                for each in history.crashes:
                    each.explained = True
        return crash

    async def wait_for_turn(self, job: DispatchJob, route: Route, crashes: Iterable[Crash]) -> None:
        """Hold a suspect back while another is on trial. Raises `PoolError` for a request that is convicted.

        `crashes` are those of the job's earlier attempts, which may have been at another model.
        """
        self._forget_old()
        history = self._history_of(job, route) or _History()
        if not history.convicted and any(not each.explained for each in (*crashes, *history.crashes)):
            if route.alias not in self._lines:
                self._lines[route.alias] = {}
                self._tasks.spawn(self._hold_trials(route.alias))
            turn = self._lines[route.alias][job] = asyncio.get_running_loop().create_future()
            await job.writer.attempt(turn)
        if not history.convicted and len(history.unexplained) > 1:
            # No trial explained the second crash, so every request that was at both is refused.
            self._convict(history)
        if history.convicted:
            self.attempt_ended(job, route.alias)
            raise _refusal(route.alias, history)

    def attempt_ended(self, job: DispatchJob, alias: str) -> None:
        if self._on_trial.get(alias) is job:
            del self._on_trial[alias]

    def acquit(self, job: DispatchJob, route: Route) -> None:
        """The request has been answered, so its body does not crash the engine."""
        if history := self._history_of(job, route):
            history.crashes, history.convicted = [], False

    def _history_of(self, job: DispatchJob, route: Route) -> _History | None:
        by_fingerprint = self._histories.get((route.alias, len(job.request.body.data)))
        history = by_fingerprint and by_fingerprint.get(job.request.body.fingerprint())
        if not history:
            return None
        crashed = {each.target.id for each in history.crashes}
        if route.targets and crashed.isdisjoint(each.id for each in route.targets):
            # The model has been changed or restarted since, which may have fixed the crash.
            history.crashes, history.convicted = [], False
        return history

    def _convict(self, history: _History) -> None:
        history.convicted = True
        for crash in history.unexplained:
            self._pardon(crash)

    async def _hold_trials(self, alias: str) -> None:
        line, left_s = self._lines[alias], float(_ALL_TRIALS_S)
        try:
            await asyncio.sleep(_GATHER_S)
            while line:
                job = max(line, key=lambda each: each.request.began)
                if not (turn := line.pop(job)).done():
                    turn.set_result(None)
                    left_s -= await self._try(job, alias, min(left_s, _TRIAL_S)) if left_s > 0 else 0
        finally:
            del self._lines[alias]

    async def _try(self, job: DispatchJob, alias: str, longest_s: float) -> float:
        """Wait until the job has ended or has run for a moment. Return for how long it ran."""
        self._on_trial[alias], writes, ran_s = job, job.stream.writes, 0.0
        while self._on_trial.get(alias) is job and ran_s < longest_s:
            await asyncio.sleep(_POLL_S)
            ran_s += 0 if job.is_queued else _POLL_S
            if job.stream.writes > writes:
                longest_s = min(longest_s, ran_s + _TRIAL_AFTER_OUTPUT_S)
        self.attempt_ended(job, alias)
        return ran_s

    def _forget_old(self) -> None:
        oldest = time.monotonic() - _REMEMBERED_S
        if self._crashes and (
            next(iter(self._crashes.values())).at < oldest or len(self._histories) > _MOST_REMEMBERED
        ):
            self._crashes = {key: each for key, each in list(self._crashes.items())[1:] if each.at >= oldest}
            kept = {
                key: {
                    fingerprint: history
                    for fingerprint, history in by_fingerprint.items()
                    if history.crashes and history.crashes[-1].id in self._crashes
                }
                for key, by_fingerprint in self._histories.items()
            }
            self._histories = {key: histories for key, histories in kept.items() if histories}


class _Convicted(PoolError):
    final = True


def _refusal(alias: str, history: _History) -> PoolError:
    return _Convicted(
        Code.ENGINE_FAILED,
        f"The engine of {alias!r} crashed twice while it ran this request, so the request is refused for "
        f"{_REMEMBERED_S // 60} minutes. Change it, or see `poold logs {alias}`. The last error was: "
        f"{history.crashes[-1].message}",
    )
