"""Gives a canary copies of the requests that the stable version has answered.

A copy is background work, and begins below `Limit` with a `Progress` of its own. So no client waits or pays for it.
"""

import random
import time
from collections.abc import Awaitable, Sequence
from copy import copy

from msgspec.structs import replace

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Event
from poold.protocols.counting import generated_in
from poold.protocols.decoding import object_in
from poold.router.dispatch.progress import Progress, StageSink
from poold.router.dispatch.request import Background, ReplyWriter, Request
from poold.router.dispatch.sides import FAILURE, Stopwatch
from poold.router.stages.base import Context, Handler, Stage
from poold.router.stages.canary.divert import canary_targets, is_comparable
from poold.util.units import MIB
from poold.wire.canaries.admin import AnswerPair
from poold.wire.routes import CanaryRoute

_MOST_COPIES = 64
_MOST_BYTES = 32 * MIB
_LONGEST_TEXT = 4000
_QUIET_S = 60
_GAVE_WAY = (Code.MODEL_NOT_READY, Code.MODEL_NOT_FOUND, Code.WORKER_BUSY, Code.RESOURCE_INSUFFICIENT)


class Mirror(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self._copies = self._bytes = 0

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        canary = request.route.canary
        if canary and canary.mirror and is_comparable(request):
            return self._then_copy(canary, request, sink)
        return self._below(request, sink)

    async def _then_copy(self, canary: CanaryRoute, request: Request, sink: StageSink) -> Answer:
        if not (targets := canary_targets(self._context.table, canary, request)):
            return await self._below(request, sink)
        answer = await self._below(request, heard := _Listener(sink))
        size = len(request.body.data)
        if (
            answer.status < 400
            and request.has_body
            and self._copies < _MOST_COPIES
            and self._bytes + size <= _MOST_BYTES
        ):
            self._copies, self._bytes = self._copies + 1, self._bytes + size
            background = Background(random.choice(targets).id, _QUIET_S)
            # The ticket ends with the client's request, and may empty the body that it knows.
            mirrored = replace(request, route=canary, background=background, ticket=None, body=copy(request.body))
            self._context.tasks.spawn(self._send(canary, mirrored, heard.text_of(request, answer)))
        return answer

    async def _send(self, canary: CanaryRoute, request: Request, stable_text: str) -> None:
        sides, now = self._context.sides, self._context.now
        heard = _Listener(Progress(request, ReplyWriter(), now))
        watch = Stopwatch(heard.progress, now)
        try:
            answer = await self._below(request, heard)
        except PoolError as error:
            if error.code not in _GAVE_WAY:
                sides.of(canary).canary.add(FAILURE)
            return
        finally:
            self._copies, self._bytes = self._copies - 1, self._bytes - len(request.body.data)
        sides.of(canary).canary.add(watch.figures(answer))
        if request.endpoint.generates and not request.endpoint.multipart:
            asked, text = _ends_of(request.body.data), heard.text_of(request, answer)
            pair = AnswerPair(time=time.time(), request_id=request.id, request=asked, stable=stable_text, canary=text)
            sides.sample(canary, pair)


class _Listener(StageSink):
    _text = ""

    def write(self, events: Sequence[Event]) -> None:
        if len(self._text) < _LONGEST_TEXT:
            self._text += "".join(event.text for event in events)
        self._inner.write(events)

    def text_of(self, request: Request, answer: Answer) -> str:
        """What the model has written, or else the reply as it is."""
        if not answer.body:
            return self._text[:_LONGEST_TEXT]
        reply = object_in(answer.body) if len(answer.body) < MIB and request.endpoint.generates else {}
        return generated_in(reply.get(request.protocol.output_member))[:_LONGEST_TEXT] or _ends_of(answer.body)


def _ends_of(data: bytes) -> str:
    """A chat's newest message is at its end."""
    half = _LONGEST_TEXT // 2
    return (data if len(data) <= _LONGEST_TEXT else data[:half] + b" ... " + data[-half:]).decode(errors="replace")
