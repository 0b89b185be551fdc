"""The path of every request to a model: a client's, a fallback's or a batch line's.

A request goes down the list of stages, and its reply comes back up through the same stages.
"""

from collections.abc import Sequence

from poold.domain.errors import as_pool_error
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.request import Outcome, ReplyWriter, Request
from poold.router.stages.authorize import Authorize
from poold.router.stages.base import Context, Handler, Stage
from poold.router.stages.canary.divert import Divert
from poold.router.stages.canary.mirror import Mirror
from poold.router.stages.chain import Chain
from poold.router.stages.converse import Converse
from poold.router.stages.deadline import Deadline
from poold.router.stages.failover import Failover
from poold.router.stages.fallback import Fallback
from poold.router.stages.limit import Limit
from poold.router.stages.place import Place
from poold.router.stages.resolve import Resolve
from poold.router.stages.resume import Resume, Transcribe
from poold.router.stages.rewrite import Rewrite
from poold.router.stages.send import Salt, Send
from poold.router.stages.shorten import Shorten
from poold.util.fairness import keep_in_step

STAGES: Sequence[type[Stage]] = (
    # Once for each request:
    Authorize,  # Refuses a name that the key may not use.
    Chain,  # Puts in the history of a stored response, and stores the new one.
    Resolve,  # Turns an alias or a split into a model.
    Limit,  # Reserves the request's part of its key's and team's rates and budgets.
    Converse,  # Keeps a WebSocket's turn open. Only its first turn goes further, to open the socket.
    Mirror,  # Sends a copy to a canary that only listens.
    Divert,  # Asks the model's canary for some sessions, and the stable version if that fails.
    Deadline,  # Ends the request after request_timeout_s.
    Fallback,  # Asks the model, and then each of its fallbacks that the key may reach.
    # Once for each model:
    Shorten,  # Drops the oldest turns of a chat that is too long, for Ollama's clients.
    Rewrite,  # Applies presets, fits the output limit, and asks for usage.
    Transcribe,  # Keeps a stream's text, in case the stream breaks.
    Failover,  # Tries again after an engine has failed, and finds the request that crashes it.
    Place,  # Chooses an instance, and moves on if that declines or another can answer sooner.
    # Once for each attempt:
    Resume,  # Asks only for the rest of a stream that has broken.
    Salt,  # Keeps the prompt in its team's own prefix cache.
)


class Pipeline:
    def __init__(self, context: Context, accounting: Accounting, stages: Sequence[type[Stage]] = STAGES) -> None:
        self.stages: dict[type[Stage], Stage] = {}
        self._accounting = accounting
        # Below the last stage, the request goes to the instance's worker.
        self._first: Handler = Send(context).handle
        for kind in reversed(stages):
            self.stages[kind] = kind(context, self._first)
            self._first = self.stages[kind].handle

    async def dispatch(self, request: Request, writer: ReplyWriter) -> Outcome:
        """A failure is returned in the outcome. The request is accounted for even if this call is cancelled."""
        progress, answer, error = self._accounting.open(request, writer), None, None
        try:
            with writer.scope:
                answer = await self._first(request, progress)
            if progress.has_company:
                await keep_in_step()
        except Exception as failure:
            error = as_pool_error(failure, request.id)
        finally:
            outcome = self._accounting.close(request, progress, answer, error)
        return outcome
