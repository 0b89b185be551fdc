"""What follows an attempt that broke: another attempt, or the end of the request."""

from collections.abc import Awaitable

from msgspec.structs import replace

from poold.domain.errors import PoolError
from poold.domain.inference import Answer
from poold.protocols.base import Unsound
from poold.router.dispatch.blame import Blame, Isolation, are_too_many
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Background, Crash, Failures, Request
from poold.router.stages.base import Context, Handler, Stage
from poold.router.stages.place import Broken
from poold.util.fairness import keep_in_step
from poold.wire.routes import CanaryRoute

# Nobody waits for background work, so it is given up only when there is no doubt.
_MOST_BACKGROUND_CRASHES = 3
_MOST_BACKGROUND_FAILURES = 5
_FIRST_PAUSE_S = 0.5


class Failover(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self.blame = Blame(context.tasks, context.backends.pardon, context.now)
        self.isolation = Isolation()

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        background = request.background
        return self._try_once(background, request, sink) if background else self._keep_trying(request, sink)

    async def _keep_trying(self, request: Request, sink: StageSink) -> Answer:
        blame, was_acquitted = self.blame, False
        if sink.progress.has_company:
            await keep_in_step()
        while True:
            try:
                answer = await self._below(await self._in_its_turn(request, sink) if blame.crashes else request, sink)
            except Broken as broken:
                # A stream with output survives a second failure. A third ends it, since it may be their cause.
                if request.continuation and request.continuation.has_output and not was_acquitted:
                    was_acquitted = True
                    sink.progress.failed(Failures())
                    await blame.acquit(request)
                request = await self._next_try(request, sink, broken)
            else:
                if blame.crashes:
                    await blame.acquit(request)
                return answer
            finally:
                if blame.on_trial:
                    blame.attempt_ended(request.route.alias, sink.progress)

    async def _in_its_turn(self, request: Request, sink: StageSink) -> Request:
        context = self._context
        until = context.now() + min(request.patience_s, context.config().queue_timeout_s)
        route = context.table.route_for(request.model) or request.route
        await self.blame.wait_for_turn(replace(request, route=route), sink.progress)
        return replace(request, patience_s=until - context.now())

    async def _next_try(self, request: Request, sink: StageSink, broken: Broken) -> Request:
        """Raises the attempt's error if there is to be none."""
        progress, error, failures = sink.progress, broken.error, sink.progress.failures
        if error.crash:
            crash = await self.blame.note(request, progress, self._crash_of(request, broken))
            progress.failed(replace(failures, crashes=(*failures.crashes, crash)))
        elif broken.may_be_to_blame and (progress.has_begun or not request.is_spilled):
            # A failure of a model that only takes the overflow says nothing about the request.
            progress.failed(replace(failures, others=failures.others + 1))
        # The server may have acted on it.
        is_unsafe = broken.may_be_to_blame and request.line and request.line.method not in ("GET", "HEAD")
        if is_unsafe or not request.has_body or are_too_many(progress.failures, error):
            raise _for_the_client(error)
        if progress.has_begun:
            route = self._context.table.route_for(request.model)
            try:
                rest = await sink.continuation() if route and route.resumable and request.route.resumable else None
            except Unsound as reason:
                raise _for_the_client(error, f" The stream cannot be resumed, since {reason}.") from None
            if rest is None:
                raise _for_the_client(error)
            # A stream that has begun can no longer change its model. One of a canary goes on at the stable version.
            request = replace(request, continuation=rest, has_fallback=False)
            if route and isinstance(request.route, CanaryRoute):
                request = replace(request, route=route)
        # With nowhere else to go, a request waits for its engine to restart.
        stays = broken.may_be_to_blame and not request.has_fallback
        failed_at = None if stays else {**(request.failed_at or {}), broken.target.id: _for_the_client(error)}
        return replace(request, failed_at=failed_at, patience_s=self._context.config().queue_timeout_s)

    async def _try_once(self, background: Background, request: Request, sink: StageSink) -> Answer:
        failures = background.failures
        try:
            async with self.isolation.turn(background.instance, len(failures.crashes)):
                return await self._below(request, sink)
        except Broken as broken:
            crashes = (self._crash_of(request, broken),) if broken.error.crash else ()
            failures = Failures(failures.crashes + crashes, failures.others + (not crashes))
            error = _for_the_client(broken.error)
        sink.progress.failed(failures)
        error.retry_after_s = 0 if crashes else _FIRST_PAUSE_S * 2 ** (failures.others - 1)
        error.final = failures.others >= _MOST_BACKGROUND_FAILURES
        if len(failures.crashes) >= _MOST_BACKGROUND_CRASHES:
            # It ran alone the last time, so the model is not to blame.
            for crash in failures.crashes:
                self._context.backends.pardon(crash)
            error.message = f"The engine crashed {len(failures.crashes)} times while it ran this line. {error.message}"
            error.final = True
        raise error

    def _crash_of(self, request: Request, broken: Broken) -> Crash:
        error = broken.error
        return Crash(error.crash or "", request.route.alias, broken.target, error.message, self._context.now())


def _for_the_client(error: PoolError, remark: str = "") -> PoolError:
    """Without the id of the crash."""
    return PoolError(error.code, error.message + remark, retry_after_s=error.retry_after_s)
