"""A key's budgets, and its limits on requests and tokens per minute."""

from collections.abc import Awaitable

from poold.domain.inference import Answer
from poold.router.admission.limits import Limits
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Context, Handler, Stage

_UNSTATED_REPLY_TOKENS = 4096


class Limit(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self.limits = Limits()
        self._policy = context.table.policy
        context.table.listeners.append(self._drop_revoked)

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        key, is_background = request.key, request.background is not None
        has_budget = (key.budget or key.team) and self._context.budgets.check(key)
        if (has_budget or key.tpm) and not is_background:
            sink.progress.metered()
        # The rates share out the pool's own GPUs, of which background work takes only what is left anyway.
        if (key.rpm or key.tpm) and (not is_background or is_remote(request.route)):
            return self._within_rates(request, sink)
        return self._below(request, sink)

    async def _within_rates(self, request: Request, sink: StageSink) -> Answer:
        key, progress, now = request.key, sink.progress, self._context.now
        if not request.background and self.limits.must_wait(key, began := now()):
            await self.limits.wait(key, self._context.config().queue_timeout_s)
            progress.waited(now() - began)
        prompt, most = request.body.guessed_tokens, request.most_completion_tokens
        reply = _UNSTATED_REPLY_TOKENS if most is None else most
        headers, refusal = self.limits.admit(key, prompt, now(), reply, only_spare=request.background is not None)
        progress.writer.set_limits(headers)
        if refusal:
            raise refusal
        progress.reserved(lambda tokens: self.limits.correct(key, tokens - prompt, now(), reply))
        return await self._below(request, sink)

    def _drop_revoked(self, _: object) -> None:
        if (policy := self._context.table.policy) is not self._policy:
            self._policy = policy
            self.limits.keep_only({key.id for key in policy.keys.values()})
