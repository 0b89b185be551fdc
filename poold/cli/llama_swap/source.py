"""Reads llama-swap's YAML: its values, its macros and its command lines."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from poold.domain.checks import shown
from poold.domain.errors import invalid

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_QUOTED_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?<!\S)#[^\n]*""", re.DOTALL)
_DEEPEST = 30
_MOST_EXPANDED = 1 << 20
_YAML = "tag:yaml.org,2002:"
# llama-swap reads YAML 1.2, in which `on`, `no`, 8080:80 and dates are text, and 1e-3 is a number.
_PLAIN_SCALARS = {
    "merge": r"<<",
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,18})",
    "float": r"[-+]?([0-9]*\.[0-9]+|[0-9]+\.|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_YAML + kind, re.compile(f"(?:{pattern})$")) for kind, pattern in _PLAIN_SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keys are names, so 3.10 stays as it was typed. A repeated one would silently replace a model."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_YAML}merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{shown(key.value)} is given twice", problem_mark=key.start_mark
                    )
                key.tag = f"{_YAML}str"
                seen.add(key.value)
        return node


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        document = yaml.load(file.read_bytes(), _Loader)
    except OSError as error:
        raise invalid(f"{file}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise invalid(f"{file} is not valid YAML{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise invalid(f"{file} is not text in UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise invalid(f"{file} is nested too deeply.") from None
    if not (isinstance(document, dict) and (document.get("models") or document.get("peers"))):
        raise invalid(f"{file} has neither models nor peers. Give llama-swap's config.yaml.")
    return document


def table(value: object, at: str) -> dict[str, Any]:
    """A copy, from which the caller removes each key that it carries over."""
    if not isinstance(value, dict | None):
        raise invalid(f"{at} must be a table of names and values.")
    return dict(value or {})


def items(value: object) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def text(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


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

    def words(self, command: Any, at: str) -> list[str]:
        if isinstance(command, list):
            return list(map(text, self.expand(command, at)))
        # YAML folds the line break after a backslash into a space, unless the text is a block.
        line = re.sub(r"(?<!\S)\\(?=\s|$)|\\[ \t]*\n", " ", text(self.expand(command, at, is_command=True)))
        try:
            return shlex.split(line)
        except ValueError as error:
            raise invalid(f"{at} cannot be split into words: {error}.") from None
