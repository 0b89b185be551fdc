"""The body that a remote service gets. All callers share the pool's one account there, so none may use its state."""

import io
import string
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from poold.domain.codec import not_json
from poold.domain.endpoints import RESPONSES, Endpoint
from poold.domain.errors import invalid
from poold.domain.inference import Call
from poold.protocols.decoding import count_in
from poold.protocols.registry import ENDPOINTS, protocol_at
from poold.util.fairness import make_way
from poold.util.json_members import HUGE, STEP, members_of

_STORED = {"previous_response_id", "conversation", "background", "cached_content", "cachedContent"}
_STORED |= {"file_id", "file_ids", "vector_store_ids", "container", "container_id"}
"""Members that name what a service has stored, or make it store something."""
_STORED_AS_TABLE = ("prompt", "audio", "voice")
"""Members that do so if they are a table with an `id`."""
_FREE_FORM = {"metadata", "parameters", "arguments", "chat_template_kwargs"}
_FREE_FORM |= {"schema", "input_schema", "output_schema", "json_schema", "guided_json"}
"""Members whose names the caller chooses."""
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()
_MOST_VALUES = 1_000_000
_JSON_PATHS = {each.path: each for each in ENDPOINTS if not each.multipart}
_FALSE = Raw(b"false")

_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


class Outbound(NamedTuple):
    body: bytes
    unheard_tokens: int | None = None
    """The most that the service generates before it must send something. None if that is not known."""


async def for_service(call: Call, dropped: Collection[str]) -> Outbound:
    """Raises `PoolError` for a request that needs state."""
    body, path = call.body, call.line.target.partition("?")[0] if call.line else call.endpoint.path
    if path not in _JSON_PATHS or not body:
        return Outbound(body)
    try:
        if len(body) <= HUGE:
            members, outline = _decode_members(body), body
        else:
            members = {each.name: Raw(memoryview(body)[each.span]) for each in await members_of(body)}
            outline = await _without_attachments(body)
        request = {name: value for name, value in msgspec.json.decode(outline).items() if name not in dropped}
        stored = next(_state_in(request), None)
    except (ValueError, RecursionError) as error:
        raise not_json(error) from None
    if stored:
        cause = "All callers share the pool's account at this remote service, so poold keeps no state there"
        raise invalid(f"{stored} cannot be used with this model. {cause}. Send the content itself.", stored)
    kept = {name: value for name, value in members.items() if name not in dropped}
    unheard = _unheard_tokens(_JSON_PATHS[path], request)
    if path == RESPONSES.path:
        # Only here is storing the default.
        kept["store"] = _FALSE
    elif request.get("store"):
        # OpenAI refuses metadata for a chat that it is not to store.
        kept = {name: value for name, value in kept.items() if name != "metadata"} | {"store": _FALSE}
    elif len(kept) == len(members):
        return Outbound(body, unheard)
    return Outbound(await _encoded(kept), unheard)


def _unheard_tokens(endpoint: Endpoint, request: dict[str, Any]) -> int | None:
    if request.get("stream") is True or not (endpoint.generates or endpoint.open_ended):
        return 0
    limits = map(request.get, protocol_at(endpoint.path).fields().output_limits())
    return next(filter(None, map(count_in, limits)), None)


def _state_in(value: Any, within: str = "") -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list):
                yield from _state_in(item, within)
    if not isinstance(value, dict):
        return
    is_reference = value.get("type") == "item_reference" or (within == "input" and value.keys() <= {"id", "type"})
    if value.get("id") and (is_reference or within in _STORED_AS_TABLE):
        yield "item_reference" if is_reference else within
    for name, member in value.items():
        if name in _STORED and member and not _is_new(name, member):
            yield name
        elif name not in _FREE_FORM and not (name == "input" and within):
            yield from _state_in(member, name)


def _is_new(name: str, value: Any) -> bool:
    """A container that is made for this request, or the background of an image."""
    if name == "background":
        return value in ("auto", "opaque", "transparent")
    return name == "container" and isinstance(value, dict) and not value.get("id")


async def _without_attachments(body: bytes) -> bytes:
    """Leaves out the middle of long runs of base64, so that decoding does not hold up the event loop."""
    pieces, was_plain, values = [], False, 0
    for at in range(0, len(body), STEP):
        piece = body[at : at + STEP]
        is_plain = not piece.translate(None, _BASE64)
        if not (is_plain and was_plain):
            pieces.append(piece)
        was_plain = is_plain
        values += sum(map(piece.count, b",[{"))
        if values > _MOST_VALUES:
            raise invalid(f"A request to a remote service may hold at most {_MOST_VALUES:,} commas and brackets.")
        await make_way()
    return b"".join(pieces)


async def _encoded(members: dict[str, Raw]) -> bytes:
    if sum(map(len, members.values())) <= HUGE:
        return msgspec.json.encode(members)
    with io.BytesIO() as buffer:
        for place, (name, value) in enumerate(members.items()):
            buffer.write(b"%b%b:" % (b"," if place else b"{", msgspec.json.encode(name)))
            for at in range(0, len(value), STEP):
                buffer.write(memoryview(value)[at : at + STEP])
                await make_way()
        buffer.write(b"}")
        return buffer.getvalue()
