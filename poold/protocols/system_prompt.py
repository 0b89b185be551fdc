"""A model's `system_prompt`, for a request that brings none of its own."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from poold.domain.endpoints import CHAT, RESPONSES, Endpoint
from poold.protocols.base import Fields, Json


class _Item(msgspec.Struct, gc=False):
    role: Any = None


_decode_items = msgspec.json.Decoder(list[_Item]).decode


def with_system_prompt(endpoint: Endpoint, fields: Fields, text: str) -> Json:
    """The members to set in the request."""

    def given(name: str) -> bytes:
        value = bytes(getattr(fields, name, b""))
        return b"" if value in (b"null", b'""', b"[]") else value

    if endpoint.path.startswith("/v1/messages"):
        return {} if given("system") else {"system": text}
    if endpoint is RESPONSES:
        return {} if given("instructions") or _has_own(given("input")) else {"instructions": text}
    if endpoint is not CHAT or not (messages := given("messages")).startswith(b"[") or _has_own(messages):
        return {}
    return {"messages": Raw(b"[%b,%b" % (msgspec.json.encode({"role": "system", "content": text}), messages[1:]))}


def _has_own(items: bytes) -> bool:
    """What is no list of messages is for the engine to refuse."""
    with suppress(ValueError, RecursionError):
        return any(item.role in ("system", "developer") for item in _decode_items(items))
    return False
