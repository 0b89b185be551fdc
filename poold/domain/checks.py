"""Validators for attrs fields, whose messages are written for the person who typed the value."""

import difflib
import ipaddress
import re
import unicodedata
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import filterfalse
from typing import Any
from urllib.parse import urlsplit

from attrs import Attribute, frozen

Check = Callable[[Any, "Attribute[Any]", Any], None]

_MOST_COMPARED = 100
MAX_NAME_LENGTH = 200
_NAME = re.compile(r"\w[\w.:@+-]*(/\w[\w.:@+-]*)*")


class FieldError(ValueError):
    """A field's value is wrong. `problem` continues a sentence that begins with the field's name."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field
        self.problem = problem


@frozen
class OneOf:
    """Annotates a text field whose values are known only at run time. The codec treats the field as an enum."""

    choices: Callable[[], Sequence[str]]


def shown(value: object) -> str:
    """A user's value, quoted and shortened, so that it is safe to put into a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    word = word[:MAX_NAME_LENGTH]
    # Comparing with thousands of names would block the event loop, so only the nearest in sort order are compared.
    names = sorted(choices)
    start = max(min(bisect(names, word) - _MOST_COMPARED // 2, len(names) - _MOST_COMPARED), 0)
    close = difflib.get_close_matches(word, names[start : start + _MOST_COMPARED], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def must_be(wanted: str, holds: Callable[[Any], object]) -> Check:
    """Makes a validator. None always passes, since the field's type says whether it is optional."""

    def check(_: object, field: "Attribute[Any]", value: Any) -> None:
        if value is not None and not holds(value):
            raise FieldError(field.name, f"must be {wanted}, not {shown(value)}")

    return check


def between(low: float, high: float) -> Check:
    return must_be(f"from {low} to {high}", lambda value: low <= value <= high)


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_LENGTH and _NAME.fullmatch(text) is not None


def is_day(text: str) -> bool:
    return re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text) is not None


def with_unix_times(fields: dict[str, Any], *times: str) -> dict[str, Any]:
    """Such a field may also be an ISO 8601 date or time, which is in UTC unless it says otherwise."""
    for field in times:
        if isinstance(text := fields.get(field), str):
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                problem = f"must be Unix time or a date such as '2030-01-31', not {shown(text)}"
                raise FieldError(field, problem) from None
            fields = fields | {field: moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()}
    return fields


def networks(_: object, attribute: Any, values: Iterable[str]) -> None:
    for each in values:
        try:
            ipaddress.ip_network(each)
        except ValueError as error:
            problem = f"must be addresses or networks such as '10.1.0.0/16', but {str(error)[:200]}"
            raise FieldError(attribute.name, problem) from None


def secrets(_: object, attribute: Any, value: str | tuple[str, ...] | None) -> None:
    """Unlike other checks, this one must not show the value."""
    for each in () if value is None else [value] if isinstance(value, str) else value:
        if not re.fullmatch(r"[!-~]+", each):
            raise FieldError(attribute.name, "must be ASCII text without spaces, and not empty")


def http_url(_: object, attribute: Any, value: str | None) -> None:
    """The value is not shown, since a URL can hold a secret."""
    with suppress(ValueError):
        if value is None or ((url := urlsplit(value)).scheme in ("http", "https") and url.hostname and url.port != 0):
            return
    raise FieldError(attribute.name, "must be a URL that begins with http:// or https://")


def http_headers(_: object, attribute: Any, headers: dict[str, str]) -> None:
    for name, value in headers.items():
        if not (re.fullmatch(r"[A-Za-z0-9_-]+", name) and re.fullmatch(r"[ -~]*", value)):
            raise FieldError(attribute.name, f"must give {shown(name)} a header's name and one line of ASCII")


def name(_: object, attribute: Any, value: Any) -> None:
    if value is not None and not is_name(value):
        raise FieldError(attribute.name, f"must be a name, but {_why_no_name(value)}")


def names(_: object, attribute: Any, values: Any) -> None:
    for value in filterfalse(is_name, values or ()):
        raise FieldError(attribute.name, f"must be made of names, but {_why_no_name(value)}")


def _why_no_name(text: str) -> str:
    if not text.strip():
        return "it is empty"
    if len(text) > MAX_NAME_LENGTH:
        return f"{shown(text)} is longer than {MAX_NAME_LENGTH} characters"
    if odd := re.search(r"[^\w.:@+/-]", text):
        what = "a space" if odd[0] == " " else ascii(odd[0]) if unicodedata.combining(odd[0]) else repr(odd[0])
        return f"{shown(text)} has {what}. Use letters, digits and . : @ + - _ /"
    return f"{shown(text)} does not have a letter or a digit at its start and after each slash"


positive = must_be("above 0", lambda value: value > 0)
not_negative = must_be("0 or more", lambda value: value >= 0)
port = between(1, 65535)
image = must_be("an image such as 'org/name:tag'", re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII).fullmatch)
