"""OpenAI's chat and completions, and the routes that engines have modelled on them."""

from typing import Any

import msgspec
from msgspec import Raw

from poold.domain.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, TOKENIZE, Endpoint
from poold.domain.inference import Event, UpstreamFailed, Usage
from poold.protocols import sse
from poold.protocols.base import (
    ApiProtocol,
    Continuation,
    Counts,
    Envelope,
    Fields,
    Json,
    Sent,
    error_event,
    other_event,
)
from poold.protocols.decoding import count_in, decoder_for, object_in
from poold.protocols.openai_resume import continuation_of


class _Fields(Fields, gc=False):
    messages: Raw = Raw()
    prompt: Raw = Raw()
    input: Raw = Raw()
    stream_options: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    n: Any = None

    def prompt_parts(self) -> tuple[Raw, ...]:
        return self.messages, self.prompt, self.input

    def output_limits(self) -> Json:
        return {"max_completion_tokens": self.max_completion_tokens, "max_tokens": self.max_tokens}

    def choices(self) -> int:
        return count_in(self.n) or 1


class _Meta(msgspec.Struct, gc=False):
    billed_units: Counts | None = None


class _Reply(msgspec.Struct, gc=False):
    usage: Counts | None = None
    meta: _Meta | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    usage: Counts | None = None
    """Some services count here, or under a name of their own, in the event that finishes a stream."""


class _Chunk(Envelope, gc=False):
    choices: list[_Choice] | None = None
    usage: Counts | None = None
    x_groq: _Reply | None = None


_decode_reply, _decode_chunk = decoder_for(_Reply), decoder_for(_Chunk)
_decode_line = msgspec.json.Decoder(_Chunk).decode


class OpenAi(ApiProtocol):
    endpoints = (
        CHAT,
        COMPLETIONS,
        TOKENIZE,
        Endpoint("/detokenize"),
        EMBEDDINGS,
        Endpoint("/v2/embed"),
        Endpoint("/pooling"),
        Endpoint("/classify"),
        Endpoint("/score"),
        Endpoint("/v1/score"),
        Endpoint("/rerank"),
        Endpoint("/v1/rerank"),
        Endpoint("/v2/rerank"),
        Endpoint("/v1/audio/transcriptions", multipart=True),
        Endpoint("/v1/audio/translations", multipart=True),
        Endpoint("/v1/audio/speech", open_ended=True),
        Endpoint("/v1/images/generations", open_ended=True),
        Endpoint("/v1/images/edits", multipart=True, open_ended=True),
        Endpoint("/infill", generates=True, open_ended=True),
    )
    fields = _Fields
    usage_members = ("usage", "meta")

    def read_event(self, event: bytes) -> Event:
        try:
            # This runs for every token, and nearly every event is a single line of well-formed data.
            chunk = _decode_line(event.removeprefix(b"data:"))
        except (ValueError, RecursionError):
            chunk = _Chunk() if event == sse.DONE else _decode_chunk(sse.data_of(event))
        if chunk.error or chunk.type == "error":
            return error_event(event)
        usage = chunk.usage.read() if chunk.usage else None
        if not chunk.choices:
            # Choices of an unknown shape are not decoded, but must still reach the client.
            if chunk.choices is None and (not usage or object_in(sse.data_of(event)).get("choices")):
                return Event(event, usage=usage) if usage else other_event(event)
            return Event(event, "", usage=usage, is_only_usage=usage is not None)
        text, is_plain, finishes = "", True, False
        for choice in chunk.choices:
            if delta := choice.delta:
                text += delta.content or ""
                if delta.reasoning or delta.reasoning_content or delta.tool_calls:
                    is_plain = False
            else:
                text += choice.text or ""
            if choice.finish_reason:
                if choice.finish_reason == "abort":
                    return Event(event, failure=UpstreamFailed("The engine aborted the request."))
                finishes = True
                if not usage and (counts := choice.usage or (chunk.x_groq.usage if chunk.x_groq else None)):
                    usage = counts.read()
        return Event(event, text if is_plain else None, finishes, usage)

    def usage_of(self, reply: bytes) -> Usage | None:
        read = _decode_reply(reply)
        counts = read.usage or (read.meta.billed_units if read.meta else None)
        return counts.read() if counts else None

    def error_events(self, reply: Json) -> bytes:
        return sse.event_of(reply) + sse.DONE

    def ask_for_usage(self, endpoint: Endpoint, fields: Fields) -> Json:
        if not (self.can_continue(endpoint) and isinstance(fields, _Fields)):
            return {}
        options = {} if fields.stream_options is None else fields.stream_options
        if not isinstance(options, dict) or options.get("include_usage"):
            return {}
        # continuous_usage_stats had no effect without include_usage, so it is dropped.
        kept = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
        return {"stream_options": kept | {"include_usage": True}}

    def without_usage(self, finish: bytes, usage: bytes) -> bytes:
        # vLLM puts its fingerprint on the last event.
        if signature := object_in(sse.data_of(usage)).get("system_fingerprint"):
            return sse.event_of(object_in(sse.data_of(finish)) | {"system_fingerprint": signature})
        return finish

    def can_continue(self, endpoint: Endpoint) -> bool:
        return endpoint is CHAT or endpoint is COMPLETIONS

    def continuation(self, endpoint: Endpoint, request: bytes, sent: Sent) -> Continuation | None:
        return continuation_of(request, sent, is_chat=endpoint is CHAT)
