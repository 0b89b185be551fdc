"""The tables inside a model's spec, and the readers of its less plain fields."""

import re
import shlex
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from attrs import field, frozen

from poold.domain import checks
from poold.domain.checks import FieldError, must_be, not_negative
from poold.domain.codec import OMIT_IF_EMPTY
from poold.domain.presets import check_table


@frozen(kw_only=True)
class SleepOverrides:
    enabled: bool = field(default=True, metadata=OMIT_IF_EMPTY)
    """Without it, the engine starts without sleep mode, and is unloaded in place of sleeping."""
    level1_after_s: float | None = field(default=None, validator=not_negative)
    level2_after_s: float | None = field(default=None, validator=not_negative)
    unload_after_s: float | None = field(default=None, validator=not_negative)
    min_awake_s: float | None = field(default=None, validator=not_negative)
    allow_level2: bool | None = None
    """By default, quantized, LoRA and speculating models and those with no usable probe skip level 2."""


def check_base_url(_: object, attribute: Any, value: str | None) -> None:
    """The value is not shown, since it may hold a secret."""
    if value is not None and not _is_base_url(value):
        problem = "must be a base such as https://api.example.com/v1, with no user or fragment. A key goes in api_key"
        raise FieldError(attribute.name, problem)
    if value and with_query(value, query_of(value)) != value:
        raise FieldError(attribute.name, "must write its query as in ?a=1&b=2, with each name once")


def _is_base_url(text: str) -> bool:
    with suppress(ValueError):
        url = urlsplit(text)
        is_plain = re.fullmatch(r"https?://[!-~]+", text) and "@" not in url.netloc and "#" not in text
        return bool(is_plain and url.hostname and url.port != 0)
    return False


def query_of(url: str | None) -> dict[str, str]:
    """The names and values stay encoded."""
    pairs = (each.partition("=") for each in (url or "").partition("?")[2].split("&"))
    return {name: value for name, _, value in pairs if name}


def with_query(url: str, query: dict[str, str]) -> str:
    return url.partition("?")[0] + ("?" if query else "") + "&".join(map("=".join, query.items()))


_request_path = must_be("a path that begins with /", lambda path: re.fullmatch(r"/[!-~]*", path))


@frozen(kw_only=True)
class ServerCall:
    """A POST that poold sends to a command's server."""

    path: str = field(validator=_request_path)
    body: dict[str, Any] | None = field(default=None, validator=check_table)
    headers: dict[str, str] = field(factory=dict, repr=False, validator=checks.http_headers)


# Text that is copied from a web page can also hold spaces of no width.
_BLANKS = r"[\s\u200b-\u200d\u2060\ufeff]+"


def words_of(item: object) -> list[object]:
    """An item of `args` such as "--dtype half" or " --enforce-eager" is a word that the engine cannot read."""
    if not isinstance(item, str):
        return [item]
    if indent := re.match(rf"{_BLANKS}(?=--?[A-Za-z])", item):
        item = item[indent.end() :].rstrip()
    found = re.fullmatch(r"(--?[A-Za-z][\w.-]*(?:=\w\S*(?=\s+--))?)\s+(.*)", item, re.S)
    if not found:
        return [item]
    flag, rest = found[1], found[2].strip()
    try:
        return [flag, *([rest] if rest.startswith(("{", "[")) else shlex.split(rest))]
    except ValueError as error:
        raise FieldError("args", f"holds {checks.shown(item)}, which cannot be split into words: {error}") from None
