"""Counts each request's usage, settles its reservation, and writes its audit entry."""

import time
from collections.abc import Callable, Iterator

from attrs import evolve
from msgspec.structs import replace

from poold.domain.access import Charge, KeySpec, without_keys
from poold.domain.checks import MAX_NAME_LENGTH
from poold.domain.errors import Code, PoolError
from poold.domain.events import AuditSink
from poold.domain.inference import Answer
from poold.domain.quotas import Price, today
from poold.router.dispatch.backends import Backends
from poold.router.dispatch.progress import LostAttempt, Progress
from poold.router.dispatch.request import Outcome, ReplyWriter, Request, RequestHead
from poold.util.tasks import Tasks
from poold.wire.history.requests import RequestRow

_ASSUMED_TOKENS_PER_S = 50
_AT_ONCE_S = 0.002
_MOST_TOKENS = 1 << 53
# A request that ends with one of these has spent all its time waiting.
_UNSERVED = (Code.WORKER_BUSY, Code.RESOURCE_INSUFFICIENT, Code.MODEL_NOT_READY)
# Background work that ends with one of these may succeed later.
_PASSING = (
    Code.RATE_LIMIT_EXCEEDED,
    Code.WORKER_BUSY,
    Code.RESOURCE_INSUFFICIENT,
    Code.ENGINE_FAILED,
    Code.MODEL_NOT_READY,
    Code.MANAGER_UNAVAILABLE,
    Code.WORKER_UNAVAILABLE,
)

Count = Callable[[KeySpec, str, int, int, float, int], None]
"""Takes a key, a model, prompt and completion tokens, their cost, and the number of requests."""


class Accounting:
    def __init__(
        self,
        count: Count,
        audit: AuditSink,
        backends: Backends,
        tasks: Tasks,
        now: Callable[[], float],
        keep: Callable[[RequestRow], None] = lambda _: None,
    ) -> None:
        self._keep = keep
        self._count = count
        self._audit = audit
        self._backends = backends
        self._tasks = tasks
        self._now = now
        self._open: dict[Progress, Request] = {}
        self._last_had_company = False

    def open(self, request: Request, writer: ReplyWriter) -> Progress:
        self._open[progress := Progress(request, writer, self._now)] = request
        # The first of a group finds no other yet, so the request before it tells that more are coming.
        has_company = len(self._open) > 1
        progress.has_company, self._last_had_company = has_company or self._last_had_company, has_company
        return progress

    def running(self) -> Iterator[Charge]:
        """What the requests in flight have used so far. A batch line that costs nothing is run again after a kill."""
        for progress, request in self._open.items():
            if progress.model and (progress.price or not request.background) and (usage := progress.used()):
                counts = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
                yield _charge(request.key, progress.model, progress.price, *counts)
            yield from map(_charge_for_lost, progress.lost)

    def close(self, request: Request, progress: Progress, answer: Answer | None, error: PoolError | None) -> Outcome:
        usage = progress.used(answer)
        first_byte_at = self._now() if answer and answer.body is not None else progress.first_byte_at
        outcome = Outcome(
            answer,
            error,
            progress.model,
            progress.target,
            usage.prompt_tokens if usage else 0,
            usage.completion_tokens if usage else 0,
            progress.queue_s,
            progress.wake_s,
            first_byte_at,
            progress.failures,
            cached_tokens=usage.cached_tokens if usage else 0,
        )
        if answer is None and progress.is_metered and _has_unseen_tokens(request, progress):
            self._tasks.spawn(self._record_with_unseen(request, progress, outcome))
            return outcome
        if (
            request.background
            and error
            and error.code is Code.REQUEST_TIMEOUT
            and _has_unseen_tokens(request, progress)
        ):
            # The line was cut short, and its caller needs the charge at once.
            assert progress.slot_since is not None
            outcome = _with_unseen(request, outcome, round((self._now() - progress.slot_since) * _ASSUMED_TOKENS_PER_S))
        return self._record(request, progress, outcome)

    def audit(self, request: RequestHead, outcome: Outcome, cost: float = 0, *, is_queued: bool = False) -> None:
        asked = without_keys(request.body.model[:MAX_NAME_LENGTH]) if isinstance(request, Request) else None
        duration_s, first_byte_at = self._now() - request.began, outcome.first_byte_at
        self._keep(row := _row_of(request, outcome, asked, cost, duration_s, is_queued))
        self._audit(
            {
                "role": "router",
                "path": request.endpoint.path,
                "request_id": request.id,
                "client": request.client,
                "key": row.key,
                "asked": asked,
                "model": row.model,
                "worker": row.worker_id,
                "instance": row.instance,
                "status": row.status,
                "error": row.error,
                "prompt_tokens": outcome.prompt_tokens,
                "completion_tokens": outcome.completion_tokens,
                "queue_s": outcome.queue_s and _rounded(outcome.queue_s),
                "wake_s": outcome.wake_s and _rounded(outcome.wake_s),
                "ttft_s": first_byte_at and _rounded(first_byte_at - request.began),
                "duration_s": _rounded(duration_s),
            }
        )

    def _record(self, request: Request, progress: Progress, outcome: Outcome) -> Outcome:
        key, prompt, completion = request.key, outcome.prompt_tokens, outcome.completion_tokens
        cost = progress.price.of(prompt, completion, outcome.cached_tokens) if progress.price else 0
        del self._open[progress]
        all_tokens, all_cost, lost = prompt + completion, cost, None
        for attempt in progress.lost:
            lost = _charge_for_lost(attempt)
            all_tokens, all_cost = all_tokens + lost.prompt_tokens + lost.completion_tokens, all_cost + lost.cost
            if not request.background:
                self._count(key, lost.model, lost.prompt_tokens, lost.completion_tokens, lost.cost, 0)
        if progress.settle:
            progress.settle(all_tokens, all_cost)
        if request.background and not outcome.answer and (outcome.error is None or _may_pass(outcome.error)):
            # Background work has only one attempt at a time.
            return replace(outcome, is_postponed=True, charge=lost)
        self.audit(request, outcome, all_cost, is_queued=progress.is_queued or progress.target is None)
        if outcome.model is None:
            return outcome
        if not request.background:
            self._count(key, outcome.model, prompt, completion, cost, 1)
            return outcome
        charge = _charge(key, outcome.model, progress.price, prompt, completion, outcome.cached_tokens)
        return replace(outcome, charge=charge.plus(lost) if lost else charge)

    async def _record_with_unseen(self, request: Request, progress: Progress, outcome: Outcome) -> None:
        assert progress.target and progress.slot_since is not None
        ran_s, measured = self._now() - progress.slot_since, None
        try:
            measured = await self._backends.tokens_generated(progress.target, ran_s)
        finally:
            tokens = round(ran_s * _ASSUMED_TOKENS_PER_S) if measured is None else measured
            self._record(request, progress, _with_unseen(request, outcome, tokens))


def _row_of(
    request: RequestHead, outcome: Outcome, asked: str | None, cost: float, duration_s: float, is_queued: bool
) -> RequestRow:
    key, target, error, waited_s = request.key, outcome.target, outcome.error, min(outcome.queue_s, duration_s)
    if outcome.first_byte_at is not None:
        generation_s = duration_s - max(outcome.first_byte_at - request.began, waited_s)
    else:
        is_unserved = is_queued or (error is not None and error.code in _UNSERVED)
        waited_s, generation_s = duration_s if is_unserved else waited_s, 0
    if outcome.completion_tokens > 1 and generation_s < _AT_ONCE_S:
        # A reply that came whole shows no first token, so all its time counts as generation.
        generation_s = duration_s - waited_s
    wake_s = min(outcome.wake_s, waited_s)
    # Arguments by position are the quickest.
    return RequestRow(
        time.time(),
        request.id,
        key.name if key else None,
        key.team if key else None,
        outcome.model,
        asked.encode(errors="replace").decode() if asked and asked != outcome.model else None,
        target.worker_id if target else None,
        target.id if target else None,
        outcome.status,
        error.code.value if error else None,
        min(outcome.prompt_tokens, _MOST_TOKENS),
        min(outcome.completion_tokens, _MOST_TOKENS),
        cost,
        isinstance(request, Request) and request.background is not None,
        waited_s - wake_s,
        wake_s,
        duration_s - waited_s - generation_s,
        generation_s,
    )


def _with_unseen(request: Request, outcome: Outcome, tokens: int) -> Outcome:
    most = request.most_completion_tokens or tokens
    return replace(outcome, completion_tokens=max(min(tokens, most), outcome.completion_tokens))


def _charge_for_lost(attempt: LostAttempt) -> Charge:
    """Its request is counted where it ends. A stream would have shown its output."""
    request = attempt.request
    unseen = round(attempt.ran_s * _ASSUMED_TOKENS_PER_S) if request.body.fields.stream is not True else 0
    output = unseen if (most := request.most_completion_tokens) is None else min(unseen, most)
    charge = _charge(request.key, request.model, request.route.price, request.body.guessed_tokens, output, 0)
    return evolve(charge, requests=0)


def _charge(key: KeySpec, model: str, price: Price | None, prompt: int, completion: int, cached: int) -> Charge:
    return Charge(
        day=today(),
        key=key.name,
        key_id=key.id,
        model=model,
        requests=1,
        prompt_tokens=prompt,
        completion_tokens=completion,
        team=key.team,
        cost=price.of(prompt, completion, cached) if price else 0,
    )


def _has_unseen_tokens(request: Request, progress: Progress) -> bool:
    """Whether the engine may have generated much that never reached the router."""
    unseen = progress.writer.fell_behind or request.body.fields.stream is not True
    return unseen and progress.slot_since is not None and request.endpoint.generates


def _may_pass(error: PoolError) -> bool:
    return error.code in _PASSING and not error.final


def _rounded(seconds: float) -> float:
    return round(seconds * 10_000) / 10_000
