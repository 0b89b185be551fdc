"""OpenAI's Responses API."""

from typing import Any

import msgspec
from msgspec import Raw

from poold.domain.endpoints import RESPONSES, Endpoint
from poold.domain.inference import Event, Part, Usage
from poold.engines.rules import EngineRules
from poold.protocols import sse
from poold.protocols.base import ApiProtocol, Continuation, Json, Sent, error_event, other_event
from poold.protocols.counting import Counts
from poold.protocols.decoding import decoder_for, event_decoder_for
from poold.protocols.resuming.responses import ResponsesResumption
from poold.protocols.stateful import StatefulFields

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS: dict[str, Part] = {
    "response.output_text.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "call",
    "response.custom_tool_call_input.delta": "call",
}


class _Fields(StatefulFields, gc=False):
    instructions: Raw = Raw()
    max_output_tokens: Any = None

    def prompt_parts(self) -> tuple[Raw, ...]:
        return self.instructions, self.input

    def output_limits(self) -> Json:
        return {"max_output_tokens": self.max_output_tokens}


class _Response(msgspec.Struct, gc=False):
    usage: Counts | None = None

    def read(self) -> Usage | None:
        return self.usage.read() if self.usage else None


class _Item(msgspec.Struct, gc=False):
    type: str = ""


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    error: Any = None
    delta: str = ""
    item: _Item | None = None
    response: _Response | None = None


_decode_response, _decode_event = decoder_for(_Response), event_decoder_for(_Event)


class Responses(ApiProtocol):
    endpoints = (RESPONSES,)
    fields = _Fields
    output_member = "output"
    # Codex sends no output limit, but it too must recognise a prompt that is too long.
    rewords_by_default = True

    def read_event(self, event: bytes) -> Event:
        read = _decode_event(event)
        if read.error or read.type == "error":
            return error_event(event)
        if read.type is None:
            return other_event(event)
        if read.delta:
            return Event(event, read.delta, _DELTAS.get(read.type, ""))
        if read.item and read.item.type in ("function_call", "custom_tool_call"):
            return Event(event, part="call")
        is_last, usage = read.type in _LAST_EVENTS, read.response.read() if read.response else None
        return Event(event, finishes=is_last, usage=usage, is_last=is_last)

    def usage_of(self, reply: bytes) -> Usage | None:
        return _decode_response(reply).read()

    def can_continue(self, endpoint: Endpoint) -> bool:
        return endpoint is RESPONSES

    def continuation(self, endpoint: Endpoint, request: Json, sent: Sent, rules: type[EngineRules]) -> Continuation:
        return ResponsesResumption(request, sent)

    def error_events(self, reply: Json) -> bytes:
        flat = {name: reply["error"].get(name) for name in ("code", "message", "param")}
        return sse.named_event({"type": "error"} | reply | flat | {"sequence_number": 0})
