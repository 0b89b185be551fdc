"""The end of the pipeline: one call to the worker of the chosen instance."""

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, NotDelivered
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Context

# A daemon that runs out of room drops these first.
_LOWEST_PRIORITY = -(1 << 62)


class Send:
    def __init__(self, context: Context) -> None:
        self._backends = context.backends

    async def handle(self, request: Request, sink: StageSink) -> Answer:
        target, key, background = request.target, request.key, request.background
        assert target
        call = Call(
            request.endpoint,
            await request.body.edited(request.edits) if request.edits else request.body.data,
            request.headers,
            key.name,
            _LOWEST_PRIORITY if background else key.priority,
            request.patience_s,
            request.ticket,
            sink.progress.is_metered,
            request.line,
            not request.route.marks_stream_ends,
            background.quiet_s if background else None,
        )
        try:
            return await self._backends.of(target.worker_id).infer(target.id, call, sink)
        except PoolError as error:
            if error.code is Code.INVALID_API_KEY:
                raise NotDelivered(f"The worker {target.worker_id} refuses this daemon's cluster token.") from None
            raise
