"""Measures the requests of a model that has a canary, and reports on both sides to the manager."""

import asyncio
from collections.abc import Callable

from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Usage
from poold.domain.models.figures import Figures
from poold.router.dispatch.progress import Progress
from poold.util.tasks import Tasks, within
from poold.wire import operations as ops
from poold.wire.canaries.admin import AnswerPair
from poold.wire.canaries.reports import CanaryFigures, CanaryReport
from poold.wire.routes import CanaryRoute

FAILURE = Figures(requests=1, failed=1)
_REPORT_EVERY_S = 1
_MANAGER_TIMEOUT_S = 2


class Stopwatch:
    """Times one side's try, without what the request has spent before it."""

    def __init__(self, progress: Progress, now: Callable[[], float]) -> None:
        self._progress = progress
        self._now = now
        self._began, self._queue_s, self._failures = now(), progress.queue_s, progress.failures

    def figures(self, answer: Answer) -> Figures:
        """A request counts as failed even if a further attempt has saved it."""
        progress, ended = self._progress, self._now()
        if answer.status >= 400 or progress.failures is not self._failures:
            return FAILURE
        usage = progress.used(answer) or Usage(0, 0)
        tokens, wait_s, duration_s = usage.completion_tokens, progress.queue_s - self._queue_s, ended - self._began
        return Figures.of_success(
            progress.price.of(usage.prompt_tokens, tokens, usage.cached_tokens) if progress.price else 0,
            wait_s=wait_s,
            ttft_s=(progress.first_byte_at or ended) - self._began,
            duration_s=duration_s,
            tokens_per_s=tokens / (duration_s - wait_s) if tokens and duration_s > wait_s else None,
            reply_tokens=tokens or None,
        )


class Sides:
    """It has no task while there is nothing to report."""

    def __init__(self, manager: ops.Peer, tasks: Tasks) -> None:
        self._manager = manager
        self._tasks = tasks
        self._unsent: dict[str, CanaryFigures] = {}
        self._pairs: dict[str, AnswerPair] = {}
        """Each report takes only the newest pair of its canary."""
        self._lock = asyncio.Lock()
        self._reporting: asyncio.Task[None] | None = None

    def of(self, canary: CanaryRoute) -> CanaryFigures:
        """What is added to these figures at once is in the next report."""
        if self._reporting is None or self._reporting.done():
            self._reporting = self._tasks.spawn(self._keep_reporting())
        return self._unsent.setdefault(canary.round, CanaryFigures(alias=canary.alias, round=canary.round))

    def sample(self, canary: CanaryRoute, pair: AnswerPair) -> None:
        self._pairs[canary.round] = pair

    async def report(self) -> None:
        async with self._lock:
            for name in list(self._unsent):
                figures, pair = self._unsent.pop(name), self._pairs.pop(name, None)
                report = CanaryReport(figures, (pair,) if pair else ())
                try:
                    await within(self._manager.call(ops.REPORT_CANARY, report), _MANAGER_TIMEOUT_S)
                except TimeoutError:
                    # The manager may have counted it, and a gap in the figures does less harm than a repeat.
                    return
                except PoolError:
                    self._unsent[name] = figures.add(self._unsent[name]) if name in self._unsent else figures

    async def _keep_reporting(self) -> None:
        while self._unsent:
            await self.report()
            await asyncio.sleep(_REPORT_EVERY_S)
