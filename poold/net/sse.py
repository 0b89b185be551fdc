"""Server-sent events: where they end, what they hold, and how each API reports an error in one."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from poold.domain.endpoints import Dialect
from poold.domain.errors import PoolError, invalid

DONE = b"data: [DONE]\n\n"

_BOUNDARY = re.compile(rb"\n\r?\n")
_LAST_EVENT = re.compile(
    rb'^data: ?\[DONE\]|"type": ?"(message_stop|response\.(completed|incomplete|failed))"', re.MULTILINE
)


class Framer:
    """Holds back the bytes of an event until it is whole."""

    __slots__ = ("_partial",)

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        partial = self._partial
        if not partial and data[-2:] == b"\n\n":
            return data
        # Only new bytes are searched, so that a huge event costs no more than its size.
        searched = max(len(partial) - 2, 0)
        partial += data
        ends = (at + len(mark) for mark in (b"\n\n", b"\n\r\n") if (at := partial.rfind(mark, searched)) >= 0)
        end = max(ends, default=0)
        whole = bytes(partial[:end])
        del partial[:end]
        return whole

    def rest(self) -> bytes:
        """What is left at the end of the stream."""
        return bytes(self._partial)


def split(events: bytes) -> Iterator[bytes]:
    start = 0
    for boundary in _BOUNDARY.finditer(events):
        yield events[start : boundary.end()]
        start = boundary.end()
    if start < len(events):
        yield events[start:]


def payload(event: bytes) -> dict[str, Any]:
    """The event's JSON object. It is empty for [DONE], a comment, or anything else."""
    data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
    try:
        value = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def event_of(value: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def ends_stream(events: bytes) -> bool:
    return _LAST_EVENT.search(events) is not None


def keep_alive(dialect: Dialect) -> bytes:
    """An event that every client of this API skips."""
    return b'event: ping\ndata: {"type": "ping"}\n\n' if dialect is Dialect.ANTHROPIC else b": keep-alive\n\n"


def error_events(error: PoolError, dialect: Dialect) -> bytes:
    """The events that end a stream with `error`, such that each official client raises."""
    return _error_events(error.as_json(), dialect)


def refusal_events(status: int, body: bytes, dialect: Dialect) -> bytes:
    """The same for an engine's unstreamed reply. Its own words are kept, since clients act on some of them."""
    with suppress(ValueError, RecursionError):
        match msgspec.json.decode(body):
            case {"error": {"message": _} as error}:
                return _error_events({"error": error}, dialect)
    return error_events(invalid(f"The engine answered {status}: {body[:1000].decode(errors='replace')}"), dialect)


def _error_events(shape: dict[str, Any], dialect: Dialect) -> bytes:
    if dialect is Dialect.OPENAI:
        return event_of(shape) + DONE
    if dialect is Dialect.RESPONSES:
        shape |= {name: shape["error"].get(name) for name in ("code", "message", "param")} | {"sequence_number": 0}
    return b"event: error\n" + event_of({"type": "error"} | shape)
