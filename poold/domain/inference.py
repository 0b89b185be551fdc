"""One inference request on its way from a router, through a worker, to an engine."""

from typing import NamedTuple, Protocol

from attrs import define

from poold.domain.admission import Ticket
from poold.domain.endpoints import Endpoint
from poold.domain.errors import Code, PoolError


class BodySink(Protocol):
    """Takes a reply that is passed on as it comes, but not as events. Its methods are called from I/O callbacks."""

    def begin_body(
        self, status: int, content_type: bytes, length: int | None, source: "Source", headers: bytes = b""
    ) -> None: ...

    def write_body(self, data: bytes) -> None: ...


class RequestLine(NamedTuple):
    method: str
    target: str
    """The path and the query, encoded."""


@define
class Call:
    endpoint: Endpoint
    body: bytes
    headers: bytes
    """The header lines that go on to the engine, each ending in CRLF."""
    key: str = ""
    priority: int = 0
    patience_s: float = 600
    """How long the call may still wait for a slot."""
    ticket: Ticket | None = None
    body_sink: BodySink | None = None
    """Without it, a reply of any size is returned whole."""
    metered: bool = False
    """If the call is cut short, its caller will ask the worker how many tokens it had generated."""
    line: RequestLine | None = None
    """In place of a POST to the endpoint's path."""
    trusts_end: bool = False
    """A stream is whole when its HTTP body is."""
    quiet_s: float | None = None
    """Set for a batch line, which may evict only the models that have been unused for this long."""

    def drop_body(self) -> None:
        self.body = b""


@define
class Answer:
    """An engine's reply. It has no body here if that went to a sink."""

    status: int
    content_type: bytes
    body: bytes | None
    first_byte_at: float
    retry_after_s: float = 1


class Source(Protocol):
    """Where a stream's events come from."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Sink(Protocol):
    """Where a stream's events go. Its methods are called from I/O callbacks and must not block.

    It may also have `write_token`, a cheaper `write` for one event that holds a token and nothing else.
    """

    def queued(self) -> None:
        """The request has to wait for a slot."""

    def admitted(self, queue_s: float, wake_s: float) -> None:
        """The request has its slot. `wake_s` is the part of `queue_s` during which the instance was not awake."""

    def attach(self, source: Source) -> None:
        """A stream begins."""

    def write(self, events: bytes, /) -> None:
        """Take one or more whole server-sent events."""


class Backend(Protocol):
    """A worker, as a router sees it."""

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        """Wait for the instance to be awake and have a slot, then relay the call to it."""


class NotDelivered(PoolError):
    """The request was not received, so it caused no failure and is safe to send elsewhere."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.WORKER_UNAVAILABLE, message)


class UpstreamFailed(PoolError):
    """The engine or the worker failed after it had received the request."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.ENGINE_FAILED, message)
