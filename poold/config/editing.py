"""Sets keys in the text of a config file, and keeps its comments."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress

import tomli_w
import tomlkit
from tomlkit.exceptions import TOMLKitError

from poold.domain.errors import invalid


def with_setting(text: str, table: str, key: str, value: object) -> str:
    """The result is read back, so it is known to differ from `text` in this key alone."""
    wanted = tomllib.loads(text)
    wanted.setdefault(table, {})[key] = value
    for edited in _edits(text, table, key, value):
        with suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(edited) == wanted:
                return edited
    raise invalid(f"{table}.{key} cannot be set in the config file. Put that table's keys under a line [{table}].")


def _edits(text: str, table: str, key: str, value: object) -> Iterator[str]:
    yield text
    # At the end of its table, a new key could stand under a commented table, and move there when that is uncommented.
    for header in re.finditer(rf"""^[ \t]*\[[ \t]*["']?{table}["']?[ \t]*\].*\n""", text, re.MULTILINE):
        yield text[: header.end()] + tomli_w.dumps({key: value}) + text[header.end() :]
    with suppress(TOMLKitError):
        document = tomlkit.parse(text)
        document.setdefault(table, tomlkit.table())[key] = value
        yield tomlkit.dumps(document)
