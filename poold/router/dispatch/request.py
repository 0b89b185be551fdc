"""The Request seam: what dispatch takes, and what it returns. None of it depends on a transport.

These are msgspec structs, since one of each is made for every request, and they are the cheapest frozen values.
"""

import time

import msgspec

from poold.domain.access import KeySpec
from poold.domain.admission import Ticket
from poold.domain.endpoints import CHAT, COMPLETIONS, Endpoint
from poold.domain.errors import CLIENT_LEFT, PoolError
from poold.domain.inference import Answer, BodySink, RequestLine, Source
from poold.domain.quotas import Price
from poold.domain.wire.routes import Target
from poold.router.admission.body import FormBody, JsonBody, RawBody
from poold.router.admission.tokens import count_in
from poold.util.interruptible import Interruptible

BATCH_CLIENT = "batch"
"""The `client` of a batch line."""
_LARGEST_COUNT = 1 << 30


class RequestHead(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of a request before its body is read."""

    id: str
    endpoint: Endpoint
    key: KeySpec | None
    client: str | None = None
    began: float = msgspec.field(default_factory=time.monotonic)


class Background(msgspec.Struct, frozen=True):
    """How a batch line is sent: once, to this instance, and only into capacity that nobody else wants."""

    instance: str
    quiet_s: float


class InferenceRequest(RequestHead, frozen=True, kw_only=True):
    key: KeySpec
    body: JsonBody | FormBody | RawBody
    headers: bytes = b"Content-Type: application/json\r\n"
    """The header lines for the engine."""
    session: str | None = None
    """Requests of one session go to the same model of a split, and to the same replica."""
    line: RequestLine | None = None
    """Set for a request to one of the paths that its model lists."""
    background: Background | None = None

    @property
    def streams_text(self) -> bool:
        return self.body.fields.stream is True and (self.endpoint is CHAT or self.endpoint is COMPLETIONS)

    @property
    def guessed_prompt_tokens(self) -> int:
        return self.body.guessed_tokens

    @property
    def most_completion_tokens(self) -> int | None:
        """None if the request states no limit."""
        if not self.endpoint.generates:
            return 0
        fields = self.body.fields
        limit = (
            count_in(fields.max_completion_tokens) or count_in(fields.max_tokens) or count_in(fields.max_output_tokens)
        )
        return limit and min(limit * (count_in(fields.n) or 1), _LARGEST_COUNT)


class ReplyWriter(Interruptible[PoolError]):
    """Takes what is sent before a request has its outcome. Its `end` makes the request fail with an error.

    The methods are called from I/O callbacks, and must not block. This base class discards everything, which suits
    a request that does not stream.
    """

    ticket: Ticket | None = None
    """Counts the request against the daemon's limits. It may tell dispatch to drop the body."""
    fell_behind = False
    """The writer has had to pause its source."""

    @property
    def body_sink(self) -> BodySink | None:
        """Where a very large reply goes. With None, the outcome holds that reply whole."""
        return None

    def set_limits(self, headers: bytes) -> None:
        """Take the state of the key's limits, as header lines."""

    def set_target(self, target: Target) -> None:
        """The request is about to be sent to this instance."""

    def attach(self, source: Source) -> None:
        """A stream begins. A writer that falls behind pauses `source`."""

    def write(self, events: bytes) -> None:
        """Take one or more whole server-sent events."""


class Outcome(msgspec.Struct, frozen=True):
    """How a request ended. With neither an answer nor an error, its caller left before the end."""

    answer: Answer | None = None
    error: PoolError | None = None
    model: str | None = None
    """The name that was served, after splits and fallbacks."""
    target: Target | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    queue_s: float = 0
    wake_s: float = 0
    first_byte_at: float | None = None
    price: Price | None = None
    was_admitted: bool = False
    """A worker has said that the request got a slot. For a batch line it always says so."""

    @property
    def status(self) -> int:
        ending = self.answer or self.error
        return ending.status if ending else CLIENT_LEFT
