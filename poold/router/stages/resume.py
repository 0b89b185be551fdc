"""Continues a broken stream on another instance. `Transcribe` lies above the retries, and `Resume` below them."""

from collections import Counter
from collections.abc import Awaitable, Sequence

import msgspec
from msgspec.structs import replace

from poold.domain.admission import Ticket
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Event, Part, Source, Usage
from poold.protocols.base import ApiProtocol, Continuation, Fields, Json, Sent, Unsound
from poold.protocols.sse import json_of
from poold.router.admission.body import Body
from poold.router.dispatch.engines import rules_of
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Context, Handler, Stage
from poold.util.cancel_scope import CancelScope
from poold.util.units import MIB

_DELTAS = ("text", "reasoning")
# A transcript has room for so many pieces of text, which it then joins.
_LOOSE_PIECES = 128
_LOOSE_BYTES = 64 * _LOOSE_PIECES
_BYTES_OF_AN_EVENT = 150
"""Apart from its data and its text."""
# What a request or an event of an unforeseen shape leads to.
_MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


class Room:
    """The bytes that transcripts may still take."""

    def __init__(self, limit_mb: float) -> None:
        self.limit = self.left = int(limit_mb * MIB)


class Transcribe(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self.room = Room(context.config().resume_memory_mb)

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        fields = request.body.fields
        may_resume = fields.stream is True and request.route.resumable and self.room.left >= _LOOSE_BYTES
        if may_resume and request.protocol.can_continue(request.endpoint) and fields.choices() == 1:
            return self._transcribed(request, sink)
        if request.ticket and request.ticket.body_bytes > MIB:
            sink = _DropsBody(sink, request.ticket)
        return self._below(request, sink)

    async def _transcribed(self, request: Request, sink: StageSink) -> Answer:
        transcript = _Transcript(sink, request, self.room)
        try:
            answer = await self._below(request, transcript)
            if answer.body is None:
                transcript.release()
            return answer
        finally:
            transcript.close()


class Resume(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        rest = request.continuation
        return self._ask_for(rest, request, sink) if rest else self._below(request, sink)

    async def _ask_for(self, rest: Continuation, request: Request, sink: StageSink) -> Answer:
        spliced, plain = _Spliced(sink, rest, request.protocol), replace(request, endpoint=rest.endpoint, edits=None)
        fields = Fields(cache_salt=request.body.fields.cache_salt)

        def send(body: Json) -> Awaitable[Answer]:
            return self._below(replace(plain, body=Body(json_of(body), request.model, fields)), spliced)

        async def measure(body: Json) -> Usage | None:
            answer = await send(body)
            return plain.protocol.usage_of(answer.body) if answer.status == 200 and answer.body else None

        with spliced.scope:
            if (body := await rest.request(measure)) is None:
                spliced.pass_on(rest.ending())
                return Answer(200, b"", None, self._context.now())
            answer = await send(body)
        if spliced.scope.error:
            raise spliced.scope.error
        if answer.body is not None:
            raise _cannot_continue(f"the next engine answered {answer.body[:300].decode(errors='replace')}")
        return answer


def _cannot_continue(reason: object) -> PoolError:
    return PoolError(Code.INTERNAL_ERROR, f"The engine failed, and the stream cannot be resumed, since {reason}.")


class _Transcript(StageSink):
    """Keeps what the client has got, and sees to it that a stream can break only where it can be continued.

    That is after its first event, or after a piece of text or reasoning. So other events are held back until the next
    such piece. From the first tool call on, everything is held back until the stream has ended, since no engine can go
    on after a call.
    """

    def __init__(self, inner: StageSink, request: Request, room: Room) -> None:
        super().__init__(inner)
        self._request = request
        self._room = room
        self._is_intact = True
        """False once the stream has outgrown the room."""
        self._kept: list[Event] = []
        self._last: Event | None = None
        self._part: Part | None = None
        self._loose: list[str] = []
        """The newest pieces of that part."""
        self._deltas: Counter[Part] = Counter()
        self._held: list[Event] = []
        self._holds_a_call = False
        self._reserved = self._held_bytes = 0
        self._reserve(_LOOSE_BYTES)

    def attach(self, source: Source) -> None:
        self._forget_held()
        self._inner.attach(source)

    def write(self, events: Sequence[Event]) -> None:
        # Nearly always, the events only add to the text or the reasoning that is under way.
        texts = [] if self._held else [each.text for each in events if each.part == self._part]
        if len(texts) == len(events):
            self._loose += texts
        else:
            events = self._passing(events)
            for event in events:
                if event.part != self._part:
                    self._begin_with(event)
                self._loose.append(event.text)
        if len(self._loose) >= _LOOSE_PIECES:
            self._join()
        if events:
            self._last = events[-1]
            self._inner.write(events)

    def release(self) -> None:
        if self._held:
            self._inner.write(self._released())

    async def continuation(self) -> Continuation | None:
        self._forget_held()
        self._join()
        if not self._is_intact:
            raise Unsound("it has outgrown resume_memory_mb")
        # The last event has the last sequence number.
        last = [replace(self._last, text="")] if self._last and self._part else []
        request, sent = self._request, Sent([*self._kept, *last], self._deltas.copy())
        body = await request.body.edited(request.edits) if request.edits else request.body.data
        try:
            return request.protocol.continuation(
                request.endpoint, msgspec.json.decode(body), sent, rules_of(request.route)
            )
        except _MISSHAPEN:
            raise Unsound("its request or its events have an unknown shape") from None

    def close(self) -> None:
        self._room.left += self._reserved
        self._is_intact, self._kept, self._reserved, self._held_bytes = False, [], 0, 0

    def _passing(self, events: Sequence[Event]) -> list[Event]:
        passing: list[Event] = []
        for event in events:
            self._holds_a_call |= event.part == "call"
            is_first = not (self._last or self._held or passing)
            may_pass = (event.text or is_first) and not (self._holds_a_call or event.finishes)
            if may_pass or event.is_last or not self._hold(event):
                passing += (*self._released(), event)
        return passing

    def _hold(self, event: Event) -> bool:
        if not self._reserve(size := _size_of(event)):
            return False
        self._held.append(event)
        self._held_bytes += size
        self.progress.withheld(1)
        return True

    def _released(self) -> list[Event]:
        if held := self._held:
            self.progress.withheld(-len(held))
            self._forget_held()
        return held

    def _forget_held(self) -> None:
        self._reserve(-self._held_bytes)
        self._held, self._held_bytes, self._holds_a_call = [], 0, False

    def _begin_with(self, event: Event) -> None:
        self._join()
        self._part = event.part if event.part in _DELTAS else None
        if not self._part:
            self._keep(event)

    def _join(self) -> None:
        if self._part and self._loose:
            self._deltas[self._part] += len(self._loose)
            self._keep(Event(b"", "".join(self._loose), self._part))
        self._loose = []

    def _keep(self, event: Event) -> None:
        if self._reserve(_size_of(event)):
            self._kept.append(event)

    def _reserve(self, size: int) -> bool:
        if size > self._room.left:
            self.close()
        if self._is_intact:
            self._room.left -= size
            self._reserved += size
        return self._is_intact


def _size_of(event: Event) -> int:
    return _BYTES_OF_AN_EVENT + len(event.data) + event.text.__sizeof__()


class _DropsBody(StageSink):
    """A stream that has begun and cannot be resumed is never sent again, so its large body can go."""

    def __init__(self, inner: StageSink, ticket: Ticket) -> None:
        super().__init__(inner)
        self._ticket = ticket

    def write(self, events: Sequence[Event]) -> None:
        if not self._ticket.dropped:
            self._ticket.drop_body()
        self._inner.write(events)


class _Spliced(StageSink):
    def __init__(self, inner: StageSink, rest: Continuation, protocol: ApiProtocol) -> None:
        super().__init__(inner)
        # A reply that only measures the prompt is not for the client, however long it is.
        self.takes_body = False
        self.scope: CancelScope[PoolError] = CancelScope()
        self._rest = rest
        self._protocol = protocol

    def write(self, events: Sequence[Event]) -> None:
        try:
            spliced = [] if self.scope.error else [data for each in events for data in self._rest.splice(each)]
        except Unsound as reason:
            self.scope.cancel(_cannot_continue(reason))
        except _MISSHAPEN:
            self.scope.cancel(_cannot_continue("the next engine's events have an unknown shape"))
        else:
            self.pass_on(spliced)

    def pass_on(self, events: list[bytes]) -> None:
        if events:
            self._inner.write([self._protocol.read_event(each) for each in events])
