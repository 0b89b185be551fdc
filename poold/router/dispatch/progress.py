"""The sinks through which a reply comes back up, and the record of how far a request has come."""

from collections.abc import Callable, Sequence

from poold.domain.inference import Event, SinkWrapper, Source, Usage
from poold.domain.quotas import Price
from poold.protocols.base import Continuation
from poold.protocols.passing import PassingReply
from poold.router.dispatch.request import Failures, ReplyWriter, Request
from poold.wire.routes import Target


class StageSink(SinkWrapper):
    """A stage that wants to see or change the reply gives the next stage a subclass of this."""

    _inner: "StageSink"

    @property
    def progress(self) -> "Progress":
        return self._inner.progress

    async def continuation(self) -> Continuation | None:
        """The rest of the stream that has been written, if an engine can be asked for that."""
        return await self._inner.continuation()


class Progress(StageSink):
    """The outermost sink. Any stage may read its fields, and only its own methods change them."""

    # The defaults are class attributes, so that a request pays only for those that it changes.
    model: str | None = None
    price: Price | None = None
    target: Target | None = None
    is_queued = False
    slot_since: float | None = None
    """Set while an engine works on the request. It stays set if the request is cut short."""
    queue_s = wake_s = 0.0
    first_byte_at: float | None = None
    """Set once the client has a part of the reply."""
    usage: Usage | None = None
    failures = Failures()
    is_metered = False
    """The key has a limit on tokens, so it is charged also for those that it does not wait for."""
    settle: Callable[[int], None] | None = None
    """To be called once, with the tokens that the request has used."""
    _passing: PassingReply

    def __init__(self, request: Request, writer: ReplyWriter, now: Callable[[], float]) -> None:
        SinkWrapper.__init__(self, writer)
        self.writer = writer
        self.events = 0
        self._request = request
        self._now = now
        if request.background:
            self.failures = request.background.failures

    @property
    def progress(self) -> "Progress":
        return self

    @property
    def has_begun(self) -> bool:
        return self.first_byte_at is not None

    async def continuation(self) -> Continuation | None:
        return None

    def metered(self) -> None:
        self.is_metered = True

    def reserved(self, settle: Callable[[int], None]) -> None:
        self.settle = settle

    def serving(self, request: Request) -> None:
        self.model, self.price = request.model, request.route.price

    def waited(self, seconds: float) -> None:
        self.queue_s += seconds

    def sending(self, target: Target) -> None:
        self.target, self.slot_since = target, self._now()
        self.writer.set_target(target)

    def left_instance(self) -> None:
        self.is_queued, self.slot_since = False, None

    def failed(self, failures: Failures) -> None:
        self.failures = failures

    def queued(self) -> None:
        self.is_queued, self.slot_since = True, None

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self.is_queued, self.slot_since = False, self._now()
        self.queue_s += queue_s
        self.wake_s += wake_s

    def write(self, events: Sequence[Event]) -> None:
        if not self.events:
            self.first_byte_at = self._now()
        self.events += len(events)
        for event in events:
            if event.usage:
                self._count(event.usage)
        self.writer.write(events)

    def begin_body(self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes) -> None:
        self.first_byte_at, self._passing = self._now(), PassingReply(self._request.protocol, content_type)
        self.writer.begin_body(status, content_type, length, source, headers)

    def write_body(self, data: bytes) -> None:
        for usage in self._passing.usages_in(data):
            self._count(usage)
        self.writer.write_body(data)

    def _count(self, usage: Usage) -> None:
        earlier = self.usage.prompt_tokens if self.usage else 0
        self.usage = Usage(usage.prompt_tokens or earlier, usage.completion_tokens)
