"""The rest of a Responses stream. Its text and reasoning are written anew, and its tool calls are passed on."""

import secrets
from collections.abc import Iterator

from attrs import define

from poold.domain.endpoints import RESPONSES
from poold.domain.inference import Event, Part
from poold.protocols.base import Json, Sent, Unsound
from poold.protocols.resuming.base import CONTINUE, Resumption, is_forced
from poold.protocols.sse import named_event

_ITEM_TYPES: dict[Part, str] = {"text": "message", "reasoning": "reasoning"}


@define
class _Item:
    value: Json
    index: int
    text: str = ""
    is_open: bool = True
    part_ends_with: str | None = None
    """The type of that event, if the item's text is in a part that was announced."""

    @property
    def text_type(self) -> str:
        return "output_text" if self.value["type"] == "message" else "reasoning_text"

    @property
    def place(self) -> Json:
        return {"item_id": self.value["id"], "output_index": self.index, "content_index": 0}

    @property
    def part(self) -> Json:
        return {"type": self.text_type, "text": self.text} | self.only_in_message(annotations=[], logprobs=[])

    def only_in_message(self, **members: object) -> Json:
        return members if self.value["type"] == "message" else {}


class ResponsesResumption(Resumption):
    limits = ("max_output_tokens",)

    def __init__(self, request: Json, sent: Sent) -> None:
        if "message.output_text.logprobs" in (request.get("include") or ()):
            raise Unsound("the request has logprobs")
        if any(tool.get("type") == "mcp" for tool in request.get("tools") or ()):
            raise Unsound("the engine may already have called one of its MCP tools")
        self._items: list[_Item] = []
        self._calls: dict[object, _Item] = {}
        self._number: int | None = None
        """The last sequence number. llama.cpp gives none."""
        first: Json = {}
        for event, value in sent.decoded():
            first = first or value.get("response") or {}
            self._number = value.get("sequence_number", self._number)
            self._recall(event, value)
        said = ((each.part, each.text) for each in sent.events if each.part)
        super().__init__(RESPONSES, request, first, said, sent)

    def _recall(self, event: Event, value: Json) -> None:
        match value:
            case _ if event.part:
                self._items[-1].text += event.text
            case {"type": "response.output_item.added", "item": {"type": "message" | "reasoning"} as item}:
                self._items.append(_Item(item, len(self._items)))
            case {"type": "response.output_item.done", "item": dict(item)}:
                [done] = (each for each in self._items if each.value["id"] == item["id"])
                done.value, done.is_open = item, False
            case {"type": "response.content_part.added" | "response.reasoning_part.added" as kind}:
                self._items[-1].part_ends_with = kind.replace(".added", ".done")
            case _ if event.text or "item" in value:
                raise Unsound("it has an event of an unknown kind")

    def ending(self) -> list[bytes]:
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "usage": details}
        return list(self._end("response.incomplete", self._first | cut))

    def _extended(self, text: str) -> Json | None:
        request, given = self._request, self._request["input"]
        items = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
        has_format = ((request.get("text") or {}).get("format") or {}).get("type", "text") != "text"
        is_begun = items[-1].get("role") == "assistant" or items[-1].get("type") == "reasoning"
        if has_format or is_forced(request) or is_begun or request.get("truncation") == "auto":
            return None
        if self._reasoning:
            thought = [{"type": "reasoning_text", "text": self._reasoning}]
            items.append(_new_item("reasoning") | {"status": "completed", "content": thought})
        items.append(_new_item("message") | {"content": [{"type": "output_text", "text": text, "annotations": []}]})
        # vLLM goes by the message's status, and llama.cpp by these members.
        return request | CONTINUE | {"input": items}

    def _spliced(self, value: Json, event: Event) -> Iterator[bytes]:
        kind, item = value.get("type", ""), value.get("item") or {}
        # llama.cpp's calls have no id but their call_id.
        key = value.get("item_id") or item.get("id") or item.get("call_id")
        if event.is_last:
            yield from self._end(kind, value["response"])
        elif event.part in _ITEM_TYPES:
            new = self._new_text(event.text) if event.part == "text" else self._new_reasoning(event.text)
            yield from self._add(_ITEM_TYPES[event.part], new) if new else ()
        elif kind == "response.output_item.added" and item["type"] not in _ITEM_TYPES.values():
            yield from self._close_items()
            self._calls[key] = _Item(item, len(self._items), is_open=False)
            self._items.append(self._calls[key])
        if call := self._calls.get(key):
            call.value = item or call.value
            yield self._event(kind, value | {"output_index": call.index})

    def _add(self, kind: str, text: str) -> Iterator[bytes]:
        if not self._items or self._items[-1].value["type"] != kind:
            yield from self._close_items()
            item = _Item(_new_item(kind), len(self._items), part_ends_with="response.content_part.done")
            self._items.append(item)
            yield self._event("response.output_item.added", {"output_index": item.index, "item": item.value})
            yield self._event("response.content_part.added", item.place | {"part": item.part})
        item = self._items[-1]
        item.text += text
        delta = item.place | {"delta": text} | item.only_in_message(logprobs=[])
        yield self._event(f"response.{item.text_type}.delta", delta)

    def _close_items(self, status: str = "completed") -> Iterator[bytes]:
        for item in self._items:
            if item.is_open:
                item.value, item.is_open = item.value | {"status": status, "content": [item.part]}, False
                whole = item.place | {"text": item.text} | item.only_in_message(logprobs=[])
                yield self._event(f"response.{item.text_type}.done", whole)
                if item.part_ends_with:
                    yield self._event(item.part_ends_with, item.place | {"part": item.part})
                yield self._event("response.output_item.done", {"output_index": item.index, "item": item.value})

    def _end(self, kind: str, response: Json) -> Iterator[bytes]:
        yield from self._close_items("completed" if response.get("status") == "completed" else "incomplete")
        same = {name: self._first[name] for name in ("id", "created_at", "max_output_tokens") if name in self._first}
        usage = self._usage(response.get("usage") or {}, "input_tokens", "output_tokens") or None
        whole = {"output": [each.value for each in self._items], "usage": usage}
        yield self._event(kind, {"response": response | same | whole})

    def _event(self, kind: str, members: Json) -> bytes:
        event = {"type": kind} | members
        if self._number is not None:
            event["sequence_number"] = self._number = self._number + 1
        return named_event(event)


def _new_item(kind: str) -> Json:
    item: Json = {"type": kind, "status": "in_progress", "content": []}
    if kind == "message":
        return item | {"id": f"msg_{secrets.token_hex(8)}", "role": "assistant"}
    return item | {"id": f"rs_{secrets.token_hex(8)}", "summary": []}
