"""Continues a broken chat or completions stream of plain text, so that the client sees one whole reply."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from poold.protocols import sse
from poold.protocols.base import Continuation, Json, Sent
from poold.protocols.decoding import object_in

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


def continuation_of(body: bytes, sent: Sent, *, is_chat: bool) -> Continuation | None:
    try:
        request: Json = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        # Engines accept more than strict JSON.
        return None
    if not (first := object_in(sse.data_of(sent.first.data))):
        # The stream began with a comment, so the id that its events must keep is not known.
        return None
    match request.get("prompt"):
        case [str(only)]:
            request["prompt"] = only
    return _PlainText(request, sent, first, is_chat) if _is_plain(request, is_chat) else None


def _is_plain(request: Json, is_chat: bool) -> bool:
    if any(request.get(key) for key in _NOT_PLAIN) or (request.get("n") or 1) != 1:
        return False
    if request.get("prompt_logprobs") is not None or request.get("response_format") not in (None, {"type": "text"}):
        return False
    if not is_chat:
        return isinstance(request.get("prompt"), str) and request.get("logprobs") is None
    if request.get("continue_final_message"):
        return isinstance(request["messages"][-1].get("content"), str)
    return request.get("add_generation_prompt") is not False


class _PlainText(Continuation):
    def __init__(self, request: Json, sent: Sent, first: Json, is_chat: bool) -> None:
        self._request = request
        self._sent = sent
        self._is_chat = is_chat
        self._same = {key: first[key] for key in ("id", "object", "created", "model") if key in first}
        # Trailing whitespace is tokenised differently, and some templates drop it. So the prompt ends before that
        # whitespace, and it is skipped when the engine generates it again.
        self._kept = sent.text.rstrip()
        self._repeated = ""
        self._prompt_tokens = self._earlier_tokens = 0

    async def request(self, count_tokens: Callable[[Json], Awaitable[int]]) -> bytes | None:
        def count(body: Json) -> Awaitable[int]:
            return count_tokens({key: body[key] for key in _FOR_TOKENIZING if key in body})

        self._repeated = self._sent.text[len(self._kept) :]
        continued = self._extended() if self._kept else dict(self._request)
        # An event can hold several tokens, so only the engine can say how many have been sent.
        self._prompt_tokens = await count(self._request)
        earlier = await count(continued) - self._prompt_tokens if self._kept else 0
        if self._repeated and self._sent.is_finished:
            earlier += await count({"model": continued["model"], "prompt": self._repeated, "add_special_tokens": False})
        self._earlier_tokens = earlier
        if not self._is_chat:
            continued.setdefault("max_tokens", _COMPLETIONS_DEFAULT_MAX_TOKENS)
        for key in ("max_tokens", "max_completion_tokens", "min_tokens"):
            if continued.get(key) is not None:
                continued[key] = max(int(continued[key]) - earlier, 0)
        is_over = self._sent.is_finished or 0 in (continued.get("max_tokens"), continued.get("max_completion_tokens"))
        return None if is_over else msgspec.json.encode(continued)

    def splice(self, event: bytes) -> bytes:
        chunk = object_in(sse.data_of(event))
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

    def ending(self) -> list[bytes]:
        nothing: dict[str, Any] = {"delta": {}} if self._is_chat else {"text": ""}
        last = sse.event_of({"choices": [{"index": 0, **nothing, "logprobs": None, "finish_reason": "length"}]})
        counts = sse.event_of({"choices": [], "usage": {"completion_tokens": 0}})
        return [*([] if self._sent.is_finished else [last]), *([] if self._sent.is_counted else [counts]), sse.DONE]

    def _extended(self) -> Json:
        request = self._request
        if not self._is_chat:
            return request | {"prompt": request["prompt"] + self._kept}
        messages = list(request["messages"])
        begun = messages.pop() if request.get("continue_final_message") else {"role": "assistant", "content": ""}
        messages.append(begun | {"content": begun["content"] + self._kept})
        return request | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    def _without_repeated(self, text: str) -> str:
        while self._repeated and text[:1] == self._repeated[0]:
            text, self._repeated = text[1:], self._repeated[1:]
        if text:
            self._repeated = ""
        return text

    def _usage(self, new_tokens: int) -> dict[str, int]:
        prompt, completion = self._prompt_tokens, self._earlier_tokens + new_tokens
        return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}
