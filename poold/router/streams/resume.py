"""Continues a broken stream of plain text on another instance, so that the client sees one whole reply."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from attrs import evolve, frozen

from poold.domain.endpoints import CHAT, TOKENIZE
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call
from poold.net import sse
from poold.router.streams.transcript import Transcript

# With any of these, the engine keeps a state that a continuation would lack.
_NOT_PLAIN = (
    "tools",
    "functions",
    "logprobs",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "echo",
    "suffix",
    "use_beam_search",
    "return_token_ids",
    "truncate_prompt_tokens",
    "prompt_embeds",
)
_FOR_TOKENIZING = (
    "model",
    "prompt",
    "messages",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
)
_COMPLETIONS_DEFAULT_MAX_TOKENS = 16


def is_plain(call: Call) -> bool:
    try:
        request = _request_of(call)
    except (ValueError, RecursionError):
        # Engines accept more than strict JSON.
        return False
    if any(request.get(key) for key in _NOT_PLAIN) or (request.get("n") or 1) != 1:
        return False
    if request.get("prompt_logprobs") is not None or request.get("response_format") not in (None, {"type": "text"}):
        return False
    if call.endpoint is not CHAT:
        return isinstance(request.get("prompt"), str) and request.get("logprobs") is None
    if request.get("continue_final_message"):
        return isinstance(request["messages"][-1].get("content"), str)
    return request.get("add_generation_prompt") is not False


class Splice:
    """Rewrites a continuation's events so that they read as the rest of the first stream."""

    def __init__(self, first: dict[str, Any], repeated: str, prompt_tokens: int, earlier_tokens: int) -> None:
        self._same = {key: first[key] for key in ("id", "object", "created", "model") if key in first}
        self._repeated = repeated
        self._prompt_tokens = prompt_tokens
        self._earlier_tokens = earlier_tokens

    def rewrite(self, event: bytes) -> bytes:
        chunk = sse.payload(event)
        if "choices" not in chunk:
            return event
        if usage := chunk.get("usage"):
            chunk["usage"] = self._usage(usage.get("completion_tokens") or 0)
        for choice in chunk["choices"]:
            holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
            holder.pop("role", None)
            if holder.get(key):
                holder[key] = self._without_repeated(holder[key])
            said = holder.get(key) if holder is choice else any(holder.values())
            if not said and choice.get("finish_reason") is None:
                return b""
        return sse.event_of(chunk | self._same)

    def _without_repeated(self, text: str) -> str:
        while self._repeated and text[:1] == self._repeated[0]:
            text, self._repeated = text[1:], self._repeated[1:]
        if text:
            self._repeated = ""
        return text

    def _usage(self, new_tokens: int) -> dict[str, int]:
        prompt, completion = self._prompt_tokens, self._earlier_tokens + new_tokens
        return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}


@frozen
class Continuation:
    splice: Splice
    call: Call | None
    """None if nothing is left to generate."""


async def continuation(call: Call, transcript: Transcript, ask: Callable[[Call], Awaitable[Answer]]) -> Continuation:
    sent = transcript.text() or ""
    # Trailing whitespace is tokenised differently, and some templates drop it. So the prompt ends before that
    # whitespace, and it is skipped when the engine generates it again.
    kept = sent.rstrip()
    tail = sent[len(kept) :]
    request = _request_of(call)
    continued = _extended(request, kept, chat=call.endpoint is CHAT) if kept else dict(request)

    async def count(body: dict[str, Any]) -> int:
        question = msgspec.json.encode({key: body[key] for key in _FOR_TOKENIZING if key in body})
        answer = await ask(evolve(call, endpoint=TOKENIZE, body=question))
        if answer.status != 200 or answer.body is None:
            raise cannot_continue(answer)
        return int(msgspec.json.decode(answer.body)["count"])

    # An event can hold several tokens, so only the engine can say how many have been sent.
    prompt_tokens = await count(request)
    earlier_tokens = await count(continued) - prompt_tokens if kept else 0
    if tail and transcript.finished:
        earlier_tokens += await count({"model": request["model"], "prompt": tail, "add_special_tokens": False})
    if call.endpoint is not CHAT:
        continued.setdefault("max_tokens", _COMPLETIONS_DEFAULT_MAX_TOKENS)
    for key in ("max_tokens", "max_completion_tokens", "min_tokens"):
        if continued.get(key) is not None:
            continued[key] = max(int(continued[key]) - earlier_tokens, 0)
    over = transcript.finished or 0 in (continued.get("max_tokens"), continued.get("max_completion_tokens"))
    splice = Splice(transcript.first, tail, prompt_tokens, earlier_tokens)
    return Continuation(splice, None if over else evolve(call, body=msgspec.json.encode(continued)))


def ending(call: Call, transcript: Transcript) -> bytes:
    """The closing events of a stream that broke after its last token."""
    nothing: dict[str, Any] = {"delta": {}} if call.endpoint is CHAT else {"text": ""}
    last = sse.event_of({"choices": [{"index": 0, **nothing, "logprobs": None, "finish_reason": "length"}]})
    counts = sse.event_of({"choices": [], "usage": {"completion_tokens": 0}})
    return (b"" if transcript.finished else last) + (b"" if transcript.counted else counts) + sse.DONE


def cannot_continue(answer: Answer) -> PoolError:
    said = (answer.body or b"")[:300].decode(errors="replace")
    return PoolError(Code.INTERNAL_ERROR, f"The engine failed, and the next one would not continue the reply: {said}")


def _request_of(call: Call) -> dict[str, Any]:
    request: dict[str, Any] = msgspec.json.decode(call.body)
    match request.get("prompt"):
        case [str(only)]:
            request["prompt"] = only
    return request


def _extended(request: dict[str, Any], text: str, *, chat: bool) -> dict[str, Any]:
    if not chat:
        return request | {"prompt": request["prompt"] + text}
    messages = list(request["messages"])
    begun = messages.pop() if request.get("continue_final_message") else {"role": "assistant", "content": ""}
    messages.append(begun | {"content": begun["content"] + text})
    return request | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
