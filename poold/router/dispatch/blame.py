"""Finds the request that crashes an engine, and keeps it from doing so again.

Every request that an engine was running when it crashed is a suspect. Suspects are sent again one at a time, the
newest first, so that a second crash points to one of them. That one is refused from then on, and the others are
cleared of both crashes.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from attrs import define, field

from poold.domain.errors import Code, PoolError
from poold.router.dispatch.progress import Progress
from poold.router.dispatch.request import Crash, Failures, Request
from poold.util.tasks import ChangeSignal, Tasks

_MOST_FAILURES = 2
_MOST_CRASHES_AS_BYSTANDER = 10
_SUSPECTS_AT_ONCE = 8
_REMEMBERED_S = 600
_MOST_REMEMBERED = 10_000
# The failures of one crash arrive within this time.
_GATHER_S = 0.05
_TRIAL_S = 1
_TRIAL_AFTER_OUTPUT_S = 0.05
_ALL_TRIALS_S = 3
_POLL_S = 0.01


def are_too_many(failures: Failures, error: PoolError) -> bool:
    """Whether to give a client's request up. Two crashes alone are left to `Blame`, which may find another culprit."""
    crashes = failures.crashes
    if error.final:
        return bool(crashes or failures.others)
    if failures.others:
        return failures.others + sum(not each.explained for each in crashes) >= _MOST_FAILURES
    return len(crashes) >= _MOST_CRASHES_AS_BYSTANDER or len({each.alias for each in crashes}) > 1


@define
class _History:
    """What is known of one body, over all the times that it is sent."""

    crashes: list[Crash] = field(factory=list)
    convicted: bool = False

    @property
    def unexplained(self) -> list[Crash]:
        return [each for each in self.crashes if not each.explained]


class Blame:
    """It knows a request by its `Progress`, and a body that is sent again by its fingerprint."""

    def __init__(self, tasks: Tasks, pardon: Callable[[Crash], None], now: Callable[[], float]) -> None:
        self.crashes: dict[str, Crash] = {}
        self.on_trial: dict[str, Progress] = {}
        self._tasks = tasks
        self._pardon = pardon
        self._now = now
        self._histories: dict[tuple[str, int], dict[bytes, _History]] = {}
        """By model and length, and then by fingerprint, so that other bodies need not be hashed."""
        self._lines: dict[str, dict[Progress, tuple[float, asyncio.Future[None]]]] = {}

    async def note(self, request: Request, progress: Progress, crash: Crash) -> Crash:
        """The engine crashed under the request. Return the one object that stands for this crash."""
        self._forget_old()
        crash = self.crashes.setdefault(crash.id, crash)
        if request.has_body:
            size, fingerprint = len(request.body.data), await request.body.fingerprint()
            history = self._histories.setdefault((crash.alias, size), {}).setdefault(fingerprint, _History())
            if crash not in history.crashes:
                history.crashes.append(crash)
            if self.on_trial.get(crash.alias) is progress and len(history.unexplained) > 1:
                self._convict(history)
                for each in history.crashes:
                    each.explained = True
        return crash

    async def wait_for_turn(self, request: Request, progress: Progress) -> None:
        """Hold a suspect back while another is on trial. Raises `PoolError` for a request that is convicted."""
        self._forget_old()
        alias, history = request.route.alias, await self._history_of(request) or _History()
        # Its own earlier attempts may have been at another model.
        crashes = (*progress.failures.crashes, *history.crashes)
        if not history.convicted and any(not each.explained for each in crashes):
            if alias not in self._lines:
                self._lines[alias] = {}
                self._tasks.spawn(self._hold_trials(alias))
            turn = asyncio.get_running_loop().create_future()
            self._lines[alias][progress] = request.began, turn
            await turn
        if not history.convicted and len(history.unexplained) > 1:
            # No trial explained the second crash, so every request that was at both is refused.
            self._convict(history)
        if history.convicted:
            raise _refusal(alias, history)

    def attempt_ended(self, alias: str, progress: Progress) -> None:
        if self.on_trial.get(alias) is progress:
            del self.on_trial[alias]

    async def acquit(self, request: Request) -> None:
        """The request has been answered, so its body does not crash the engine."""
        if history := await self._history_of(request):
            history.crashes, history.convicted = [], False

    async def _history_of(self, request: Request) -> _History | None:
        route = request.route
        by_fingerprint = self._histories.get((route.alias, len(request.body.data)))
        history = by_fingerprint and by_fingerprint.get(await request.body.fingerprint())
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
                # Of two that began in the same millisecond, the later to fail counts as the newer.
                progress = max(reversed(line), key=lambda each: line[each][0])
                if not (turn := line.pop(progress)[1]).done():
                    turn.set_result(None)
                    left_s -= await self._try(progress, alias, min(left_s, _TRIAL_S)) if left_s > 0 else 0
        finally:
            del self._lines[alias]

    async def _try(self, progress: Progress, alias: str, longest_s: float) -> float:
        """Wait until the request has ended or has run for a moment. Return for how long it ran."""
        self.on_trial[alias], events, ran_s = progress, progress.events, 0.0
        while self.on_trial.get(alias) is progress and ran_s < longest_s:
            await asyncio.sleep(_POLL_S)
            ran_s += 0 if progress.is_queued else _POLL_S
            if progress.events > events:
                longest_s = min(longest_s, ran_s + _TRIAL_AFTER_OUTPUT_S)
        self.attempt_ended(alias, progress)
        return ran_s

    def _forget_old(self) -> None:
        oldest = self._now() - _REMEMBERED_S
        if self.crashes and (next(iter(self.crashes.values())).at < oldest or len(self._histories) > _MOST_REMEMBERED):
            self.crashes = {key: each for key, each in list(self.crashes.items())[1:] if each.at >= oldest}
            kept = {
                key: {
                    fingerprint: history
                    for fingerprint, history in by_fingerprint.items()
                    if history.crashes and history.crashes[-1].id in self.crashes
                }
                for key, by_fingerprint in self._histories.items()
            }
            self._histories = {key: histories for key, histories in kept.items() if histories}


class Isolation:
    """Does the same for background work, which can afford to wait for certainty.

    On each instance, what has been in one crash runs a few at a time, and what has been in two runs alone.
    """

    def __init__(self) -> None:
        self.instances: dict[str, tuple[Counter[int], Counter[int], ChangeSignal]] = {}
        """The requests that wait and those that run, by the number of crashes that each has been in."""

    @asynccontextmanager
    async def turn(self, instance: str, crashes: int) -> AsyncIterator[None]:
        if instance not in self.instances:
            self.instances[instance] = Counter(), Counter(), ChangeSignal()
        waiting, running, changes = self.instances[instance]

        def may_run() -> bool:
            worst = max(waiting + running)
            return not worst or (crashes == worst and running.total() < (_SUSPECTS_AT_ONCE if worst == 1 else 1))

        counted = waiting
        waiting[crashes] += 1
        try:
            await changes.until(may_run)
            waiting[crashes] -= 1
            counted = running
            running[crashes] += 1
            yield
        finally:
            counted[crashes] -= 1
            changes.announce()
            if not waiting.total() + running.total():
                del self.instances[instance]


class _Convicted(PoolError):
    final = True


def _refusal(alias: str, history: _History) -> PoolError:
    return _Convicted(
        Code.ENGINE_FAILED,
        f"The engine of {alias!r} crashed twice while it ran this request, so the request is refused for "
        f"{_REMEMBERED_S // 60} minutes. Change it, or see `poold logs {alias}`. The last error was: "
        f"{history.crashes[-1].message}",
    )
