"""Sends one line through dispatch, and decides whether its outcome is the line's result."""

import time
from typing import NamedTuple

import msgspec

from poold.batch.backlog import Line
from poold.batch.folder import new_id
from poold.batch.lines import parse_line, result_line
from poold.batch.results import LineResult
from poold.domain.access import UsageRow
from poold.domain.errors import Code, PoolError
from poold.domain.quotas import today
from poold.domain.wire.routes import Target
from poold.router.admission.body import JsonBody
from poold.router.dispatch.request import BATCH_CLIENT, Background, InferenceRequest, Outcome, ReplyWriter
from poold.router.router import Router

_MOST_CRASHES = 3
_MOST_FAILURES = 5
_FIRST_RETRY_S = 0.5
_FINAL = (Code.INVALID_REQUEST, Code.FORBIDDEN, Code.INSUFFICIENT_QUOTA, Code.REQUEST_TIMEOUT, Code.REQUEST_TOO_LARGE)


class Again(NamedTuple):
    """The line is to be sent again."""

    model: str
    """The one that serves it now. A split may have been changed."""
    error: PoolError
    is_lines_fault: bool = False


async def send_line(
    router: Router, line: Line, target: Target | None, quiet_s: float, writer: ReplyWriter
) -> Again | None:
    """With no `target`, the line is only checked, since its model does not exist."""
    source = line.source
    parsed = parse_line(await source.read(line.span))
    identifier = new_id("req_")
    request = InferenceRequest(
        id=identifier,
        endpoint=source.endpoint,
        key=source.key,
        client=BATCH_CLIENT,
        body=JsonBody(bytes(parsed.body), source.endpoint),
        headers=b"Content-Type: application/json\r\nX-Request-Id: %b\r\n" % identifier.encode(),
        session=parsed.custom_id,
        background=Background(target.id if target else "", quiet_s),
    )
    outcome = await router.pipeline.dispatch(request, writer)
    if (error := outcome.error) and error.code not in _FINAL:
        try:
            model, _, _ = router.pipeline.resolve(request.body.model, request.key, request.session)
        except PoolError as gone:
            if gone.code is Code.MANAGER_UNAVAILABLE:
                return Again(request.body.model, gone)
            outcome = msgspec.structs.replace(outcome, error=gone)
        else:
            if not (outcome.was_admitted and error.code is Code.ENGINE_FAILED and target):
                return Again(model, error)
            if _may_try_again(router, line, target, error):
                return Again(model, error, is_lines_fault=True)
    source.finish(_result_of(router, request, parsed.custom_id, outcome))
    return None


def _may_try_again(router: Router, line: Line, target: Target, error: PoolError) -> bool:
    if not error.crash:
        line.due_at, line.failures = time.monotonic() + _FIRST_RETRY_S * 2**line.failures, line.failures + 1
        return line.failures < _MOST_FAILURES
    line.crashes.append((target, error.crash))
    if len(line.crashes) < _MOST_CRASHES:
        return True
    # It ran alone the last time, so the model is not to blame.
    for crash in line.crashes:
        router.dispatcher.backends.pardon(*crash)
    error.message = f"The engine crashed {_MOST_CRASHES} times while it ran this line. {error.message}"
    return False


def _result_of(router: Router, request: InferenceRequest, custom_id: str, outcome: Outcome) -> LineResult:
    accounting, usage = router.pipeline.accounting, None
    accounting.audit(request, outcome)
    if outcome.model:
        usage = UsageRow(
            day=today(),
            key=request.key.name,
            model=outcome.model,
            requests=1,
            prompt_tokens=outcome.prompt_tokens,
            completion_tokens=outcome.completion_tokens,
            team=request.key.team,
            cost=outcome.price.of(outcome.prompt_tokens, outcome.completion_tokens) if outcome.price else 0,
        )
        if accounting.budgets.exist:
            # The manager's sums reach the router only after a second.
            usage.count_in(accounting.budgets.tally)
    if error := outcome.error:
        response = error.status, request.id, msgspec.json.encode({"error": error.as_json()["error"]})
        return LineResult(result_line(custom_id, response, (error.code.value, error.message)), False, usage)
    assert outcome.answer
    response = outcome.answer.status, request.id, outcome.answer.body or b""
    return LineResult(result_line(custom_id, response), outcome.answer.status < 300, usage)
