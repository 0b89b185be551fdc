"""The rest of a chat or completions stream."""

from collections.abc import Iterator

from poold.domain.endpoints import CHAT, Endpoint
from poold.domain.inference import Event, Part
from poold.engines.rules import EngineRules
from poold.protocols import sse
from poold.protocols.base import Json, Sent, Unsound
from poold.protocols.resuming.base import CONTINUE, Resumption, is_forced

_REASONING = ("reasoning", "reasoning_content")


class ChatResumption(Resumption):
    def __init__(self, endpoint: Endpoint, request: Json, sent: Sent, rules: type[EngineRules]) -> None:
        self._rules, self._is_chat = rules, endpoint is CHAT
        match request.get("prompt"):
            case [str(only)]:
                request["prompt"] = only
            case [str() | list(), _, *_] if not self._is_chat:
                raise Unsound("the request has several prompts")
        if not self._is_chat and request.get("logprobs") is not None:
            raise Unsound("the request has logprobs")
        first = next((value for _, value in sent.decoded() if value), {})
        super().__init__(endpoint, request, first, _said_in(sent), sent)
        self._same = {key: first[key] for key in ("id", "object", "created", "model") if key in first}

    def ending(self) -> list[bytes]:
        nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
        last = {"choices": [{"index": 0, **nothing, "logprobs": None, "finish_reason": "length"}]}
        counts = {"choices": [], "usage": self._usage({}, "prompt_tokens", "completion_tokens")}
        return [sse.event_of(self._same | last), sse.event_of(self._same | counts), sse.DONE]

    def _extended(self, text: str) -> Json | None:
        request = self._request
        if self._is_chat:
            return with_begun_answer(request, self._reasoning, text, self._rules)
        if not isinstance(request.get("prompt"), str) or _has_format(request):
            return None
        default = self._rules.default_completion_tokens
        return ({"max_tokens": default} if default else {}) | request | {"prompt": request["prompt"] + text}

    def _spliced(self, value: Json, event: Event) -> Iterator[bytes]:
        if "choices" not in value:
            yield event.data
            return
        if usage := value.get("usage"):
            value["usage"] = self._usage(usage, "prompt_tokens", "completion_tokens")
        for choice in value["choices"]:
            holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
            holder.pop("role", None)
            reasoning = self._new_reasoning(reasoning_in(holder))
            holder |= {name: reasoning for name in _REASONING if holder.get(name)}
            if holder.get(key):
                holder[key] = self._new_text(holder[key])
            if not (reasoning or holder.get(key) or holder.get("tool_calls") or choice.get("finish_reason")):
                return
        yield sse.event_of(value | self._same)


def with_begun_answer(request: Json, reasoning: str, text: str, rules: type[EngineRules]) -> Json | None:
    """None for a chat request whose engine could not go on from that text."""
    if is_forced(request) or _has_format(request):
        return None
    *messages, last = request["messages"] or [{}]
    if request.get("continue_final_message") or (rules.continues_last_message and last.get("role") == "assistant"):
        if reasoning or not isinstance(last.get("content"), str):
            return None
        return request | CONTINUE | {"messages": [*messages, last | {"content": last["content"] + text}]}
    if request.get("add_generation_prompt") is False:
        return None
    return request | CONTINUE | {"messages": [*messages, last, assistant_message(reasoning, text)]}


def assistant_message(reasoning: str, content: object) -> Json:
    """Engines differ in their name for reasoning."""
    return {"role": "assistant", "content": content} | (dict.fromkeys(_REASONING, reasoning) if reasoning else {})


def reasoning_in(delta: Json) -> str:
    return next(filter(None, map(delta.get, _REASONING)), "")


def _has_format(request: Json) -> bool:
    return request.get("response_format") not in (None, {"type": "text"})


def _said_in(sent: Sent) -> Iterator[tuple[Part, str]]:
    for event, value in sent.decoded():
        if event.part:
            yield event.part, event.text
        elif event.text:
            match value.get("choices"):
                case [{"delta": {"content": str(text)} as delta}]:
                    yield from (("reasoning", reasoning_in(delta)), ("text", text))
                case _:
                    raise Unsound("it has an event of an unknown kind")
