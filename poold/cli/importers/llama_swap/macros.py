"""Expands llama-swap's macros, and splits its command lines."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from poold.cli.importers.draft import Note
from poold.cli.importers.yaml_file import text
from poold.domain.errors import invalid

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_QUOTED = r"""(?P<quoted>"(?:\\.|[^"\\])*"|'[^']*')"""
_QUOTED_OR_COMMENT = re.compile(rf"({_QUOTED}|\\.)|(?<!\S)#[^\n]*", re.DOTALL)
# YAML folds the line break after a backslash into a space, unless the text is a block.
_BACKSLASHES = re.compile(
    rf"""{_QUOTED}|(?P<windows>(?<![^\s=])[A-Za-z]:\\[^\s"']+)|(?P<joint>(?<!\S)\\(?=\s|$)|\\[ \t]*\n)|\\(?P<one>.)"""
)
_DEEPEST = 30
_MOST_EXPANDED = 1 << 20


class Macros:
    def __init__(self, values: Mapping[str, Any], environ: Mapping[str, str]) -> None:
        self._values = values
        self._environ = environ
        self._left = _MOST_EXPANDED

    def beside(self, values: Mapping[str, Any]) -> "Macros":
        return Macros({**self._values, **values}, self._environ)

    def expand(self, value: Any, at: str, *, is_command: bool = False, depth: int = 0) -> Any:
        """A value that is one macro and nothing else keeps that macro's type."""
        self._left -= len(value) + 10 if isinstance(value, str) else 10
        if depth > _DEEPEST or self._left < 0:
            raise invalid(f"{at} has no end: a macro or an anchor in it refers to itself, or it is far too large.")

        def inner(each: Any) -> Any:
            return self.expand(each, at, is_command=is_command, depth=depth + 1)

        def lookup(name: str) -> Any:
            if name.startswith("env."):
                if name[4:] not in self._environ:
                    raise invalid(f"{at} uses ${{{name}}}. Set {name[4:]} in the environment, and import again.")
                return self._environ[name[4:]]
            if name not in self._values:
                raise invalid(f"{at} uses ${{{name}}}, which is not among the macros.")
            return inner(self._values[name])

        if isinstance(value, dict):
            return {text(inner(name)): inner(each) for name, each in value.items()}
        if not isinstance(value, str):
            return list(map(inner, value)) if isinstance(value, list) else value
        if is_command:
            # A comment may name a macro that does not exist.
            value = _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", value)
        whole = _MACRO.fullmatch(value)
        return lookup(whole[1]) if whole else _MACRO.sub(lambda found: text(lookup(found[1])), value)

    def words(self, command: Any, at: str, note: Note) -> list[str]:
        if isinstance(command, list):
            return list(map(text, self.expand(command, at)))
        line = _BACKSLASHES.sub(lambda found: _for_shlex(found, note), text(self.expand(command, at, is_command=True)))
        try:
            return shlex.split(line)
        except ValueError as error:
            raise invalid(f"{at} cannot be split into words: {error}.") from None


def _for_shlex(found: re.Match[str], note: Note) -> str:
    """Makes shlex read a backslash as llama-swap does."""
    if found["joint"]:
        return " "
    if found["windows"]:
        note("A path with backslashes is kept as it is, but is one of Windows. Give the file's path on this host.")
        return shlex.quote(found[0])
    if found[0].startswith('"'):
        return re.sub(r"\\([$`])|\\\n|(\\.)", lambda escape: escape[1] or escape[2] or "", found[0])
    if found["one"] and found["one"] not in " \"'\\":
        note("A backslash outside quotes is dropped, as llama-swap drops it. If the server needs it, put it back.")
    return found[0]
