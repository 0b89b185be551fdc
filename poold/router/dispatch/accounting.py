"""Counts each request's usage, and writes its audit entry."""

import time

from poold.domain.access import without_keys
from poold.domain.checks import MAX_NAME_LENGTH
from poold.domain.events import AuditSink
from poold.router.dispatch.request import InferenceRequest, Outcome, RequestHead
from poold.router.usage import UsageMeter


class Accounting:
    def __init__(self, meter: UsageMeter, audit: AuditSink) -> None:
        self.budgets = meter.budgets
        self._meter = meter
        self._audit = audit

    def record(self, request: RequestHead, outcome: Outcome) -> None:
        if request.key and outcome.model:
            tokens = outcome.prompt_tokens, outcome.completion_tokens
            cost = outcome.price.of(*tokens) if outcome.price else 0
            self._meter.count(request.key.name, outcome.model, *tokens, request.key.team, cost)
        self.audit(request, outcome)

    def audit(self, request: RequestHead, outcome: Outcome) -> None:
        key, model, target, first_byte_at = request.key, outcome.model, outcome.target, outcome.first_byte_at
        asked = without_keys(request.body.model[:MAX_NAME_LENGTH]) if isinstance(request, InferenceRequest) else None
        self._audit(
            {
                "role": "router",
                "path": request.endpoint.path,
                "request_id": request.id,
                "client": request.client,
                "key": key and key.name,
                "asked": asked,
                "model": model,
                "worker": target and target.worker_id,
                "instance": target and target.id,
                "status": outcome.status,
                "error": outcome.error and outcome.error.code.value,
                "prompt_tokens": outcome.prompt_tokens,
                "completion_tokens": outcome.completion_tokens,
                "queue_s": outcome.queue_s and _rounded(outcome.queue_s),
                "wake_s": outcome.wake_s and _rounded(outcome.wake_s),
                "ttft_s": first_byte_at and _rounded(first_byte_at - request.began),
                "duration_s": _rounded(time.monotonic() - request.began),
            }
        )


def _rounded(seconds: float) -> float:
    return int(seconds * 10_000) / 10_000
