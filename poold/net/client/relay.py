"""One attempt at a call: from a worker to an engine, or from a router to a worker.

The sink gets only whole events of a healthy stream. Every failure of the other side becomes `UpstreamFailed`, so that
the caller can continue the reply on another instance.
"""

import asyncio
import re
import time
from typing import Any

import msgspec

from poold.domain.admission import out_of_memory
from poold.domain.errors import Code, PoolError, crash_in
from poold.domain.inference import Answer, BodySink, Call, Sink, Source, UpstreamFailed
from poold.net import sse
from poold.net.client.upstream import Upstream
from poold.net.headers import OWN_ERROR_HEADER, SLOT_HEADER
from poold.util.units import MIB

_OWN_ERROR = OWN_ERROR_HEADER.lower().encode()
_SLOT = SLOT_HEADER.lower().encode()
_PASSED_BACK = re.compile(
    rb"content-(disposition|encoding|language|range)|accept-ranges|cache-control|etag|last-modified|location|allow"
    rb"|x-(?!poold-|request-id|ratelimit-|accel-|content-type-options)[\w-]+"
)
_ABOUT_THE_KEY = (401, 402, 403, 407, 429)
_UNFINISHED = b'"finish_reason":null'
_JOIN_BELOW = 64 * 1024
_LARGEST_HELD = MIB


async def relay(
    upstream: Upstream, call: Call, sink: Sink, prefix: bytes = b"", headers: bytes = b"", line: bytes = b""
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
    attempt, ticket = _Attempt(head, call, sink), call.ticket
    if not upstream.is_peer:
        attempt.is_foreign = True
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
        if ticket:
            ticket.relaying = None
    return attempt.answer(upstream.name)


class _Bodiless(Exception):
    """Ends an exchange at the reply's head. The parser does not know that a reply to HEAD has no body."""


class _Attempt:
    # The defaults are class attributes, so that a request pays only for those that it changes.
    is_queued = is_foreign = False
    _transport: asyncio.Transport | None = None
    _status = 0
    _framer: sse.Framer | None = None
    _body_bytes = 0
    _body_sink: BodySink | None = None
    """Set once the body has proved too large to hold."""
    _last = b""
    _refused = False
    _first_at = 0.0

    def __init__(self, head: bytes, call: Call, sink: Sink) -> None:
        self._head = head
        self._call = call
        self._sink = sink
        self._headers: dict[bytes, bytes]
        self._source: Source
        self._body: list[bytes] = []
        self._token_ending: bytes | tuple[()] = ()
        """How this stream's events end if they hold a token and nothing else. Nothing ends with the empty tuple."""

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

    @property
    def stream_ended(self) -> bool:
        return self._refused or sse.ends_stream(self._last)

    def on_head(self, status: int, headers: dict[bytes, bytes], source: Source) -> None:
        if self.is_foreign:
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
            if call.body_sink and _OWN_ERROR not in headers and not (self.is_foreign and status in _ABOUT_THE_KEY):
                self._pass_through(call.body_sink)
        elif status == 200 and kind.startswith(b"text/event-stream"):
            self._framer = sse.Framer()
            self._write_token = getattr(self._sink, "write_token", self._sink.write)
            self._sink.attach(source)
        elif call.endpoint.open_ended and status == 200 and call.body_sink and b"json" not in kind:
            self._pass_through(call.body_sink)

    def _pass_through(self, sink: BodySink) -> None:
        line, length = self._call.line, self._headers.get(b"content-length")
        is_bodiless = (line and line.method == "HEAD") or self._status in (204, 304)
        kept = b"".join(b"%b: %b\r\n" % each for each in self._headers.items() if _PASSED_BACK.fullmatch(each[0]))
        # The page of a model's server must not act with the dashboard's rights.
        kept += b"Content-Security-Policy: sandbox\r\nX-Content-Type-Options: nosniff\r\n" if line else b""
        sink.begin_body(
            self._status, self._content_type, 0 if is_bodiless else int(length) if length else None, self._source, kept
        )
        self._body_sink, self._first_at = sink, self._first_at or time.monotonic()
        if is_bodiless:
            raise _Bodiless

    def on_data(self, data: bytes) -> None:
        if data.endswith(self._token_ending) and data.find(b"\n") == len(data) - 2:
            self._write_token(data)
            return
        if not self._first_at:
            self._first_at = time.monotonic()
        if self._framer is None:
            self._take_body(data)
            return
        self._token_ending = ()
        if events := self._framer.feed(data):
            # Inside a JSON string these quotes would be escaped, so ordinary tokens never match and are not parsed.
            # `find` is twice as fast as `in`, which first tries its operand as a number.
            if events.find(b'"error"') >= 0 or events.find(b'"abort"') >= 0:
                self._write_until_failure(events)
                return
            self._last = events
            self._sink.write(events)
            # The framer returns the same object only if it holds nothing back.
            if events is data:
                self._token_ending = _token_ending_of(events)

    def _take_body(self, data: bytes) -> None:
        if self._body_sink:
            self._body_sink.write_body(data)
            return
        self._body.append(data)
        self._body_bytes += len(data)
        if self._body_bytes <= _LARGEST_HELD:
            return
        if self._is_failure:
            # Only the beginning of an error is used.
            self._body.pop()
        elif sink := self._call.body_sink:
            self._pass_through(sink)
            sink.write_body(b"".join(self._body))
            self._body.clear()

    @property
    def _is_failure(self) -> bool:
        return self._status >= 500 and self._status != 501

    @property
    def _content_type(self) -> bytes:
        return self._headers.get(b"content-type", b"application/json")

    def _write_until_failure(self, events: bytes) -> None:
        for event in sse.split(events):
            value = sse.payload(event)
            error = value.get("error") or (value if value.get("type") == "error" else None)
            if error and _blames_the_request(error):
                self._refused = True
            elif error:
                failure = UpstreamFailed(_message_of(error))
                failure.crash = crash_in(value)
                raise failure
            elif _aborted(value):
                raise UpstreamFailed("The engine aborted the request.")
            self._last = event
            self._sink.write(event)

    def answer(self, name: str) -> Answer:
        content_type = self._content_type
        if self._body_sink:
            return Answer(self._status, content_type, None, self._first_at)
        if self._framer is not None:
            if self._call.trusts_end or self._call.endpoint.open_ended:
                if rest := self._framer.rest():
                    self._sink.write(rest)
            elif not self.stream_ended:
                raise UpstreamFailed(f"The stream from {name} stopped before its last event.")
            return Answer(200, content_type, None, self._first_at)
        body = b"".join(self._body)
        if self._status >= 400:
            if _OWN_ERROR in self._headers:
                refusal = PoolError.from_json(_decoded(body), Code.WORKER_UNAVAILABLE)
                refusal.retry_after_s = self._retry_after_s
                raise refusal
            if self._is_failure:
                reply = _decoded(body)
                error = reply.get("error", reply) if isinstance(reply, dict) else reply
                raise UpstreamFailed(f"The engine answered {self._status}: {_message_of(error)}")
        return Answer(
            self._status,
            content_type,
            body,
            self._first_at or time.monotonic(),
            self._retry_after_s if self._status >= 400 else 1,
        )

    @property
    def _retry_after_s(self) -> int:
        seconds = self._headers.get(b"retry-after", b"")
        return int(seconds) if seconds.isdigit() and len(seconds) < 7 else 1


def _token_ending_of(events: bytes) -> bytes | tuple[()]:
    at = events.rfind(_UNFINISHED)
    is_plain = at >= 0 and events.find(b"\n", at) == len(events) - 2 and events.find(b'_tokens"') < 0
    return events[at:] if is_plain else ()


def _decoded(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return body[:500].decode(errors="replace")


def _blames_the_request(error: Any) -> bool:
    code = error.get("code") if isinstance(error, dict) else None
    return isinstance(code, int) and 400 <= code < 500


def _message_of(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:1000]


def _aborted(value: dict[str, Any]) -> bool:
    choices = value.get("choices")
    return isinstance(choices, list) and any(
        isinstance(choice, dict) and choice.get("finish_reason") == "abort" for choice in choices
    )
