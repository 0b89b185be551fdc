"""Reads the few fields of a body that routing needs, and edits a body without decoding the rest.

Work on a huge body is done in steps, between which the event loop serves others.
"""

import asyncio
import hashlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from poold.domain.codec import not_json
from poold.domain.endpoints import Endpoint
from poold.domain.errors import invalid
from poold.domain.presets import Preset
from poold.protocols.base import Fields
from poold.protocols.registry import protocol_at
from poold.router.admission.tokens import guess_tokens
from poold.util.fairness import make_way
from poold.util.json_members import HUGE, STEP, members_of

_BOM = b"\xef\xbb\xbf"
_PARAMETER = re.compile(rb""";\s*+([^\s;=]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^;]*+))""")
_LARGE = 64 * 1024
_MAX_PARTS = 200
_MAX_PART_HEAD = 4 * 1024
_NO_FIELDS = Fields()

Pieces = Sequence[bytes | memoryview]

_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


class Edits(msgspec.Struct, frozen=True):
    """What the engine is to get differently from what the client sent."""

    model: str
    defaults: Preset = {}
    overrides: Preset = {}
    replaced: Preset = {}
    """Unlike an override, such a table is not merged with the client's."""
    dropped: tuple[str, ...] = ()


class Body:
    """As it stands, it is a body that poold does not look into."""

    __slots__ = ("_fingerprint", "_tokens", "data", "extras", "fields", "may_shorten", "model")

    def __init__(self, data: bytes, model: str, fields: Fields = _NO_FIELDS) -> None:
        self.data, self.model, self.fields = data, model, fields
        self.extras: Preset | None = None
        """Set if poold has translated the request: the members that no remote service gets."""
        self.may_shorten = False
        self._tokens: int | None = None
        self._fingerprint = b""

    @property
    def guessed_tokens(self) -> int:
        if self._tokens is None:
            self._tokens = self._guess_tokens()
        return self._tokens

    async def edited(self, edits: Edits) -> bytes:
        pieces = self._pieces(edits)
        if len(self.data) <= HUGE or len(pieces) == 1:
            return b"".join(pieces)
        with io.BytesIO() as buffer:
            for piece in pieces:
                for at in range(0, len(piece), STEP):
                    buffer.write(piece[at : at + STEP])
                    await make_way()
            return buffer.getvalue()

    async def fingerprint(self) -> bytes:
        """The same for a request that is sent again."""
        if not self._fingerprint:
            digest, pieces = hashlib.sha256(), self._lasting_pieces()
            for piece in pieces:
                await asyncio.to_thread(digest.update, piece) if len(piece) > HUGE else digest.update(piece)
            self._fingerprint = digest.digest()
        return self._fingerprint

    def drop_body(self) -> None:
        """Let go of the bytes, and keep what accounting needs."""
        if len(self.data) > _LARGE:
            self._tokens = self.guessed_tokens
            self.data, self.fields = b"", replace(self.fields, **dict.fromkeys(_views_in(type(self.fields)), Raw()))

    def _guess_tokens(self) -> int:
        return 0

    def _pieces(self, edits: Edits) -> Pieces:
        return [self.data]

    def _lasting_pieces(self) -> Pieces:
        return [self.data]


class JsonBody(Body):
    __slots__ = ("_spans",)

    def __init__(self, data: bytes, endpoint: Endpoint, spans: Mapping[str, slice] | None = None) -> None:
        """This blocks in proportion to the size, unless the `spans` of its members' values are given. See `read`."""
        data, shape, self._spans = data.removeprefix(_BOM), protocol_at(endpoint.path).fields, spans
        try:
            fields = msgspec.json.decode(data, type=shape) if len(data) <= _LARGE else _fields_of(data, spans, shape)
        except msgspec.ValidationError as error:
            if "$.model" in str(error):
                raise invalid("model must be text: the name of a model.", "model") from None
            raise (not_json(error) if "$." in str(error) else invalid("The body must be a JSON object.")) from None
        except (ValueError, RecursionError) as error:
            raise not_json(error) from None
        Body.__init__(self, data, _required(fields.model), fields)
        fields.check()

    @classmethod
    async def read(cls, data: bytes, endpoint: Endpoint) -> "JsonBody":
        if len(data) <= HUGE:
            return cls(data, endpoint)
        data = data.removeprefix(_BOM)
        try:
            spans = {member.name: member.span for member in await members_of(data)}
        except ValueError as error:
            raise not_json(error) from None
        return cls(data, endpoint, spans)

    def _guess_tokens(self) -> int:
        return guess_tokens(self.data)

    def _pieces(self, edits: Edits) -> Pieces:
        """The values that are not edited stay byte for byte as they were."""
        data = self.data
        changes = edits.defaults or edits.overrides or edits.dropped or edits.model != self.model
        only_adds = edits.replaced and not (changes or self._spans)
        if only_adds and data.endswith(b"}") and not any(b'"%b"' % name.encode() in data for name in edits.replaced):
            return [memoryview(data)[:-1], b",", msgspec.json.encode(edits.replaced)[1:]]
        fields: dict[str, Any] = _members(data, self._spans)
        for name in edits.dropped:
            fields.pop(name, None)
        _apply(fields, edits.defaults, always=False)
        _apply(fields, edits.overrides, always=True)
        fields |= {"model": edits.model} | edits.replaced
        return list(_encoded(fields)) if self._spans else [msgspec.json.encode(fields)]


def _fields_of(data: bytes, spans: Mapping[str, slice] | None, shape: type[Fields]) -> Fields:
    """An option of absurd length is skipped, since its decoded form could take thirty times its size."""
    members = _members(data, spans)
    known = {name: members[name] for name in shape.__struct_fields__ if name in members}
    views = {name: known.pop(name) for name in _views_in(shape) if name in known}
    options = {name: value for name, value in known.items() if len(value) <= _LARGE}
    return replace(msgspec.json.decode(msgspec.json.encode(options), type=shape), **views)


@cache
def _views_in(shape: type[Fields]) -> list[str]:
    return [each.name for each in msgspec.structs.fields(shape) if each.type is Raw]


def _members(data: bytes, spans: Mapping[str, slice] | None = None) -> dict[str, Raw]:
    if spans:
        return {name: Raw(memoryview(data)[span]) for name, span in spans.items()}
    try:
        return _decode_members(data)
    except msgspec.ValidationError:
        raise invalid("The body must be a JSON object.") from None
    except (ValueError, RecursionError) as error:
        raise not_json(error) from None


def _encoded(fields: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    for place, (name, value) in enumerate(fields.items()):
        yield b"%b%b:" % (b"," if place else b"{", msgspec.json.encode(name))
        yield memoryview(value) if isinstance(value, Raw) else msgspec.json.encode(value)
    yield b"}"


def _apply(fields: dict[str, Any], preset: Preset, *, always: bool) -> None:
    """Only the tables that the preset reaches into are decoded. Null counts as left out."""
    for name, value in preset.items():
        given = fields.get(name)
        if isinstance(value, dict) and isinstance(given, Raw) and memoryview(given)[0] == ord("{"):
            given = _members(bytes(given))
        if isinstance(value, dict) and isinstance(given, dict):
            _apply(table := dict(given), value, always=always)
            fields[name] = table
        elif always or given is None or (isinstance(given, Raw) and bytes(memoryview(given)[:4]) == b"null"):
            fields[name] = value


class FormBody(Body):
    """A multipart form, whose `model` may come after a large file."""

    __slots__ = ("_boundary", "_parts", "_spans")

    def __init__(self, data: bytes, content_type: str) -> None:
        boundary = _parameters(content_type.encode(errors="surrogateescape")).get(b"boundary")
        if not content_type.lower().startswith("multipart/form-data") or not boundary:
            raise invalid("This route takes a multipart/form-data body with the fields file and model.")
        self._boundary, self._parts = boundary, _find_parts(data, boundary)
        # Of two fields with one name, the engine reads the last.
        self._spans = dict(self._parts)
        stream, model = (memoryview(data)[self._spans.get(name, slice(0))][:1000] for name in (b"stream", b"model"))
        fields = Fields(stream=bytes(stream).lower() in (b"true", b"1"))
        super().__init__(data, _required(bytes(model).decode(errors="replace")), fields)

    def _pieces(self, edits: Edits) -> Pieces:
        """A form's field holds text, so other values are given as JSON."""
        data, spans, delimiter = memoryview(self.data), self._spans, b"--" + self._boundary
        wanted = {name: value for name, value in edits.defaults.items() if name.encode() not in spans}
        first = 0 if self.data.startswith(delimiter) else self.data.index(b"\r\n" + delimiter) + 2
        changes = []
        for name, value in (wanted | edits.overrides | {"model": edits.model}).items():
            text = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
            head = b'Content-Disposition: form-data; name="%b"' % quote(name).encode()
            part = b"%b\r\n%b\r\n\r\n%b\r\n" % (delimiter, head, text)
            changes.append((span, text) if (span := spans.get(name.encode())) else (slice(first, first), part))
        pieces: list[bytes | memoryview] = []
        end = 0
        for span, text in sorted(changes, key=lambda change: change[0].start):
            pieces += data[end : span.start], text
            end = span.stop
        return [*pieces, data[end:]]

    def _lasting_pieces(self) -> Pieces:
        # A client draws a new boundary each time.
        data = memoryview(self.data)
        return [piece for name, span in self._parts for piece in (name, data[span])]


def _find_parts(data: bytes, boundary: bytes) -> list[tuple[bytes, slice]]:
    """The name of each field, and the position of its value."""
    found: list[tuple[bytes, slice]] = []
    delimiter = b"\r\n--" + boundary
    # The first delimiter may stand at the very start, without its line break.
    end = -2 if data.startswith(delimiter[2:]) else data.find(delimiter)
    for _ in range(_MAX_PARTS + 1):
        start = end + len(delimiter)
        if end != -1 and data.startswith(b"--", start):
            return found
        head_end = data.find(b"\r\n\r\n", start, start + _MAX_PART_HEAD)
        begins = end != -1 and data.startswith(b"\r\n", start)
        if begins and head_end == -1 and len(data) > start + _MAX_PART_HEAD:
            raise invalid(f"A part of the multipart body has more than {_MAX_PART_HEAD} bytes of headers.")
        if not begins or head_end == -1:
            raise invalid("The multipart body is cut short, or does not use the boundary in its Content-Type.")
        end = data.find(delimiter, head_end + 2)
        if name := _name_of_part(data[start:head_end]):
            found.append((name, slice(head_end + 4, max(end, head_end + 4))))
    raise invalid(f"The multipart body has more than {_MAX_PARTS} parts.")


def _name_of_part(head: bytes) -> bytes | None:
    lines = [line for line in head.split(b"\r\n") if line.lower().startswith(b"content-disposition:")]
    parameters = _parameters(lines[-1]) if lines else {}
    if any(name.startswith(b"name*") for name in parameters):
        # Parsers disagree on these, and the engine must not find a model other than the one that was checked.
        raise invalid('A part of the multipart body has an encoded name. Write it as name="...".')
    return parameters.get(b"name")


def _parameters(header: bytes) -> dict[bytes, bytes]:
    found = _PARAMETER.findall(header)
    return {name.lower(): re.sub(rb"\\(.)", rb"\1", quoted) or bare.strip() for name, quoted, bare in found}


def _required(model: str | None) -> str:
    if not model:
        raise invalid("model is required. GET /v1/models lists the names.", "model")
    return model
