"""Anthropic's Messages API."""

from typing import Any

import msgspec
from msgspec import Raw

from poold.domain.endpoints import Endpoint
from poold.domain.inference import Event, Usage
from poold.engines.overflow import Overflow
from poold.engines.rules import EngineRules
from poold.protocols import sse
from poold.protocols.base import ApiProtocol, Continuation, Envelope, Fields, Json, Sent, error_event, other_event
from poold.protocols.counting import Counts
from poold.protocols.decoding import decoder_for, event_decoder_for
from poold.protocols.resuming.messages import MessagesResumption


class _Fields(Fields, gc=False):
    system: Raw = Raw()
    messages: Raw = Raw()
    max_tokens: Any = None

    def prompt_parts(self) -> tuple[Raw, ...]:
        return self.system, self.messages

    def output_limits(self) -> Json:
        return {"max_tokens": self.max_tokens}


class _Message(msgspec.Struct, gc=False):
    usage: Counts | None = None


class _Delta(msgspec.Struct, gc=False):
    text: str = ""
    thinking: str = ""
    partial_json: str | None = None


class _Block(msgspec.Struct, gc=False):
    type: str = ""


class _Event(Envelope, gc=False):
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: _Message | None = None
    usage: Counts | None = None


_decode_message, _decode_event = decoder_for(_Message), event_decoder_for(_Event)


class Anthropic(ApiProtocol):
    endpoints = (Endpoint("/v1/messages", generates=True), Endpoint("/v1/messages/count_tokens", is_free=True))
    fields = _Fields
    output_member = "content"
    keep_alive = b'event: ping\ndata: {"type": "ping"}\n\n'
    # The API requires a limit, so its clients send a high one.
    fits_by_default = rewords_by_default = True

    def read_event(self, event: bytes) -> Event:
        read = _decode_event(event)
        if read.error or read.type == "error":
            return error_event(event)
        if read.type == "content_block_delta" and (delta := read.delta):
            if delta.text:
                return Event(event, delta.text, "text")
            if delta.thinking:
                return Event(event, delta.thinking, "reasoning")
            return Event(event) if delta.partial_json is None else Event(event, delta.partial_json, "call")
        if read.content_block and read.content_block.type == "tool_use":
            return Event(event, part="call")
        counts = read.message.usage if read.message else read.usage
        if read.type is None and counts is None:
            return other_event(event)
        usage = counts.read() if counts else None
        return Event(event, finishes=read.type == "message_delta", usage=usage, is_last=read.type == "message_stop")

    def usage_of(self, reply: bytes) -> Usage | None:
        counts = _decode_message(reply).usage
        return counts.read() if counts else None

    def error_events(self, reply: Json) -> bytes:
        return sse.named_event(self.error_body(reply))

    def error_body(self, reply: Json) -> Json:
        return {"type": "error"} | {name: value for name, value in reply.items() if name != "type"}

    def _error_for_overflow(self, error: Json, overflow: Overflow) -> Json:
        words = f"prompt is too long: {max(overflow.prompt, overflow.context + 1)} tokens > {overflow.context} maximum"
        return error | {"type": "invalid_request_error", "message": f"{words}. {error['message']}"}

    def can_continue(self, endpoint: Endpoint) -> bool:
        return endpoint.generates

    def continuation(self, endpoint: Endpoint, request: Json, sent: Sent, rules: type[EngineRules]) -> Continuation:
        return MessagesResumption(request, sent, rules)

    def key_headers(self, key: bytes) -> bytes:
        return super().key_headers(key) + b"x-api-key: %b\r\n" % key
