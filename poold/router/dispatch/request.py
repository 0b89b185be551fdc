"""The Request seam: what the pipeline takes, and what it returns. None of it depends on a transport.

These are msgspec structs, since each request makes several, and they are the cheapest frozen values.
"""

import math
from collections.abc import Mapping

import msgspec
from attrs import define

from poold.domain.access import Charge, KeySpec
from poold.domain.admission import Ticket
from poold.domain.endpoints import Endpoint
from poold.domain.errors import CLIENT_LEFT, PoolError
from poold.domain.inference import Answer, RequestLine, Sink
from poold.domain.splits import Split
from poold.protocols.base import ApiProtocol, Continuation
from poold.protocols.decoding import count_in
from poold.protocols.registry import protocol_at
from poold.router.admission.body import Body, Edits
from poold.util.cancel_scope import CancelScope
from poold.wire.routes import Route, Target

BATCH_CLIENT = "batch"
"""The `client` of a batch line."""
_LARGEST_COUNT = 1 << 30


@define(eq=False)
class Crash:
    id: str
    alias: str
    target: Target
    message: str
    at: float
    explained: bool = False
    """A culprit has been found, so the other requests are not suspected of it."""


class Failures(msgspec.Struct, frozen=True):
    """The attempts of one request that failed while they had a slot, so that the request may be the cause."""

    crashes: tuple[Crash, ...] = ()
    others: int = 0
    """The failures that no worker has reported as a crash, such as an engine's 500 or the death of a host."""


class Background(msgspec.Struct, frozen=True):
    """Marks work that takes only the capacity which nobody else wants, and that its caller can send again later.

    So it gets one attempt, and no fallback. Where a client's request would be tried again, it is postponed.
    """

    instance: str
    quiet_s: float
    failures: Failures = Failures()
    """From the outcome of its last try."""


class RequestHead(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of a request before its body is read."""

    id: str
    endpoint: Endpoint
    key: KeySpec | None
    client: str | None = None
    began: float
    """On the event loop's clock, like every time in the pipeline."""


class Request(RequestHead, frozen=True, kw_only=True):
    key: KeySpec
    body: Body
    headers: bytes = b"Content-Type: application/json\r\n"
    """The header lines for the engine."""
    session: str | None = None
    """Requests of one session go to the same model of a split, and to the same replica."""
    line: RequestLine | None = None
    """Set for a request to one of the paths that its model lists."""
    background: Background | None = None
    ticket: Ticket | None = None
    """Counts the request against the daemon's limits, and may make it drop its body."""

    # The stages set the rest, in this order, each in a copy for the stages below it.
    last_instance: str = ""
    """It has served the previous turn. It is chosen again, unless another can answer sooner."""
    model: str = ""
    """The name to serve: that of a model or of an adapter."""
    route: Route = Route(alias="")
    split: Split | None = None
    """The split that the client asked for."""
    has_fallback: bool = False
    """Another model can serve instead, so the request waits for no instance to come back."""
    is_spilled: bool = False
    """It has left its own model only because that was busy."""
    patience_s: float = math.inf
    """It waits for a slot for at most this long, or for `queue_timeout_s`."""
    edits: Edits | None = None
    continuation: Continuation | None = None
    failed_at: Mapping[str, PoolError] | None = None
    """The instances to pass over, with their errors."""
    target: Target | None = None

    @property
    def protocol(self) -> ApiProtocol:
        return protocol_at(self.line.target.partition("?")[0] if self.line else self.endpoint.path)

    @property
    def has_body(self) -> bool:
        """Otherwise it cannot be sent again."""
        return self.ticket is None or not self.ticket.dropped

    @property
    def most_completion_tokens(self) -> int | None:
        """None if the request states no limit."""
        if not self.endpoint.generates:
            return 0
        fields = self.body.fields
        for given in fields.output_limits().values():
            if given and (limit := count_in(given)):
                return min(limit * fields.replies(), _LARGEST_COUNT)
        return None


class ReplyWriter(Sink):
    """The caller's end of a request. This base class discards everything, which suits one that does not stream."""

    fell_behind = False
    """The writer has had to pause its source."""

    def __init__(self) -> None:
        self.scope: CancelScope[PoolError] = CancelScope()
        """Cancel it to make the request fail with an error."""

    def set_limits(self, headers: bytes) -> None:
        """Take the state of the key's limits, as header lines."""

    def set_target(self, target: Target) -> None:
        """The request is about to be sent to this instance."""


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
    failures: Failures = Failures()
    is_postponed: bool = False
    """Background work is to be sent again. Its `charge` is only for an attempt that was lost."""
    charge: Charge | None = None
    """For background work, whose caller stores it together with the result, so that a kill cannot count it twice."""
    cached_tokens: int = 0
    """A part of `prompt_tokens`."""

    @property
    def status(self) -> int:
        ending = self.answer or self.error
        return ending.status if ending else CLIENT_LEFT
