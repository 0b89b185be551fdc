"""OpenAI's chat and completions, and the routes that engines have modelled on them."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from poold.domain.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, INFILL, TOKENIZE, Endpoint
from poold.domain.inference import Event, UpstreamFailed, Usage
from poold.engines.rules import EngineRules
from poold.protocols import sse
from poold.protocols.base import (
    ApiProtocol,
    Continuation,
    Envelope,
    Fields,
    Json,
    Sent,
    error_event,
    other_event,
)
from poold.protocols.counting import Count, Counts, generated_in
from poold.protocols.decoding import count_in, decoder_for, object_in
from poold.protocols.resuming.chat import ChatResumption
from poold.util.json_members import HUGE

_BETWEEN_PROMPTS = re.compile(rb'["\]]\s*,\s*["[]')


class _Fields(Fields, gc=False):
    messages: Raw = Raw()
    prompt: Raw = Raw()
    input: Raw = Raw()
    stream_options: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    n: Any = None
    n_cmpl: Any = None

    def prompt_parts(self) -> tuple[Raw, ...]:
        return self.messages, self.prompt, self.input

    def output_limits(self) -> Json:
        return {"max_completion_tokens": self.max_completion_tokens, "max_tokens": self.max_tokens}

    def choices(self) -> int:
        return count_in(self.n_cmpl or self.n) or 1

    def replies(self) -> int:
        is_list = self.prompt and (prompt := memoryview(self.prompt))[0] == ord("[")
        return self.choices() * (1 + len(_BETWEEN_PROMPTS.findall(prompt[:HUGE])) if is_list else 1)


class _Meta(msgspec.Struct, gc=False):
    billed_units: Counts | None = None


class _Timings(msgspec.Struct, gc=False):
    """Only llama.cpp sends these."""

    predicted_n: Count = None
    prompt_n: Count = None
    cache_n: Count = None

    def read(self) -> Usage:
        """/infill has no other counts."""
        cached = self.cache_n or 0
        return Usage((self.prompt_n or 0) + cached, self.predicted_n or 0, cached)


class _Reply(msgspec.Struct, gc=False):
    usage: Counts | None = None
    timings: _Timings | None = None
    meta: _Meta | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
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
    timings: _Timings | None = None
    x_groq: _Reply | None = None


class _TokenDelta(_Delta, gc=False):
    tool_calls: None = None


class _TokenChoice(msgspec.Struct, gc=False):
    delta: _TokenDelta
    finish_reason: None = None


class _Token(msgspec.Struct, gc=False):
    """Nearly every event of a chat has this shape, which leaves nothing to check."""

    choices: tuple[_TokenChoice]
    usage: None = None
    error: None = None


_decode_reply, _decode_chunk = decoder_for(_Reply), decoder_for(_Chunk)
_decode_prompts = msgspec.json.Decoder(list[str | list[Any]]).decode
_decode_token = msgspec.json.Decoder(_Token).decode


class OpenAi(ApiProtocol):
    endpoints = (
        CHAT,
        COMPLETIONS,
        TOKENIZE,
        Endpoint("/detokenize", is_free=True),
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
        INFILL,
    )
    fields = _Fields
    usage_members = ("usage", "meta")

    def read_event(self, event: bytes) -> Event:
        try:
            delta = _decode_token(event[5:]).choices[0].delta
        except (ValueError, RecursionError):
            return self._read_any(event)
        if not (reasoning := delta.reasoning or delta.reasoning_content):
            return Event(event, delta.content, "text") if delta.content else Event(event)
        return self._read_any(event) if delta.content else Event(event, reasoning, "reasoning")

    def _read_any(self, event: bytes) -> Event:
        chunk = _Chunk() if event == sse.DONE else _decode_chunk(sse.data_of(event))
        if chunk.error or chunk.type == "error":
            return error_event(event)
        usage = _usage_in(chunk.usage, chunk.timings) if chunk.usage else None
        if chunk.choices:
            return _of_choices(event, chunk, usage)
        # Choices of an unknown shape are not decoded, but must still reach the client.
        if chunk.choices is None and event != sse.DONE and (choices := object_in(sse.data_of(event)).get("choices")):
            return Event(event, generated_in(choices), usage=usage)
        if chunk.timings and not chunk.usage:
            return Event(event, usage=chunk.timings.read())
        return Event(event, usage=usage, is_only_usage=True) if chunk.usage else other_event(event)

    def usage_of(self, reply: bytes) -> Usage | None:
        read = _decode_reply(reply)
        counts = read.usage or (read.meta.billed_units if read.meta else None)
        if counts:
            return _usage_in(counts, read.timings)
        return read.timings.read() if read.timings else None

    def whole_usage(self, reply: bytes, fields: Fields) -> Usage | None:
        usage = self.usage_of(reply)
        if not (usage and usage.is_of_one_choice and isinstance(fields, _Fields)):
            return usage
        choices = object_in(reply).get("choices")
        if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(each, dict) for each in choices)):
            return usage
        prompts: list[str | list[Any]] = []
        with suppress(ValueError, RecursionError):
            prompts = _decode_prompts(fields.prompt)
        return Usage(
            _scaled(usage.prompt_tokens, [len(each) for each in prompts]) if prompts else usage.prompt_tokens,
            _output_of_all(choices, usage.completion_tokens),
            usage.cached_tokens,
        )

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

    def continuation(self, endpoint: Endpoint, request: Json, sent: Sent, rules: type[EngineRules]) -> Continuation:
        return ChatResumption(endpoint, request, sent, rules)


def _usage_in(counts: Counts, timings: _Timings | None) -> Usage | None:
    usage = counts.read()
    if usage and timings and timings.predicted_n == usage.completion_tokens:
        return replace(usage, is_of_one_choice=True)
    return usage


def _of_choices(event: bytes, chunk: _Chunk, usage: Usage | None) -> Event:
    text = reasoning = calls = ""
    finishes = False
    for choice in chunk.choices or ():
        if delta := choice.delta:
            text += delta.content or ""
            reasoning += delta.reasoning or delta.reasoning_content or ""
            if delta.tool_calls:
                calls += generated_in(delta.tool_calls) or " "
        else:
            text += choice.text or ""
        if choice.finish_reason:
            if choice.finish_reason == "abort":
                return Event(event, failure=UpstreamFailed("The engine aborted the request."))
            finishes = True
            if not usage and (counts := choice.usage or (chunk.x_groq.usage if chunk.x_groq else None)):
                usage = counts.read()
    if calls or finishes or bool(text) == bool(reasoning):
        return Event(event, reasoning + text + calls, "call" if calls else "", finishes, usage)
    return Event(event, text or reasoning, "text" if text else "reasoning", False, usage)


def _output_of_all(choices: list[Json], of_first: int) -> int:
    """Choices that reached the limit are equally long. The others are measured by their text."""
    is_at_limit = choices[0].get("finish_reason") == "length"
    equal = [each for each in choices[1:] if is_at_limit and each.get("finish_reason") == "length"]
    others = [each for each in choices[1:] if not is_at_limit or each.get("finish_reason") != "length"]
    return of_first * len(equal) + _scaled(of_first, [len(generated_in(each)) for each in (choices[0], *others)])


def _scaled(of_first: int, sizes: list[int]) -> int:
    """The tokens of several texts, from those of the first. A short one has a few more than its size suggests."""
    return round(of_first * sum(size + 2 for size in sizes) / (sizes[0] + 2))
