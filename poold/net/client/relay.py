"""One attempt at a call: from a worker to an engine, or from a router to a worker.

The sink gets only whole events of a healthy stream. Every failure of the other side becomes `UpstreamFailed`, so that
the caller can continue the reply on another instance.
"""

import time
from typing import Any

import msgspec

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, Sink, Source, UpstreamFailed
from poold.net import sse
from poold.net.client.upstream import Upstream
from poold.net.headers import OWN_ERROR_HEADER, SLOT_HEADER

_OWN_ERROR = OWN_ERROR_HEADER.lower().encode()
_SLOT = SLOT_HEADER.lower().encode()


async def relay(upstream: Upstream, call: Call, sink: Sink, prefix: bytes = b"", headers: bytes = b"") -> Answer:
    head = b"POST %b%b HTTP/1.1\r\nHost: %b\r\nContent-Length: %d\r\n%b%b\r\n" % (
        prefix,
        call.endpoint.path.encode(),
        upstream.host_header,
        len(call.body),
        call.headers,
        headers,
    )
    attempt = _Attempt(sink)
    try:
        await upstream.exchange(head, call.body, attempt)
    except UpstreamFailed:
        if not attempt.stream_ended:
            raise
    return attempt.answer(upstream.name)


class _Attempt:
    __slots__ = ("_body", "_first_at", "_framer", "_headers", "_last", "_refused", "_sink", "_status")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._status = 0
        self._headers: dict[bytes, bytes]
        self._framer: sse.Framer | None = None
        self._body: list[bytes] = []
        self._last = b""
        self._refused = False
        self._first_at = 0.0

    @property
    def stream_ended(self) -> bool:
        return self._refused or sse.ends_stream(self._last)

    def on_head(self, status: int, headers: dict[bytes, bytes], source: Source) -> None:
        if status < 200:
            if (slot := headers.get(_SLOT)) == b"queued":
                self._sink.queued()
            elif slot:
                self._sink.admitted(*map(float, slot.split()[:2]))
            return
        self._status, self._headers = status, headers
        if status == 200 and headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            self._framer = sse.Framer()
            self._sink.attach(source)

    def on_data(self, data: bytes) -> None:
        if not self._first_at:
            self._first_at = time.monotonic()
        if self._framer is None:
            self._body.append(data)
        elif events := self._framer.feed(data):
            # Inside a JSON string these quotes would be escaped, so ordinary tokens never match and are not parsed.
            # `find` is twice as fast as `in`, which first tries its operand as a number.
            if events.find(b'"error"') >= 0 or events.find(b'"abort"') >= 0:
                self._write_until_failure(events)
            else:
                self._last = events
                self._sink.write(events)

    def _write_until_failure(self, events: bytes) -> None:
        for event in sse.split(events):
            value = sse.payload(event)
            error = value.get("error") or (value if value.get("type") == "error" else None)
            if error and _blames_the_request(error):
                self._refused = True
            elif error:
                raise UpstreamFailed(_message_of(error))
            elif _aborted(value):
                raise UpstreamFailed("The engine aborted the request.")
            self._last = event
            self._sink.write(event)

    def answer(self, name: str) -> Answer:
        content_type = self._headers.get(b"content-type", b"application/json")
        if self._framer is not None:
            if not self.stream_ended:
                raise UpstreamFailed(f"The stream from {name} stopped before its last event.")
            return Answer(200, content_type, None, self._first_at)
        body = b"".join(self._body)
        if self._status >= 400:
            if _OWN_ERROR in self._headers:
                raise PoolError.from_json(_decoded(body), Code.WORKER_UNAVAILABLE)
            if self._status >= 500 and self._status != 501:
                reply = _decoded(body)
                error = reply.get("error", reply) if isinstance(reply, dict) else reply
                raise UpstreamFailed(f"The engine answered {self._status}: {_message_of(error)}")
        return Answer(self._status, content_type, body, self._first_at or time.monotonic())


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
