"""One attempt at a call: from a worker to an engine, or from a router to a worker.

The sink gets only whole events of a healthy stream. Every failure of the other side becomes `UpstreamFailed`, so that
the caller can continue the reply on another instance.
"""

import asyncio
import math
import re
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from poold.domain.admission import out_of_memory
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, Sink, Source, UpstreamFailed
from poold.net.client.upstream import Destination
from poold.net.headers import OWN_ERROR_HEADER, SLOT_HEADER
from poold.protocols import sse
from poold.protocols.base import message_in
from poold.protocols.decoding import object_in
from poold.protocols.registry import protocol_at
from poold.util.units import MIB

_OWN_ERROR = OWN_ERROR_HEADER.lower().encode()
_SLOT = SLOT_HEADER.lower().encode()
_PASSED_BACK = re.compile(
    rb"content-(disposition|encoding|language|range)|accept-ranges|cache-control|etag|last-modified|location|allow"
    rb"|x-(?!poold-|request-id|ratelimit-|accel-|content-type-options)[\w-]+"
)
_ABOUT_THE_KEY = (401, 402, 403, 407, 429)
_JOIN_BELOW = 64 * 1024
_LARGEST_HELD = MIB
_LONGEST_RETRY_S = 86_400


async def relay(
    upstream: Destination, call: Call, sink: Sink, prefix: bytes = b"", headers: bytes = b"", line: bytes = b""
) -> Answer:
    """`line` is the method and the target, if they are not the call's own."""
    if not line:
        line = " ".join(call.line).encode() if call.line else b"POST %b%b" % (prefix, call.endpoint.path.encode())
    head = b"%b HTTP/1.1\r\nHost: %b\r\nContent-Length: %d\r\n%b%b\r\n" % (
        line,
        upstream.host_header,
        len(call.body),
        call.headers,
        headers,
    )
    attempt, ticket = _Attempt(head, call, sink, upstream.is_peer), call.ticket
    if ticket:
        ticket.relaying = attempt
    try:
        await upstream.send(attempt)
    except _Bodiless:
        pass
    except UpstreamFailed:
        if not attempt.stream_ended:
            raise
    finally:
        if attempt.valve:
            attempt.valve.connection = None
        if ticket:
            ticket.relaying = None
    return attempt.answer(upstream.name)


class _Bodiless(Exception):
    """Ends an exchange at the reply's head. The parser does not know that a reply to HEAD has no body."""


class _Valve:
    """The `Source` that a sink gets. It does nothing after the attempt, when the connection may serve another call."""

    def __init__(self, connection: Source) -> None:
        self.connection: Source | None = connection

    def pause(self) -> None:
        if self.connection:
            self.connection.pause()

    def resume(self) -> None:
        if self.connection:
            self.connection.resume()


class _Attempt:
    # The defaults are class attributes, so that a request pays only for those that it changes.
    is_queued = stream_ended = False
    valve: _Valve | None = None
    """Set once the reply goes to the sink."""
    _transport: asyncio.Transport | None = None
    _status = 0
    _body_bytes = 0

    def __init__(self, head: bytes, call: Call, sink: Sink, is_peer: bool) -> None:
        self._head = head
        self._call = call
        self._sink = sink
        self._is_peer = is_peer
        self._headers: dict[bytes, bytes]
        self._source: Source
        self._body: list[bytes] = []
        self._framer: sse.Framer | None = None
        self._first_at = 0.0

    def drop_body(self) -> None:
        self._call.drop_body()

    @property
    def is_sent(self) -> bool:
        return self._transport is not None and not self._transport.get_write_buffer_size()

    def write_to(self, transport: asyncio.Transport) -> None:
        call, self._transport = self._call, transport
        if call.ticket and call.ticket.dropped:
            raise out_of_memory()
        if len(call.body) < _JOIN_BELOW:
            transport.write(self._head + call.body)
        else:
            transport.writelines((self._head, call.body))

    def on_head(self, status: int, headers: dict[bytes, bytes], source: Source) -> None:
        if not self._is_peer:
            headers = {name: value for name, value in headers.items() if name not in (_OWN_ERROR, _SLOT)}
        if status < 200:
            if (slot := headers.get(_SLOT)) == b"queued":
                self.is_queued = True
                self._sink.queued()
            elif slot:
                self.is_queued = False
                self._sink.admitted(*map(float, slot.split()[:2]))
            return
        self._status, self._headers, self._source = status, headers, source
        call, kind = self._call, headers.get(b"content-type", b"")
        if call.line:
            # A service's refusal of poold's key must not reach the client as it is.
            if self._sink.takes_body and _OWN_ERROR not in headers and (self._is_peer or status not in _ABOUT_THE_KEY):
                self._pass_through()
        elif status == 200 and kind.startswith(sse.CONTENT_TYPE):
            self._framer, self.valve = sse.Framer(), _Valve(source)
            self._read_event = protocol_at(call.endpoint.path).read_event
            self._sink.attach(self.valve)
        elif call.endpoint.open_ended and status == 200 and self._sink.takes_body and b"json" not in kind:
            self._pass_through()

    def _pass_through(self) -> None:
        line, length = self._call.line, self._headers.get(b"content-length")
        is_bodiless = (line and line.method == "HEAD") or self._status in (204, 304)
        kept = b"".join(b"%b: %b\r\n" % each for each in self._headers.items() if _PASSED_BACK.fullmatch(each[0]))
        # The page of a model's server must not act with the dashboard's rights.
        kept += b"Content-Security-Policy: sandbox\r\nX-Content-Type-Options: nosniff\r\n" if line else b""
        self.valve, self._first_at = _Valve(self._source), self._first_at or time.monotonic()
        size = 0 if is_bodiless else int(length) if length else None
        self._sink.begin_body(self._status, self._content_type, size, self.valve, kept)
        if is_bodiless:
            raise _Bodiless

    def on_data(self, data: bytes) -> None:
        if not self._first_at:
            self._first_at = time.monotonic()
        if self._framer is None:
            self._take_body(data)
            return
        events = list(map(self._read_event, self._framer.feed(data)))
        for event in events:
            if event.failure:
                if sound := events[: events.index(event)]:
                    self._sink.write(sound)
                raise event.failure
            if event.is_last:
                self.stream_ended = True
        if events:
            self._sink.write(events)

    def _take_body(self, data: bytes) -> None:
        if self.valve:
            self._sink.write_body(data)
            return
        self._body.append(data)
        self._body_bytes += len(data)
        if self._body_bytes <= _LARGEST_HELD:
            return
        if self._is_failure:
            # Only the beginning of an error is used.
            self._body.pop()
        elif self._sink.takes_body:
            self._pass_through()
            self._sink.write_body(b"".join(self._body))
            self._body.clear()

    @property
    def _is_failure(self) -> bool:
        return self._status >= 500 and self._status != 501

    @property
    def _content_type(self) -> bytes:
        return self._headers.get(b"content-type", b"application/json")

    def answer(self, name: str) -> Answer:
        content_type = self._content_type
        if self._framer is not None:
            if self._call.trusts_end or self._call.endpoint.open_ended:
                if rest := self._framer.rest():
                    self._sink.write([self._read_event(rest)])
            elif not self.stream_ended:
                raise UpstreamFailed(f"The stream from {name} stopped before its last event.")
        if self.valve:
            return Answer(self._status, content_type, None, self._first_at)
        body = b"".join(self._body)
        if self._status >= 400:
            if _OWN_ERROR in self._headers:
                refusal = PoolError.from_json(object_in(body), Code.WORKER_UNAVAILABLE)
                refusal.retry_after_s = self._retry_after_s
                raise refusal
            if self._is_failure:
                raise UpstreamFailed(f"The engine answered {self._status}: {message_in(body)}")
        return Answer(
            self._status,
            content_type,
            body,
            self._first_at or time.monotonic(),
            self._retry_after_s if self._status >= 400 else 1,
        )

    @property
    def _retry_after_s(self) -> int:
        text = self._headers.get(b"retry-after", b"").decode(errors="replace")
        with suppress(ValueError, OverflowError):
            seconds = mktime_tz(date) - time.time() if (date := parsedate_tz(text)) else float(text)
            return min(max(math.ceil(seconds), 0), _LONGEST_RETRY_S)
        return 1
