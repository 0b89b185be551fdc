"""Turns JSON and TOML values into attrs classes and back.

What people write is read strictly. What daemons write may come from a newer version, so an unknown field is skipped.
"""

import base64
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Annotated, Any, TypeVar, get_args, get_origin

import attrs
import cattrs
import cattrs.cols
import msgspec
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn

from poold.domain.checks import FieldError, did_you_mean, shown
from poold.domain.errors import PoolError, invalid
from poold.domain.gpus import GpuSet

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]

OMIT_IF_EMPTY = {"omit_if_default": True}
"""Metadata for a field that a reply leaves out when it has nothing to say."""


def read_strictly(value: object, cls: type[T], at: str = "") -> T:
    """Read what a person wrote. `at` is the path to this value, for error messages."""
    return _read(_STRICT, value, cls, at)


def read(value: object, cls: type[T]) -> T:
    """Read what a daemon wrote."""
    return _read(_TOLERANT, value, cls, "")


def write(value: object) -> Any:
    return _TOLERANT.unstructure(value)


def write_briefly(value: object) -> Any:
    """Leaves defaults out, so that versions with more or fewer fields read the result alike."""
    return _STRICT.unstructure(value)


def parse_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (ValueError, RecursionError) as error:
        raise not_json(error) from None


def not_json(error: Exception) -> PoolError:
    if isinstance(error, RecursionError):
        return invalid("The JSON is nested too deeply.")
    return invalid(f"The body is not valid JSON: {error}.")


def to_json(value: object) -> bytes:
    return msgspec.json.encode(write(value))


def from_json(data: bytes, cls: type[T]) -> T:
    return read(parse_json(data), cls)


def _read(converter: cattrs.Converter, value: object, cls: type[T], at: str) -> T:
    try:
        return converter.structure(value, cls)
    except (cattrs.BaseValidationError, ValueError) as error:
        raise _explain(error, at) from None


def _explain(error: BaseException, at: str) -> PoolError:
    """The first error in cattrs's tree of errors, as one sentence."""
    if isinstance(error, cattrs.BaseValidationError):
        # A misspelt field also makes the intended field missing. The misspelling is the more useful error.
        first = min(error.exceptions, key=lambda inner: not isinstance(inner, cattrs.ForbiddenExtraKeysError))
        for note in getattr(first, "__notes__", ()):
            if isinstance(note, cattrs.AttributeValidationNote):
                at = path_to(at, note.name)
            elif isinstance(note, cattrs.IterableValidationNote):
                at = f"{at}[{note.index}]" if isinstance(note.index, int) else path_to(at, str(note.index))
        return _explain(first, at)
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        key = min(error.extra_fields)
        known = [field.name for field in attrs.fields(error.cl)]
        hint = did_you_mean(key, known) or f" Known here: {', '.join(known) or 'none'}."
        return invalid(f"{path_to(at, key)} is not a known key.{hint}", path_to(at, key))
    if isinstance(error, FieldError):
        at, problem = path_to(at, error.field), error.problem
    else:
        problem = "is required" if isinstance(error, KeyError) else str(error)
    return invalid(f"{at or 'The value'} {problem}.", at or None)


def path_to(parent: str, key: str) -> str:
    step = key if key.isidentifier() and len(key) <= 80 else shown(key)
    return f"{parent}.{step}" if parent else step


def _wrong_type(wanted: str, value: object) -> ValueError:
    # The value itself is left out, as it may be a secret.
    kinds = {bool: "true or false", int: "a number", float: "a fraction", list: "a list", dict: "a table"}
    got = "text in quotes" if isinstance(value, str) else kinds.get(type(value), "null")
    return ValueError(f"must be {wanted}, not {got}")


def _text(value: object, _: type) -> str:
    if not isinstance(value, str):
        raise _wrong_type("text in quotes", value)
    if "\0" in value:
        raise ValueError("must not hold a NUL character")
    return value


def _whole_number(value: object, _: type) -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int:
        raise _wrong_type("a whole number", value)
    if abs(value) >= 1 << 63:
        raise ValueError("is too large")
    return value


def _number(value: object, _: type) -> float:
    if type(value) is not int and type(value) is not float:
        raise _wrong_type("a number", value)
    if not abs(value) < 1e18:
        raise ValueError("is too large")
    return float(value)


def _boolean(value: object, _: type) -> bool:
    if not isinstance(value, bool):
        raise _wrong_type("true or false", value)
    return value


def _one_of(value: object, choices: Sequence[T]) -> T:
    for choice in choices:
        # True equals 1, but is no level.
        if value == choice and not isinstance(value, bool | float):
            return choice
    known = ", ".join(repr(getattr(each, "value", each)) for each in choices)
    raise ValueError(f"must be one of {known}, not {shown(value)}")


def _only(shape: type | tuple[type, ...], wanted: str, hook: _Hook) -> _Hook:
    """Checks the value's type first. cattrs alone would read a string as a list of its letters."""

    def structure(value: Any, cls: Any) -> Any:
        if not isinstance(value, shape):
            raise _wrong_type(wanted, value)
        return hook(value, cls)

    return structure


def _after(respell: Callable[[Any], Any], hook: _Hook) -> _Hook:
    return lambda value, cls: hook(respell(value), cls)


def _converter(*, strict: bool) -> cattrs.Converter:
    converter = cattrs.Converter(omit_if_default=strict, unstruct_collection_overrides={tuple: list})

    def record(cls: Any) -> _Hook:
        hook: _Hook = make_dict_structure_fn(cls, converter, _cattrs_forbid_extra_keys=strict)
        # A class may accept older or shorter spellings of its fields. What is stored is never taken as input.
        for name in ("respell", "respell_input") if strict else ("respell",):
            if respell := getattr(cls, name, None):
                hook = _after(respell, hook)
        return _only(dict, "a table", hook)

    def brief_record(cls: Any) -> Callable[[Any], Any]:
        omitted: dict[str, Any] = {
            each.name: cattrs.override(**each.metadata) for each in attrs.fields(cls) if each.metadata
        }
        return make_dict_unstructure_fn(cls, converter, _cattrs_omit_if_default=strict, **omitted)

    def sequence(cls: Any) -> _Hook:
        return _only((list, tuple), "a list", cattrs.cols.homogenous_tuple_structure_factory(cls, converter))

    def mapping(cls: Any) -> _Hook:
        return _only(dict, "a table", cattrs.cols.mapping_structure_factory(cls, converter))

    def choice(value: object, cls: Any) -> object:
        return _one_of(value, get_args(cls)[1].choices())

    def or_member(hook: _Hook) -> _Hook:
        """Enums derive from str or int, so they arrive at those types' hooks."""
        return lambda value, cls: _one_of(value, list(cls)) if issubclass(cls, Enum) else hook(value, cls)

    converter.register_structure_hook_func(_generic(Annotated), choice)
    converter.register_unstructure_hook_func(_generic(Annotated), str)
    converter.register_structure_hook_factory(attrs.has, record)
    converter.register_unstructure_hook_factory(attrs.has, brief_record)
    converter.register_structure_hook_factory(_generic(tuple), sequence)
    converter.register_structure_hook_factory(_generic(dict), mapping)
    scalars: dict[type, _Hook] = {str: _text, int: _whole_number, float: _number, bool: _boolean}
    for cls, hook in scalars.items():
        converter.register_structure_hook(cls, or_member(hook))
    converter.register_structure_hook(bytes, lambda value, _: base64.b64decode(_text(value, str), validate=True))
    converter.register_unstructure_hook(bytes, lambda value: base64.b64encode(value).decode())
    converter.register_structure_hook(GpuSet, lambda value, _: GpuSet.parse(value))
    converter.register_unstructure_hook(GpuSet, str)
    return converter


def _generic(origin: object) -> Callable[[Any], bool]:
    return lambda cls: get_origin(cls) is origin


_STRICT = _converter(strict=True)
_TOLERANT = _converter(strict=False)
