"""Anthropic's Messages API."""

from typing import Any

import msgspec
from msgspec import Raw

from poold.domain.endpoints import Endpoint
from poold.domain.inference import Event, Usage
from poold.engines.overflow import Overflow
from poold.protocols import sse
from poold.protocols.base import ApiProtocol, Count, Counts, Envelope, Fields, Json, error_event, other_event
from poold.protocols.decoding import decoder_for


class _Fields(Fields, gc=False):
    system: Raw = Raw()
    messages: Raw = Raw()
    max_tokens: Any = None

    def prompt_parts(self) -> tuple[Raw, ...]:
        return self.system, self.messages

    def output_limits(self) -> Json:
        return {"max_tokens": self.max_tokens}


class _Counts(Counts, gc=False):
    # input_tokens leaves these out.
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None

    def read(self) -> Usage | None:
        if self.input_tokens is None:
            # A stream may count its prompt only in its first event.
            return super().read() if self.output_tokens is None else Usage(0, self.output_tokens)
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return Usage(self.input_tokens + cached, self.output_tokens or 0)


class _Message(msgspec.Struct, gc=False):
    usage: _Counts | None = None


class _Event(Envelope, gc=False):
    message: _Message | None = None
    usage: _Counts | None = None


_decode_message, _decode_event = decoder_for(_Message), decoder_for(_Event)


class Anthropic(ApiProtocol):
    endpoints = (Endpoint("/v1/messages", generates=True), Endpoint("/v1/messages/count_tokens"))
    fields = _Fields
    keep_alive = b'event: ping\ndata: {"type": "ping"}\n\n'
    # The API requires a limit, so its clients send a high one.
    fits_by_default = rewords_by_default = True

    def read_event(self, event: bytes) -> Event:
        read = _decode_event(sse.data_of(event))
        if read.error or read.type == "error":
            return error_event(event)
        counts = read.message.usage if read.message else read.usage
        if read.type is None and counts is None:
            return other_event(event)
        return Event(event, usage=counts.read() if counts else None, is_last=read.type == "message_stop")

    def usage_of(self, reply: bytes) -> Usage | None:
        counts = _decode_message(reply).usage
        return counts.read() if counts else None

    def error_events(self, reply: Json) -> bytes:
        return b"event: error\n" + sse.event_of(self.error_body(reply))

    def error_body(self, reply: Json) -> Json:
        return {"type": "error"} | {name: value for name, value in reply.items() if name != "type"}

    def _error_for_overflow(self, error: Json, overflow: Overflow) -> Json:
        words = f"prompt is too long: {max(overflow.prompt, overflow.context + 1)} tokens > {overflow.context} maximum"
        return error | {"type": "invalid_request_error", "message": f"{words}. {error['message']}"}

    def key_headers(self, key: bytes) -> bytes:
        return super().key_headers(key) + b"x-api-key: %b\r\n" % key
