"""The Protocol seam: all that poold knows about one API."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from poold.domain.endpoints import Endpoint
from poold.domain.errors import crash_in, invalid
from poold.domain.inference import Event, Part, UpstreamFailed, Usage
from poold.engines.overflow import Overflow
from poold.engines.rules import EngineRules
from poold.protocols import sse
from poold.protocols.counting import generated_in, tokens_in
from poold.protocols.decoding import object_in
from poold.util.text import encodable

Json = dict[str, Any]


class Fields(msgspec.Struct, gc=False):
    """The members of a request that poold reads. A `Raw` is a view into the body, so a prompt is never decoded.

    The others have the type `Any`, since it is for the engine to refuse a wrong one.
    """

    model: str | None = None
    stream: Any = None
    user: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    def check(self) -> None:
        """Raise `PoolError` for a request that poold cannot serve."""

    def prompt_parts(self) -> tuple[msgspec.Raw, ...]:
        """In the order in which the engine reads them."""
        return ()

    def output_limits(self) -> Json:
        """Every member that can limit the output, by its name. The first that is given holds."""
        return {}

    def choices(self) -> int:
        """For each prompt."""
        return 1

    def replies(self) -> int:
        """For all prompts together. It may be too high."""
        return self.choices()


class Envelope(msgspec.Struct, gc=False):
    """The members by which an event of any API reports an error."""

    type: Any = None
    error: Any = None


class Sent(NamedTuple):
    """What the client of a broken stream has got. It ends with the first event, or with text or reasoning."""

    events: Sequence[Event]
    """Runs of text or of reasoning are joined in events without data. The last of them follows, without its text."""
    deltas: Counter[Part]
    """How many events there were with each part."""

    def decoded(self) -> Iterator[tuple[Event, Json]]:
        return ((each, object_in(sse.data_of(each.data))) for each in self.events)


class Unsound(Exception):
    """A stream cannot be continued without a guess. The message gives the reason, as a clause."""


class Continuation(ABC):
    """The rest of a broken stream."""

    endpoint: Endpoint
    """Where to ask for it."""
    has_output: bool
    """An engine has generated a part of the reply, so it is not the prompt that makes engines fail."""

    @abstractmethod
    async def request(self, measure: Callable[[Json], Awaitable[Usage | None]]) -> Json | None:
        """What to ask for, or None if nothing is left to generate. `measure` sends a request that is not streamed."""

    @abstractmethod
    def splice(self, event: Event) -> list[bytes]:
        """The events that the client gets for one of the new stream. Raises `Unsound`."""

    @abstractmethod
    def ending(self) -> list[bytes]:
        """The events that stand for the new stream if there is none."""


class ApiProtocol(ABC):
    endpoints: ClassVar[tuple[Endpoint, ...]]
    """Never list a path that can change an engine's state, since every client with a key can call it."""
    fields: ClassVar[type[Fields]] = Fields
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    """An event that every client skips."""
    usage_members: ClassVar[tuple[str, ...]] = ("usage",)
    """The only members of a reply that `usage_of` needs."""
    output_member: ClassVar[str] = "choices"
    """The member of a reply that holds what was generated."""
    fits_by_default: ClassVar[bool] = False
    """The value of `fit_max_tokens` for a model that does not set it."""
    rewords_by_default: ClassVar[bool] = False
    """Such a model's refusal of a prompt that is too long goes through `too_long`."""

    @abstractmethod
    def read_event(self, event: bytes) -> Event:
        """It must take any bytes."""

    @abstractmethod
    def usage_of(self, reply: bytes) -> Usage | None:
        """For a reply that is not streamed."""

    def whole_usage(self, reply: bytes, fields: Fields) -> Usage | None:
        """The same, with an estimate for what its server is known to leave out."""
        return self.usage_of(reply)

    def estimate_output(self, reply: bytes) -> int:
        """For such a reply that reports no usage."""
        return tokens_in(generated_in(object_in(reply).get(self.output_member)))

    @abstractmethod
    def error_events(self, reply: Json) -> bytes:
        """The events that end a stream with an error, such that the official clients raise. See `PoolError.as_json`."""

    def error_body(self, reply: Json) -> Json:
        """The same for a reply that has not begun."""
        return reply

    def refusal_events(self, status: int, body: bytes) -> bytes:
        """The same for an engine's unstreamed reply. Its own words are kept, since clients act on some of them."""
        match object_in(body):
            case {"error": {"message": _} as error}:
                return self.error_events({"error": error})
        said = body[:1000].decode(errors="replace")
        return self.error_events(invalid(f"The engine answered {status}: {said}").as_json())

    def too_long(self, refusal: bytes, overflow: Overflow) -> bytes:
        """An engine's refusal, with the words or the code at which this API's agents shorten their history."""
        reply = object_in(refusal)
        error = self._error_for_overflow(reply.get("error", reply), overflow)
        return json.dumps(self.error_body(reply | {"error": error}), separators=(",", ":")).encode()

    def _error_for_overflow(self, error: Json, overflow: Overflow) -> Json:
        return error | {"code": "context_length_exceeded"}

    def key_headers(self, key: bytes) -> bytes:
        """The header lines that present a key to a remote service."""
        return b"Authorization: Bearer %b\r\n" % key

    def ask_for_usage(self, endpoint: Endpoint, fields: Fields) -> Json:
        """The members to set in a request whose stream would report no usage."""
        return {}

    def without_usage(self, finish: bytes, usage: bytes) -> bytes:
        """The event that finished a choice, as it would have been had the usage event after it not been asked for."""
        return finish

    def can_continue(self, endpoint: Endpoint) -> bool:
        """Whether `continuation` may succeed, so that it is worth keeping a stream's text."""
        return False

    def continuation(self, endpoint: Endpoint, request: Json, sent: Sent, rules: type[EngineRules]) -> Continuation:
        raise Unsound("its API has no way to continue")


def error_event(event: bytes) -> Event:
    """For an event whose `Envelope` reports an error. One that blames the request is the stream's proper end."""
    value = object_in(sse.data_of(event) or event)
    error = value.get("error") or value
    code = error.get("code") if isinstance(error, dict) else None
    if isinstance(code, int) and 400 <= code < 500:
        return Event(event, is_last=True)
    failure = UpstreamFailed(_message_of(error))
    failure.crash = crash_in(value)
    return Event(event, failure=failure)


def other_event(event: bytes) -> Event:
    """For an event of no known shape. Servers end streams of every API with `[DONE]`."""
    return Event(event, is_last=sse.data_of(event).strip() == b"[DONE]")


def message_in(reply: bytes) -> str:
    """The words of an error, in the shape of any API or of none."""
    value = object_in(reply)
    return _message_of(value.get("error", value)) if value else reply[:500].decode(errors="replace")


def _message_of(error: object) -> str:
    message = str(error.get("message", error) if isinstance(error, dict) else error)
    return encodable(message[:1000])
