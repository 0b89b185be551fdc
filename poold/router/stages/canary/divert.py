"""Sends a share of a model's sessions to its canary, and what fails there to the stable version."""

from collections.abc import Awaitable

from msgspec.structs import replace

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Failures, Request
from poold.router.dispatch.sides import FAILURE, Stopwatch
from poold.router.stages.authorize import confiners
from poold.router.stages.base import Stage
from poold.router.table import RouteTable
from poold.wire.routes import CanaryRoute, Readiness, Target

_PATIENCE_S = 10


class Divert(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        canary = request.route.canary
        if canary is None or not is_comparable(request):
            return self._below(request, sink)
        if canary.mirror or not canary_targets(self._context.table, canary, request):
            return self._at_stable(canary, request, sink)
        return self._at_canary(canary, request, sink)

    async def _at_canary(self, canary: CanaryRoute, request: Request, sink: StageSink) -> Answer:
        sides, progress = self._context.sides, sink.progress
        watch = Stopwatch(progress, self._context.now)
        try:
            answer = await self._below(replace(request, route=canary, has_fallback=True, patience_s=_PATIENCE_S), sink)
        except PoolError as error:
            is_waking = error.code is Code.MODEL_NOT_READY and not _is_awake(canary)
            if not (is_waking or _is_refusal(error.status)):
                sides.of(canary).canary.add(FAILURE)
            if progress.has_begun or not request.has_body:
                raise
            was_refused = _is_refusal(error.status)
        else:
            was_refused = _is_refusal(answer.status)
            if not was_refused:
                sides.of(canary).canary.add(watch.figures(answer))
            if answer.status < 400 or progress.has_begun or not request.has_body:
                return answer
        # The canary's failures must not use up the request's attempts.
        progress.failed(Failures())
        answer = await self._at_stable(canary, request, sink)
        if was_refused and answer.status < 400:
            sides.of(canary).canary.add(FAILURE)
        return answer

    async def _at_stable(self, canary: CanaryRoute, request: Request, sink: StageSink) -> Answer:
        sides, watch = self._context.sides, Stopwatch(sink.progress, self._context.now)
        try:
            answer = await self._below(request, sink)
        except PoolError as error:
            if not _is_refusal(error.status):
                sides.of(canary).stable.add(FAILURE)
            raise
        # A fallback's answer says nothing about this model.
        if not _is_refusal(answer.status) and sink.progress.model == request.model:
            sides.of(canary).stable.add(watch.figures(answer))
        return answer


def is_comparable(request: Request) -> bool:
    """A batch must come from one version, and a socket or a server's own path may depend on that server's state."""
    return not (request.background or request.line or request.endpoint.is_free)


def canary_targets(table: RouteTable, canary: CanaryRoute, request: Request) -> list[Target]:
    """The instances that could serve the request, if it falls to the canary and may go there."""
    # A list of models names the model as it is, and nobody has agreed to the service that is only being tried.
    if (is_remote(canary) and confiners(table, request.key)) or not canary.takes(request.session):
        return []
    usable = (each for each in canary.targets if each.readiness not in (Readiness.STARTING, Readiness.FAILED))
    return [each for each in usable if request.model == canary.alias or request.model in each.loras]


def _is_awake(canary: CanaryRoute) -> bool:
    return any(each.readiness is Readiness.AWAKE for each in canary.targets)


def _is_refusal(status: int) -> bool:
    """The request itself may be at fault. That counts against the canary only if the stable version takes it."""
    return 400 <= status < 500 and status not in (408, 429)
