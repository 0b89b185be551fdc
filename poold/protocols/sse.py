"""Server-sent events: where they end, and where their data is."""

import json
import re
from typing import Any

import msgspec

CONTENT_TYPE = b"text/event-stream"
DONE = b"data: [DONE]\n\n"

_EVENT = re.compile(rb".*?\n(?:\r?\n)+", re.DOTALL)


class Framer:
    """Holds back the bytes of an event until it is whole."""

    __slots__ = ("_partial",)

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The events that are now whole."""
        partial = self._partial
        if not partial:
            # Most pieces are one event of one line, or of a name's line and another.
            rest = data.partition(b"\n")[2]
            if rest == b"\n" or (rest.startswith(b"data:") and rest.partition(b"\n")[2] == b"\n"):
                return [data]
            if data.endswith(b"\n\n"):
                return _split(data)
        # Only new bytes are searched, so that a huge event costs no more than its size.
        searched = max(len(partial) - 2, 0)
        partial += data
        ends = (at + len(mark) for mark in (b"\n\n", b"\n\r\n") if (at := partial.rfind(mark, searched)) >= 0)
        end = max(ends, default=0)
        events = _split(bytes(partial[:end])) if end else []
        del partial[:end]
        return events

    def rest(self) -> bytes:
        """What is left at the end of the stream."""
        return bytes(self._partial)


def _split(events: bytes) -> list[bytes]:
    """A stray line break stays with an event beside it, so that no byte is lost."""
    if b"\r" in events:
        return _EVENT.findall(events)
    return [each + b"\n\n" for each in events[:-2].split(b"\n\n")]


def data_of(event: bytes) -> bytes:
    """It may have white space around it, and is empty for a comment."""
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")])


def event_of(value: object) -> bytes:
    return b"data: %b\n\n" % json_of(value)


def named_event(event: dict[str, Any]) -> bytes:
    """Its name is its `type`, escaped so that it stays on one line."""
    return b"event: %b\n%b" % (json_of(str(event.get("type")))[1:-1], event_of(event))


def json_of(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeError:
        # An engine has sent half of a character, which only an escape can hold.
        return json.dumps(value).encode()
