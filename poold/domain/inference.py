"""One inference request on its way from a router, through a worker, to an engine."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import msgspec

from poold.domain.admission import Ticket
from poold.domain.endpoints import Endpoint
from poold.domain.errors import Code, PoolError
from poold.util.json_members import HUGE, members_of


class RequestLine(NamedTuple):
    method: str
    target: str
    """The path and the query, encoded."""


class Call(msgspec.Struct):
    endpoint: Endpoint
    body: bytes
    headers: bytes
    """The header lines that go on to the engine, each ending in CRLF."""
    key: str = ""
    priority: int = 0
    patience_s: float = 600
    """How long the call may still wait for a slot."""
    ticket: Ticket | None = None
    metered: bool = False
    """If the call is cut short, its caller will ask the worker how many tokens it had generated."""
    line: RequestLine | None = None
    """In place of a POST to the endpoint's path."""
    trusts_end: bool = False
    """A stream is whole when its HTTP body is."""
    quiet_s: float | None = None
    """Set for a batch line, which may evict only the models that have been unused for this long."""
    make_way: Callable[[], None] = lambda: None
    """Sends the instance's batch lines back. It is for a client's call that has a slot, and must still wait."""
    _options: bytes | None = None

    def drop_body(self) -> None:
        self.body, self._options = b"", None

    async def options(self) -> bytes:
        """The body, without the long members of a huge one, so that decoding it does not hold up the event loop."""
        if len(self.body) <= HUGE:
            return self.body
        if self._options is None:
            try:
                members = await members_of(self.body)
            except ValueError:
                members = []
            self._options = msgspec.json.encode({name: msgspec.Raw(value) for name, _, value in members if value})
        return self._options


class Answer(msgspec.Struct, gc=False):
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


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int
    """0 in an event that counts only the output."""
    completion_tokens: int
    cached_tokens: int = 0
    """Those of the prompt's tokens that came from a cache."""
    is_of_one_choice: bool = False
    """llama.cpp counts each choice of a stream apart."""


Part = Literal["", "text", "reasoning", "call"]


class Event(msgspec.Struct, frozen=True, gc=False):
    """One event of a stream, with what its protocol has read in it."""

    data: bytes
    """As the client gets it. It is empty if the event is hidden from the client."""
    text: str = ""
    """What the model has generated in it."""
    part: Part = ""
    """"text" or "reasoning" if it does nothing but add `text` to that, and "call" if it has any of a tool call."""
    finishes: bool = False
    """It has the reason why a choice ends."""
    usage: Usage | None = None
    is_only_usage: bool = False
    is_last: bool = False
    failure: "UpstreamFailed | None" = None
    """The engine has failed, and not because of the request. No sink gets such an event."""


Message = str | bytes
SOCKET_GRACE_S = 5
"""A WebSocket is in use for this long after a message, and gets this long to finish when it has to make way."""


class SocketClosed(Exception):
    def __init__(self, code: int, reason: str = "") -> None:
        super().__init__(code, reason)
        self.code = code
        self.reason = reason


class MessageSocket(Protocol):
    """One end of a WebSocket. `receive` and `send` raise `SocketClosed` or `PoolError`."""

    protocol: str | None

    async def receive(self) -> Message: ...

    async def send(self, message: Message) -> None: ...

    async def close(self, ending: SocketClosed) -> None: ...


class Sink:
    """Takes what comes before a call's answer. This base class discards it all.

    The methods are called from I/O callbacks, and must not block.
    """

    takes_body = False
    """A large or binary reply goes to `write_body` as it comes. Otherwise the answer holds it whole."""

    def queued(self) -> None:
        """The request has to wait for a slot."""

    def admitted(self, queue_s: float, wake_s: float) -> None:
        """The request has its slot. `wake_s` is the part of `queue_s` during which the instance was not awake."""

    def attach(self, source: Source) -> None:
        """A stream begins. A sink that falls behind pauses `source`."""

    def write(self, events: Sequence[Event]) -> None:
        """Take the events that have arrived together."""

    def begin_body(self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes) -> None:
        pass

    def write_body(self, data: bytes) -> None:
        pass

    def upgraded(self, socket: MessageSocket) -> None:
        """A WebSocket has been opened. It outlives the call, and the sink must close it."""


class SinkWrapper(Sink):
    """Passes everything on. A subclass overrides what it wants to see or change."""

    def __init__(self, inner: Sink) -> None:
        self._inner = inner
        self.takes_body = inner.takes_body
        if type(self).write is SinkWrapper.write:
            # This saves every token a call.
            self.write = inner.write  # type: ignore[method-assign]

    def queued(self) -> None:
        self._inner.queued()

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self._inner.admitted(queue_s, wake_s)

    def attach(self, source: Source) -> None:
        self._inner.attach(source)

    def write(self, events: Sequence[Event]) -> None:
        self._inner.write(events)

    def begin_body(self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes) -> None:
        self._inner.begin_body(status, content_type, length, source, headers)

    def write_body(self, data: bytes) -> None:
        self._inner.write_body(data)

    def upgraded(self, socket: MessageSocket) -> None:
        self._inner.upgraded(socket)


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

    def __init__(self, message: str, *, in_doubt: bool = False) -> None:
        super().__init__(Code.ENGINE_FAILED, message, in_doubt=in_doubt)
