"""The sinks through which a reply comes back up, and the record of how far a request has come."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from poold.domain.endpoints import Endpoint
from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Event, SinkWrapper, Source, Usage
from poold.domain.quotas import Price
from poold.protocols.base import Continuation
from poold.protocols.counting import BYTES_PER_TOKEN, tokens_in
from poold.protocols.passing import PassingReply
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.request import Failures, ReplyWriter, Request
from poold.wire.routes import Target

# An event with more text than this holds several tokens.
_LONGEST_TOKEN = 16


class LostAttempt(NamedTuple):
    """A remote service had the request, and then broke off or stayed silent. It may bill for that."""

    request: Request
    ran_s: float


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
    has_company = False
    """Other requests are likely to be in flight with it."""
    slot_since: float | None = None
    """Set while an engine works on the request. It stays set if the request is cut short."""
    queue_s = wake_s = 0.0
    first_byte_at: float | None = None
    """Set once the client has a part of the reply."""
    failures = Failures()
    lost: tuple[LostAttempt, ...] = ()
    is_metered = False
    """Its tokens have a price or a limit, so those that its client does not wait for are charged too."""
    settle: Callable[[int, float], None] | None = None
    """To be called once, with the tokens that the request has used, and their cost."""
    _passing: PassingReply
    usage: Usage | None = None
    """As far as the engine has reported it. See `used`."""
    _choices_reported = 0
    _further_tokens = 0
    """With one for each event, this estimates the output so far."""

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

    def used(self, answer: Answer | None = None) -> Usage | None:
        """What the request has used so far, or with this answer. What its engine has not reported is estimated."""
        request, usage = self._request, self.usage
        output = self.events + self._further_tokens
        if answer is None:
            if not self.has_begun and self.slot_since is None:
                return None
            # A client must not get around its limit by hanging up. A stream's first event may count one token already.
            if usage and (usage.completion_tokens <= 1 or usage.is_of_one_choice):
                usage = replace(usage, completion_tokens=max(output, usage.completion_tokens))
        elif answer.body is not None:
            usage = request.protocol.whole_usage(answer.body, request.body.fields)
            if usage is None and answer.status == 200 and request.endpoint.generates:
                output = request.protocol.estimate_output(answer.body)
        if usage is None:
            is_free = answer and not self.events and (answer.status != 200 or not _reads_text(request.endpoint))
            return None if is_free else Usage(request.body.guessed_tokens, output)
        if self._choices_reported > 1:
            # Each choice has counted its prompt, which several may share.
            shared = min(request.body.fields.choices(), self._choices_reported)
            return Usage(usage.prompt_tokens // shared, usage.completion_tokens, usage.cached_tokens // shared)
        return usage if usage.prompt_tokens else Usage(request.body.guessed_tokens, usage.completion_tokens)

    def metered(self) -> None:
        self.is_metered = True

    def reserved(self, settle: Callable[[int, float], None]) -> None:
        self.settle = settle

    def serving(self, request: Request) -> None:
        """Estimates count this request's prompt, which may have got a history since the client sent it."""
        self._request = request
        self.model, self.price = request.model, request.route.price

    def waited(self, seconds: float) -> None:
        self.queue_s += seconds

    def sending(self, target: Target) -> None:
        self.target, self.slot_since = target, self._now()
        self.writer.set_target(target)

    def left_instance(self, error: PoolError) -> None:
        request, since = self._request, self.slot_since
        is_unanswered = error.in_doubt and not self.has_begun and _reads_text(request.endpoint)
        if is_unanswered and since is not None and is_remote(request.route):
            self.lost += (LostAttempt(request, self._now() - since),)
        self.is_queued, self.slot_since = False, None

    def failed(self, failures: Failures) -> None:
        self.failures = failures

    def withheld(self, events: int) -> None:
        """A stage holds events back, which count as output meanwhile. The number is negative before it writes them."""
        self.events += events

    def queued(self) -> None:
        self.is_queued, self.slot_since = True, None

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self.is_queued, self.slot_since = False, self._now()
        self.queue_s += queue_s
        self.wake_s += wake_s
        self.writer.admitted(queue_s, wake_s)

    def write(self, events: Sequence[Event]) -> None:
        if self.first_byte_at is None:
            self.first_byte_at = self._now()
        self.events += len(events)
        for event in events:
            if event.usage:
                self._count(event.usage)
            if len(event.text) > _LONGEST_TOKEN:
                self._further_tokens += tokens_in(event.text) - 1
        self.writer.write(events)

    def begin_body(self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes) -> None:
        self.first_byte_at, self._passing = self._now(), PassingReply(self._request.protocol, content_type)
        self.writer.begin_body(status, content_type, length, source, headers)

    def write_body(self, data: bytes) -> None:
        for usage in self._passing.usages_in(data):
            self._count(usage)
        if self._request.endpoint.generates:
            self._further_tokens += len(data) // BYTES_PER_TOKEN
        self.writer.write_body(data)

    def _count(self, usage: Usage) -> None:
        earlier = self.usage or Usage(0, 0)
        if usage.is_of_one_choice:
            self._choices_reported += 1
            self.usage = Usage(
                earlier.prompt_tokens + usage.prompt_tokens,
                earlier.completion_tokens + usage.completion_tokens,
                earlier.cached_tokens + usage.cached_tokens,
                is_of_one_choice=True,
            )
        else:
            # A stream may count its prompt only in its first event.
            prompt, cached = max(usage.prompt_tokens, earlier.prompt_tokens), usage.cached_tokens
            self.usage = Usage(prompt, usage.completion_tokens, cached or earlier.cached_tokens)


def _reads_text(endpoint: Endpoint) -> bool:
    return endpoint.generates or not (endpoint.is_free or endpoint.multipart or endpoint.open_ended)
