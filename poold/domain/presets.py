"""`defaults` and `overrides`: members that poold sets in a request's body."""

from collections.abc import Mapping
from typing import Any

from poold.domain.checks import FieldError

Preset = dict[str, Any]

# The router acts on these before it applies a preset.
_RESERVED = ("model", "stream", "stream_options")
_DEEPEST = 20


def check_preset(_: object, attribute: Any, preset: Preset) -> None:
    for name in _RESERVED:
        if name in preset:
            raise FieldError(attribute.name, f"must not set {name}, which is the client's to choose")
    check_table(_, attribute, preset)


def check_table(_: object, attribute: Any, table: Preset | None) -> None:
    if table is not None and not _is_plain(table, _DEEPEST):
        kinds = "text, finite numbers, true, false, lists and tables"
        raise FieldError(attribute.name, f"must hold only {kinds}, at most {_DEEPEST} deep. Put a date in quotes")


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> Preset:
    """Tables are merged. Any other value of `over` replaces that of `under`."""
    result = dict(under)
    for name, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if both_tables else value
    return result


def _is_plain(value: object, depth: int) -> bool:
    """Whether both JSON and TOML can hold the value, so that it can be sent and exported."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(each, depth - 1) for each in inner)
    return isinstance(value, str | int | float) and (isinstance(value, str) or abs(value) < 1 << 63)
