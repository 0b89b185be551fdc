"""Continues a broken stream on another instance. `Transcribe` lies above the retries, and `Resume` below them."""

from collections.abc import Awaitable, Sequence

import msgspec
from msgspec.structs import replace

from poold.domain.admission import Ticket
from poold.domain.endpoints import TOKENIZE
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Event
from poold.protocols.base import ApiProtocol, Continuation, Json, Sent
from poold.router.admission.body import Body
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Context, Handler, Stage
from poold.util.units import MIB

# A transcript has this much room for its newest pieces, which it then joins.
_LOOSE_BYTES = 8 * 1024
_BYTES_OF_A_PIECE = 64


class Room:
    """The bytes that transcripts may still take."""

    def __init__(self, limit_mb: float) -> None:
        self.limit = self.left = int(limit_mb * MIB)


class Transcribe(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self.room = Room(context.config().resume_memory_mb)

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        if request.body.fields.stream is True and request.protocol.can_continue(request.endpoint):
            return self._transcribed(request, sink)
        if request.ticket and request.ticket.body_bytes > MIB:
            sink = _DropsBody(sink, request.ticket)
        return self._below(request, sink)

    async def _transcribed(self, request: Request, sink: StageSink) -> Answer:
        transcript = _Transcript(sink, request, self.room)
        try:
            return await self._below(request, transcript)
        finally:
            transcript.close()


class Resume(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        rest = request.continuation
        return self._ask_for(rest, request, sink) if rest else self._below(request, sink)

    async def _ask_for(self, rest: Continuation, request: Request, sink: StageSink) -> Answer:
        spliced, plain = _Spliced(sink, rest, request.protocol), replace(request, edits=None)

        async def count_tokens(question: Json) -> int:
            body = Body(msgspec.json.encode(question), request.model)
            answer = await self._below(replace(plain, endpoint=TOKENIZE, body=body), spliced)
            if answer.status != 200 or answer.body is None:
                raise _cannot_continue(answer)
            return int(msgspec.json.decode(answer.body)["count"])

        data = await rest.request(count_tokens)
        if data is None:
            spliced.write([Event(each) for each in rest.ending()])
            return Answer(200, b"", None, self._context.now())
        answer = await self._below(replace(plain, body=Body(data, request.model)), spliced)
        if answer.body is not None:
            raise _cannot_continue(answer)
        return answer


def _only_finishes(event: Event) -> bool:
    return event.finishes and not event.part


def _cannot_continue(answer: Answer) -> PoolError:
    said = (answer.body or b"")[:300].decode(errors="replace")
    return PoolError(Code.INTERNAL_ERROR, f"The engine failed, and the next one would not continue the reply: {said}")


class _Transcript(StageSink):
    def __init__(self, inner: StageSink, request: Request, room: Room) -> None:
        super().__init__(inner)
        self._request = request
        self._room = room
        self._is_intact = True
        """False once the stream has held more than plain text, or has outgrown the room."""
        self._first: Event | None = None
        self._is_finished = self._is_counted = False
        self._texts: list[str] = []
        self._loose: list[str] = []
        self._loose_bytes = self._reserved = 0
        self._reserve(_LOOSE_BYTES)

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            if not self._is_intact:
                break
            if (text := event.text) and event.part != "text" and not _only_finishes(event):
                self.close()
                break
            self._loose.append(text)
            self._loose_bytes += len(text) + _BYTES_OF_A_PIECE
            if self._first is None:
                self._first = event
            if event.finishes or self._is_finished:
                self._is_finished, self._is_counted = True, event.is_only_usage
        if self._loose_bytes > _LOOSE_BYTES:
            self._texts.append(joined := "".join(self._loose))
            self._loose, self._loose_bytes = [], 0
            self._reserve(joined.__sizeof__())
        self._inner.write(events)

    async def continuation(self) -> Continuation | None:
        if not (self._is_intact and self._first):
            return None
        sent = Sent(self._first, "".join([*self._texts, *self._loose]), self._is_finished, self._is_counted)
        request = self._request
        body = await request.body.edited(request.edits) if request.edits else request.body.data
        return request.protocol.continuation(request.endpoint, body, sent)

    def close(self) -> None:
        self._room.left += self._reserved
        self._is_intact, self._texts, self._loose = False, [], []
        self._loose_bytes = self._reserved = 0

    def _reserve(self, size: int) -> None:
        if size > self._room.left:
            self.close()
        else:
            self._room.left -= size
            self._reserved += size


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
        # The tokenizer's reply is not for the client, however long it is.
        self.takes_body = False
        self._rest = rest
        self._protocol = protocol

    def write(self, events: Sequence[Event]) -> None:
        if spliced := [self._protocol.read_event(data) for each in events if (data := self._rest.splice(each.data))]:
            self._inner.write(spliced)
