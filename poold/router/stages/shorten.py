"""Asks again without the oldest turns of a chat that is too long, for the clients that rely on that."""

import asyncio
from collections.abc import Awaitable

from msgspec.structs import replace

from poold.domain.inference import Answer
from poold.protocols.ollama.shortening import shortened
from poold.router.admission.body import JsonBody
from poold.router.dispatch.engines import overflow_in
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Stage

# The rest of the context is left for the reply.
_SHARE_FOR_PROMPT = 0.75


class Shorten(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        return self._until_it_fits(request, sink) if request.body.may_shorten else self._below(request, sink)

    async def _until_it_fits(self, request: Request, sink: StageSink) -> Answer:
        while True:
            answer = await self._below(request, sink)
            overflow = overflow_in(answer, request.route)
            if overflow is None or not request.has_body or 0 < overflow.prompt < overflow.context:
                return answer
            fitting = overflow.context / overflow.prompt if overflow.context and overflow.prompt else 1
            if (data := await asyncio.to_thread(shortened, request.body.data, fitting * _SHARE_FOR_PROMPT)) is None:
                return answer
            body = await JsonBody.read(data, request.endpoint)
            body.extras = request.body.extras
            request = replace(request, body=body)
