"""The entry to dispatch. Every inference request passes these steps, whatever its transport."""

import asyncio
import time
from collections.abc import Callable

from attrs import evolve
from msgspec.structs import replace

from poold.config.schema import RouterConfig
from poold.domain.access import KeySpec
from poold.domain.budget import Budget
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, as_pool_error
from poold.domain.inference import Answer
from poold.domain.splits import Split
from poold.domain.wire.routes import Route
from poold.router.admission.limits import Limits
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.background import send_in_background
from poold.router.dispatch.dispatcher import Dispatcher, no_such_model
from poold.router.dispatch.job import DispatchJob
from poold.router.dispatch.request import InferenceRequest, Outcome, ReplyWriter
from poold.router.streams.transcript import Transcript
from poold.router.table import RouteTable
from poold.util.units import MIB

_UNSTATED_REPLY_TOKENS = 4096
_ASSUMED_TOKENS_PER_S = 50


class Pipeline:
    def __init__(
        self, config: Callable[[], RouterConfig], table: RouteTable, dispatcher: Dispatcher, accounting: Accounting
    ) -> None:
        self.accounting = accounting
        self._config = config
        self._table = table
        self._dispatcher = dispatcher
        self._limits = Limits()
        self._transcripts = Budget(config().resume_memory_mb)
        self._policy = table.policy
        table.listeners.append(lambda _: self._drop_revoked())

    async def dispatch(self, request: InferenceRequest, writer: ReplyWriter) -> Outcome:
        """A failure is returned in the outcome. A request is accounted for even if this call is cancelled.

        A batch line is not, since only its batch knows which attempt counts.
        """
        job, answer, error, reserved = DispatchJob(request, writer), None, None, None
        if writer.ticket:
            writer.ticket.on_drop = job.drop_body
        try:
            name, route, job.split = self.resolve(request.body.model, request.key, request.session)
            key = request.key
            has_budget = (key.budget or key.team) and self.accounting.budgets.check(key)
            job.is_metered = bool(has_budget or key.tpm) and not request.background
            reserved = await self._admit(job) if (key.rpm or key.tpm) and not request.background else None
            answer = await self._answer(job, name, route)
        except Exception as failure:
            error = as_pool_error(failure, request.id)
        finally:
            outcome = job.outcome(answer, error)
            if job.is_metered and job.was_cut_short(answer, error) and _has_unseen_tokens(job):
                self._dispatcher.tasks.spawn(self._record_with_estimate(job, outcome, reserved))
            elif not request.background:
                self._record(request, outcome, reserved)
        return outcome

    def names_for(self, key: KeySpec) -> dict[str, Route | None]:
        """The names that the key may use, with their routes. A split has no route of its own."""
        table = self._table
        names = (*table.routes, *table.aliases, *table.adapters, *table.policy.splits)
        return {name: table.route_for(name) for name in sorted(names) if self.allows(key, name)}

    def allows(self, key: KeySpec, name: str) -> bool:
        """A key for a model may use that model's aliases too."""
        return key.allows(name) or key.allows(self._table.aliases.get(name, name))

    async def _admit(self, job: DispatchJob) -> int:
        """Apply the key's limits. Return the tokens that are reserved for the reply."""
        request, key, began = job.request, job.request.key, time.monotonic()
        if self._limits.must_wait(key, began):
            await job.writer.attempt(self._limits.wait(key, self._config().queue_timeout_s))
            job.queue_s += time.monotonic() - began
        most = request.most_completion_tokens
        reserved = _UNSTATED_REPLY_TOKENS if most is None else most
        headers, refusal = self._limits.admit(key, request.guessed_prompt_tokens, time.monotonic(), reserved)
        job.writer.set_limits(headers)
        if refusal:
            raise refusal
        return reserved

    def _record(self, request: InferenceRequest, outcome: Outcome, reserved: int | None) -> None:
        if reserved is not None:
            more = outcome.prompt_tokens + outcome.completion_tokens - request.guessed_prompt_tokens
            self._limits.correct(request.key, more, time.monotonic(), reserved)
        self.accounting.record(request, outcome)

    async def _record_with_estimate(self, job: DispatchJob, outcome: Outcome, reserved: int | None) -> None:
        assert job.target
        ran_s, measured = time.monotonic() - job.sent_at, None
        try:
            measured = await self._dispatcher.backends.tokens_generated(job.target, ran_s)
        finally:
            tokens = round(ran_s * _ASSUMED_TOKENS_PER_S) if measured is None else measured
            tokens = max(min(tokens, job.request.most_completion_tokens or tokens), outcome.completion_tokens)
            self._record(job.request, replace(outcome, completion_tokens=tokens), reserved)

    async def _answer(self, job: DispatchJob, name: str, route: Route) -> Answer:
        request, stream, ticket = job.request, job.stream, job.writer.ticket
        if request.streams_text:
            stream.transcript = Transcript(self._transcripts)
        elif ticket and ticket.body_bytes > MIB:
            # A stream that has begun and cannot be resumed is never sent again.
            stream.on_first_write = ticket.drop_body
        timeout_s = self._config().request_timeout_s if route.request_timeout_s is None else route.request_timeout_s
        timer = (
            asyncio.get_running_loop().call_later(timeout_s, _time_out, job.writer, timeout_s) if timeout_s else None
        )
        try:
            if request.background:
                return await send_in_background(job, name, route, request.background, self._dispatcher.backends)
            return await self._dispatcher.run(job, name, route)
        finally:
            if timer:
                timer.cancel()
            if stream.transcript:
                stream.transcript.close()

    def resolve(self, name: str, key: KeySpec, session: str | None) -> tuple[str, Route, Split | None]:
        """The name that is to be served, its route, and the split that chose it. Raises `PoolError`."""
        table = self._table
        if not self.allows(key, name):
            message = f"The key {key.name!r} may not use {shown(name)}. GET /v1/models lists what it may."
            raise PoolError(Code.FORBIDDEN, message, param="model")
        if route := table.route_for(name):
            return route.alias if name in route.aliases else name, route, None
        if not table.known:
            raise PoolError(Code.MANAGER_UNAVAILABLE, "This router has not reached a manager yet. Try again.")
        split = table.policy.splits.get(name)
        if split is None:
            raise no_such_model(name, self.names_for(key))
        routes = {
            target: found for target, weight in split.targets.items() if weight and (found := table.route_for(target))
        }
        if not routes:
            raise PoolError(Code.MODEL_NOT_FOUND, f"None of the models of the split {name!r} exists.", param="model")
        if len(routes) < len(split.targets):
            split = evolve(split, targets={target: split.targets[target] for target in routes})
        target = split.choose(session)
        return table.aliases.get(target, target), routes[target], split

    def _drop_revoked(self) -> None:
        if self._table.policy is not self._policy:
            self._policy = self._table.policy
            self._limits.keep_only({key.name for key in self._policy.keys.values()})


def _has_unseen_tokens(job: DispatchJob) -> bool:
    """Whether the engine may have generated much that never reached the router."""
    unseen = job.writer.fell_behind or job.request.body.fields.stream is not True
    return unseen and job.has_slot and job.request.endpoint.generates


def _time_out(writer: ReplyWriter, timeout_s: float) -> None:
    message = f"The request was not finished within request_timeout_s ({timeout_s:g} s). Ask for less, or raise it."
    writer.end(PoolError(Code.REQUEST_TIMEOUT, message))
