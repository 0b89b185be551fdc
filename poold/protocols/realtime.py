"""The messages of `/v1/realtime`, as vLLM and OpenAI spell them."""

import json
from typing import Any

import msgspec

from poold.domain.inference import Event, Message, Usage
from poold.protocols.decoding import count_in, decoder_for, object_in

SUBPROTOCOL = "realtime"
KEY_SUBPROTOCOL = "openai-insecure-api-key."
"""A browser can set no header, so it offers this followed by its key."""
_UPDATE = "session.update"
_LONGEST_UPDATE = 256 * 1024


class _Response(msgspec.Struct):
    usage: Any = None


class _Message(msgspec.Struct):
    type: Any = None
    delta: Any = None
    usage: Any = None
    response: _Response | None = None


_decode = decoder_for(_Message)


def output_in(message: Message) -> Event | None:
    """What a server's message adds to the books, if anything. One with usage ends a turn."""
    if isinstance(message, bytes):
        return None
    read = _decode(message.encode())
    if isinstance(usage := read.usage or (read.response and read.response.usage), dict):
        details = usage.get("input_token_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else 0
        counts = (
            usage.get("prompt_tokens", usage.get("input_tokens")),
            usage.get("completion_tokens", usage.get("output_tokens")),
        )
        prompt, completion, cached = (count_in(each) or 0 for each in (*counts, cached))
        return Event(b"", usage=Usage(prompt, completion, min(cached, prompt)), is_last=True)
    is_text = read.delta and isinstance(read.delta, str) and not str(read.type).endswith("audio.delta")
    return Event(b"", read.delta) if is_text else None


def with_model(message: Message, model: str) -> Message:
    """vLLM wants its own name in `session.update`, and the client may know it by an alias or a split."""
    if isinstance(message, bytes) or len(message) > _LONGEST_UPDATE or _UPDATE not in message:
        return message
    read = object_in(message.encode())
    return json.dumps(read | {"model": model}) if read.get("type") == _UPDATE and "model" in read else message
