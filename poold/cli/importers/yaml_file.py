"""Reads another program's YAML, and takes its values apart."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from poold.domain.checks import shown
from poold.domain.errors import invalid

_YAML = "tag:yaml.org,2002:"
_MOST_VALUES = 1_000_000
# As in YAML 1.2, `on`, `no`, 8080:80 and dates are text, and 1e-3 is a number.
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

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.repeats: list[str] = []
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Anchors can make a small file stand for a huge or an endless one."""
        is_alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
        assert node
        if not is_alias:
            parts = [] if isinstance(node, yaml.ScalarNode) else node.value
            self._sizes[node] = 1 + sum(self._sizes[each[1] if isinstance(each, tuple) else each] for each in parts)
        if self._sizes.get(node, _MOST_VALUES) >= _MOST_VALUES:
            problem = "an anchor refers to itself, or the file stands for far too many values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keys are names, so 3.10 stays as it was typed."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_YAML}merge":
                if key.value in seen:
                    self.repeats.append(f"line {key.start_mark.line + 1}: {shown(key.value)} is given twice")
                key.tag = f"{_YAML}str"
                seen.add(key.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            problem = f"a value is no {node.tag.replace(_YAML, '!!')}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def read_yaml(file: Path) -> tuple[Any, list[str]]:
    """The document, and a clause for each key that replaces an earlier one."""
    try:
        loader = _Loader(file.read_bytes())
        return loader.get_single_data(), loader.repeats
    except OSError as error:
        raise invalid(f"{file}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise invalid(f"{file} is not valid YAML{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise invalid(f"{file} is not text in UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise invalid(f"{file} is nested too deeply.") from None


def table(value: object, at: str) -> dict[str, Any]:
    """A copy, from which the caller removes each key that it carries over."""
    if not isinstance(value, dict | None):
        raise invalid(f"{at} must be a table of names and values.")
    return dict(value or {})


def items(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def text(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def number(value: Any) -> Any:
    """A number may stand in quotes. Any other value is returned as it is, for a later check to name."""
    found = isinstance(value, str) and re.fullmatch(r"\s*(-?\d(?:_?\d){0,17})(\.\d*)?([eE][-+]?\d{1,2})?\s*", value)
    return value if not found else float(value) if found[2] or found[3] else int(found[1])
