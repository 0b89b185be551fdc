"""The items of a conversation: as a client sends them, as engines take them back, and as a client lists them."""

from typing import Any

import msgspec
from msgspec import Raw

from poold.domain.errors import Code, PoolError, invalid
from poold.protocols.base import Json
from poold.protocols.decoding import object_in
from poold.protocols.sse import json_of
from poold.util.units import MIB

_LARGEST_INPUT = 16 * MIB
_MOST_ITEMS = 10_000
# Decoding a list of tiny items would take many times its size.
_MOST_BRACES = 500_000
_ENCRYPTED = "encrypted_content"


class _Head(msgspec.Struct, gc=False):
    id: Any = None
    type: Any = None
    role: Any = None


class InputItems:
    """A request's `input`. Raises `PoolError` if it cannot be stored."""

    def __init__(self, given: Raw) -> None:
        if len(given) > _LARGEST_INPUT or (text := bytes(given)).count(b"{") > _MOST_BRACES:
            raise _too_large(f"{_LARGEST_INPUT // MIB} MB")
        if text.startswith(b'"'):
            text = b'[{"type":"message","role":"user","content":%b}]' % text
        self._text = b"[]" if text in (b"", b"null") else text
        try:
            heads = msgspec.json.decode(self._text, type=list[_Head])
        except (ValueError, RecursionError):
            raise invalid("input must be text or a list of objects.", "input") from None
        if len(heads) > _MOST_ITEMS:
            raise _too_large(f"{_MOST_ITEMS:,} items")
        self.references = {
            at: str(head.id)
            for at, head in enumerate(heads)
            if head.type == "item_reference" or (head.id and head.type is None and head.role is None)
        }
        """The ids of stored items, by their place."""

    def joined(self, referenced: dict[str, bytes]) -> bytes:
        """With commas between them."""
        if not self.references:
            return self._text.strip()[1:-1].strip()
        if sum(len(referenced[each]) for each in self.references.values()) > _LARGEST_INPUT:
            raise _too_large(f"{_LARGEST_INPUT // MIB} MB")
        items = enumerate(msgspec.json.decode(self._text, type=list[Raw]))
        return b",".join(referenced[self.references[at]] if at in self.references else item for at, item in items)


def _too_large(limit: str) -> PoolError:
    message = f"An input that is stored or continues a response may have at most {limit}."
    return PoolError(Code.REQUEST_TOO_LARGE, f"{message} Send the whole input with store: false.", param="input")


def array_of(*joined: bytes) -> bytes:
    return b"[%b]" % b",".join(filter(None, joined))


def for_later_turns(output: object) -> bytes:
    """An array of a response's output, without what engines write and then refuse to read."""
    items = [each for each in output if isinstance(each, dict)] if isinstance(output, list) else []
    return json_of([item for item in map(_as_input, items) if item])


def _as_input(item: Json) -> Json | None:
    item = {name: value for name, value in item.items() if value is not None}
    if item.get("type") in ("message", "reasoning") and item.get("content"):
        item.pop(_ENCRYPTED, None)
    elif item.get("type") in ("message", "reasoning") and not item.get(_ENCRYPTED):
        return None
    return item


def without_encrypted(array: bytes) -> bytes:
    """Only the service that has encrypted its reasoning can read it, and vLLM refuses it."""
    if b'"%b"' % _ENCRYPTED.encode() not in array:
        return array
    items = map(bytes, msgspec.json.decode(array, type=list[Raw]))
    return array_of(*(_readable(item) if _ENCRYPTED.encode() in item else item for item in items))


def _readable(item: bytes) -> bytes:
    members = object_in(item)
    if not members.pop(_ENCRYPTED, None):
        return item
    return json_of(members) if members.get("content") else b""


def as_listed(item_id: str, item: bytes) -> Json:
    """A message is listed in its long form, whichever form the client has sent."""
    members = object_in(item) | {"id": item_id}
    if isinstance(text := members.get("content"), str):
        is_output = members.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        members["content"] = [part | {"text": text}]
    return {"type": "message", "status": "completed"} | members if "role" in members else members
