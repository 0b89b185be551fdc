"""Reads the few fields of a body that routing needs. The body itself is relayed unchanged."""

import hashlib
import re
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw

from poold.domain.codec import not_json
from poold.domain.endpoints import RESPONSES, Endpoint
from poold.domain.errors import invalid
from poold.domain.presets import Preset
from poold.router.admission.tokens import guess_tokens

_BOM = b"\xef\xbb\xbf"
_PARAMETER = re.compile(rb""";\s*+([^\s;=]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^;]*+))""")
_LARGE = 64 * 1024
_MAX_PARTS = 200
_MAX_PART_HEAD = 4 * 1024


class Fields(msgspec.Struct, gc=False):
    """A `Raw` is a view into the body, so a long prompt is neither copied nor decoded."""

    model: str | None = None
    stream: Any = None
    stream_options: Any = None
    user: Any = None
    previous_response_id: Any = None
    background: Any = None
    system: Raw = Raw()
    instructions: Raw = Raw()
    messages: Raw = Raw()
    prompt: Raw = Raw()
    input: Raw = Raw()
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    n: Any = None
    prompt_cache_key: Any = None


_OPTIONS = [each.name for each in msgspec.structs.fields(Fields) if each.type is Any]
_RawFields = msgspec.defstruct("_RawFields", [(name, Raw, Raw()) for name in _OPTIONS], bases=(Fields,))

_decode_fields = msgspec.json.Decoder(Fields).decode
_decode_raw_fields = msgspec.json.Decoder(_RawFields).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


def _fields_of_large(data: bytes) -> Fields:
    """An option of absurd length is skipped, since its decoded form could take thirty times its size."""
    raw = _decode_raw_fields(data)
    values = msgspec.structs.asdict(raw)
    for name in _OPTIONS:
        values[name] = msgspec.json.decode(values[name]) if 0 < len(values[name]) <= _LARGE else None
    return Fields(**values)


class _Body:
    __slots__ = ("_tokens", "data", "fields", "model")

    data: bytes
    fields: Fields
    model: str
    _tokens: int | None

    @property
    def guessed_tokens(self) -> int:
        if self._tokens is None:
            self._tokens = guess_tokens(self.data)
        return self._tokens

    def drop(self) -> None:
        """Let go of the bytes, and keep what accounting needs."""
        if len(self.data) > _LARGE:
            self._tokens = self.guessed_tokens
            self.data, self.fields = b"", Fields(**{name: getattr(self.fields, name) for name in _OPTIONS})


class JsonBody(_Body):
    __slots__ = ()

    def __init__(self, data: bytes, endpoint: Endpoint) -> None:
        self.data, self._tokens = data.removeprefix(_BOM), None
        try:
            self.fields = fields = (_decode_fields if len(data) <= _LARGE else _fields_of_large)(self.data)
        except msgspec.ValidationError as error:
            if "$.model" in str(error):
                raise invalid("model must be text: the name of a model.", "model") from None
            raise (not_json(error) if "$." in str(error) else invalid("The body must be a JSON object.")) from None
        except (ValueError, RecursionError) as error:
            raise not_json(error) from None
        self.model = _required(fields.model)
        if endpoint is RESPONSES and (fields.previous_response_id or fields.background):
            param = "background" if fields.background else "previous_response_id"
            raise invalid(f"{param} needs stored responses, and poold keeps none. Send the whole input.", param)

    def for_model(self, model: str) -> bytes:
        return self.data if model == self.model else with_members(self.data, model=model)

    def with_presets(self, model: str, defaults: Preset, overrides: Preset) -> bytes:
        fields: dict[str, Any] = members(self.data)
        _apply(fields, defaults, always=False)
        _apply(fields, overrides, always=True)
        return msgspec.json.encode(fields | {"model": model})

    def fingerprint(self) -> bytes:
        """The same for a request that is sent again."""
        return hashlib.sha256(self.data).digest()


class RawBody(_Body):
    """The body of a request whose path names the model."""

    __slots__ = ()

    def __init__(self, data: bytes, model: str) -> None:
        self.data, self.model, self.fields, self._tokens = data, model, Fields(), 0

    def for_model(self, model: str) -> bytes:
        return self.data

    def with_presets(self, model: str, defaults: Preset, overrides: Preset) -> bytes:
        return self.data

    def fingerprint(self) -> bytes:
        return hashlib.sha256(self.data).digest()


def _apply(fields: dict[str, Any], preset: Preset, *, always: bool) -> None:
    """Only the tables that the preset reaches into are decoded. Null counts as left out."""
    for name, value in preset.items():
        given = fields.get(name)
        if isinstance(value, dict) and isinstance(given, Raw) and memoryview(given)[0] == ord("{"):
            given = members(bytes(given))
        if isinstance(value, dict) and isinstance(given, dict):
            _apply(table := dict(given), value, always=always)
            fields[name] = table
        elif always or given is None or given == Raw(b"null"):
            fields[name] = value


def members(data: bytes) -> dict[str, Raw]:
    try:
        return _decode_members(data)
    except (ValueError, RecursionError) as error:
        raise not_json(error) from None


def with_members(data: bytes, **changes: object) -> bytes:
    """The JSON object with some members set, and the values of all others byte for byte as they were."""
    return msgspec.json.encode(members(data) | changes)


class FormBody(_Body):
    """A multipart form, whose `model` may come after a large file."""

    __slots__ = ("_boundary", "_span")

    def __init__(self, data: bytes, content_type: str) -> None:
        boundary = _parameters(content_type.encode(errors="surrogateescape")).get(b"boundary")
        if not content_type.lower().startswith("multipart/form-data") or not boundary:
            raise invalid("This route takes a multipart/form-data body with the fields file and model.")
        self.data, self._boundary, self._tokens = data, boundary, 0
        spans = _find_fields(data, boundary)
        streams = (span := spans.get(b"stream")) and data[span][:10].lower() in (b"true", b"1")
        self.fields = Fields(stream=True if streams else None)
        self._span = spans.get(b"model", slice(0, 0))
        self.model = _required(data[self._span][:1000].decode(errors="replace"))

    def for_model(self, model: str) -> bytes:
        if model == self.model:
            return self.data
        return self.data[: self._span.start] + model.encode() + self.data[self._span.stop :]

    def with_presets(self, model: str, defaults: Preset, overrides: Preset) -> bytes:
        """A form's field holds text, so other values are given as JSON."""
        data = self.for_model(model)
        spans, added = _find_fields(data, self._boundary), b""
        wanted = {name: value for name, value in defaults.items() if name.encode() not in spans} | overrides
        texts = {
            name.encode(): each.encode() if isinstance(each, str) else msgspec.json.encode(each)
            for name, each in wanted.items()
        }
        for name in sorted(texts, key=lambda name: -spans.get(name, slice(0, 0)).start):
            if span := spans.get(name):
                data = b"".join((data[: span.start], texts[name], data[span.stop :]))
            else:
                head = b'Content-Disposition: form-data; name="%b"' % quote(name).encode()
                added += b"--%b\r\n%b\r\n\r\n%b\r\n" % (self._boundary, head, texts[name])
        first = 0 if data.startswith(b"--" + self._boundary) else data.index(b"\r\n--" + self._boundary) + 2
        return b"".join((data[:first], added, data[first:]))

    def fingerprint(self) -> bytes:
        # A client draws a new boundary each time.
        return hashlib.sha256(self.data.replace(self._boundary, b"")).digest()


def _find_fields(data: bytes, boundary: bytes) -> dict[bytes, slice]:
    """The position of the last field of each name, which is the one that the engine reads."""
    found: dict[bytes, slice] = {}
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
            found[name] = slice(head_end + 4, max(end, head_end + 4))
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
