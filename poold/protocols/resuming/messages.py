"""The rest of a Messages stream, which is asked for as a chat."""

import secrets
from collections.abc import Iterator

from poold.domain.endpoints import CHAT
from poold.domain.inference import Event
from poold.engines.rules import EngineRules
from poold.protocols.base import Json, Sent, Unsound
from poold.protocols.resuming.as_chat import as_chat
from poold.protocols.resuming.base import Resumption
from poold.protocols.resuming.chat import reasoning_in, with_begun_answer
from poold.protocols.sse import named_event


class MessagesResumption(Resumption):
    def __init__(self, request: Json, sent: Sent, rules: type[EngineRules]) -> None:
        self._rules = rules
        self._blocks: list[str] = []
        """The type of each that has been started."""
        self._open: list[int] = []
        self._call: int | None = None
        self._finish: Json = {}
        self._counts: Json = {}
        first: Json = {}
        for _, value in sent.decoded():
            match value:
                case {"type": "message_start", "message": dict(message)}:
                    first = message
                case {"type": "content_block_start", "index": index, "content_block": {"type": kind}}:
                    if kind not in ("text", "thinking"):
                        raise Unsound("it has a block of an unknown type")
                    self._blocks.append(kind)
                    self._open.append(index)
                case {"type": "content_block_stop", "index": index}:
                    self._open.remove(index)
        said = ((each.part, each.text) for each in sent.events if each.part)
        super().__init__(CHAT, as_chat(request), first, said, sent)

    def ending(self) -> list[bytes]:
        return list(self._end({"finish_reason": "length"}))

    def _extended(self, text: str) -> Json | None:
        return with_begun_answer(self._request, self._reasoning, text, self._rules)

    def _spliced(self, value: Json, event: Event) -> Iterator[bytes]:
        self._counts = value.get("usage") or self._counts
        for choice in value.get("choices") or ():
            delta = choice["delta"]
            yield from self._add("thinking", self._new_reasoning(reasoning_in(delta)))
            # Whitespace inside or between calls is no block of its own.
            if (text := self._new_text(delta.get("content") or "")).strip() or self._blocks[-1:] != ["tool_use"]:
                yield from self._add("text", text)
            for call in delta.get("tool_calls") or ():
                yield from self._add_to_call(call)
            if choice.get("finish_reason"):
                self._finish = choice
        if event.is_last:
            yield from self._end(self._finish)

    def _add(self, kind: str, text: str) -> Iterator[bytes]:
        if text:
            if self._blocks[-1:] != [kind]:
                yield from self._start({"type": kind, kind: ""})
            yield _delta(len(self._blocks) - 1, {"type": f"{kind}_delta", kind: text})

    def _add_to_call(self, call: Json) -> Iterator[bytes]:
        function = call.get("function") or {}
        if call["index"] != self._call and function.get("name"):
            self._call = call["index"]
            yield from self._start({"type": "tool_use", "id": call["id"], "name": function["name"], "input": {}})
        if call["index"] != self._call or self._blocks[-1] != "tool_use":
            raise Unsound("the next engine mixed a tool call with other output")
        if arguments := function.get("arguments"):
            yield _delta(len(self._blocks) - 1, {"type": "input_json_delta", "partial_json": arguments})

    def _start(self, block: Json) -> Iterator[bytes]:
        yield from self._stop_blocks()
        self._open.append(index := len(self._blocks))
        self._blocks.append(block["type"])
        yield named_event({"type": "content_block_start", "index": index, "content_block": block})

    def _stop_blocks(self) -> Iterator[bytes]:
        for index in self._open:
            if self._blocks[index] == "thinking":
                # Clients require one, and these engines never check it.
                yield _delta(index, {"type": "signature_delta", "signature": secrets.token_hex(16)})
            yield named_event({"type": "content_block_stop", "index": index})
        self._open = []

    def _end(self, choice: Json) -> Iterator[bytes]:
        yield from self._stop_blocks()
        sequence = choice["stop_reason"] if isinstance(choice.get("stop_reason"), str) else None
        if choice.get("finish_reason") == "length":
            reason = "max_tokens"
        else:
            reason = "stop_sequence" if sequence else "end_turn" if self._call is None else "tool_use"
        generated = self._usage(self._counts, "prompt_tokens", "completion_tokens").get("completion_tokens", 0)
        usage = (self._first.get("usage") or {}) | {"output_tokens": generated}
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        yield named_event({"type": "message_delta", "delta": delta, "usage": usage})
        yield named_event({"type": "message_stop"})


def _delta(index: int, delta: Json) -> bytes:
    return named_event({"type": "content_block_delta", "index": index, "delta": delta})
