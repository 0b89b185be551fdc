"""Reads LiteLLM's config: the files that it includes, and its references to the environment."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from poold.cli.importers.draft import Note
from poold.cli.importers.yaml_file import items, read_yaml, table, text
from poold.domain.errors import invalid

# LiteLLM does not expand ${NAME}, but such files are passed through envsubst.
_IN_TEXT = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}")
_WHOLE = re.compile(r"os\.environ/(\w+)|\$\{(\w+)(?::?-[^}]*)?\}")


class LeftOut(Exception):
    """A model or a key cannot be carried over. The message is a clause that says why."""


class UnsetVariable(LeftOut):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not set")
        self.name = name


def read_config(file: Path, note: Note) -> dict[str, Any]:
    """An included file adds to the lists at the top, and replaces anything else."""
    config: dict[str, Any] = {}
    files = [file.absolute()]
    for each in files:
        document, repeats = read_yaml(each)
        for repeat in repeats:
            note(f"{each.name}, {repeat}. The last one counts, as in LiteLLM.")
        document = table(document, str(each))
        for name in map(text, items(document.pop("include", None))):
            places = [folder.joinpath(name).resolve() for folder in (each.parent, file.absolute().parent)]
            if (found := next(filter(Path.exists, places), places[0])) not in map(Path.resolve, files):
                files.append(found)
        for key, value in document.items():
            are_lists = isinstance(value, list) and isinstance(config.get(key), list)
            config[key] = config[key] + value if are_lists else value
    if not config.keys() & {"model_list", "general_settings", "litellm_settings", "router_settings"}:
        raise invalid(f"{file} has no model_list. Give LiteLLM's config.yaml.")
    return config


def variable_in(value: object) -> str | None:
    found = _WHOLE.fullmatch(text(value).strip())
    return found and (found[1] or found[2])


class Variables:
    """The environment, with the config's own `environment_variables` over it."""

    def __init__(self, environ: Mapping[str, str], own: Mapping[str, Any]) -> None:
        self._values = dict(environ)
        for name, value in own.items():
            self._values[name] = self._values.get(other, "") if (other := variable_in(value)) else text(value)

    def get(self, name: str) -> str:
        return self._values.get(name, "")

    def expand(self, value: Any) -> Any:
        """Raises `UnsetVariable`."""
        if not isinstance(value, str):
            return value
        if value.startswith("os.environ/"):
            return self._needed(value.removeprefix("os.environ/").strip())
        return _IN_TEXT.sub(lambda found: self._needed(found[1], found[2]), value)

    def unset_in(self, values: Iterable[object]) -> list[str]:
        names = []
        for value in values:
            try:
                self.expand(value)
            except UnsetVariable as unset:
                names.append(unset.name)
        return names

    def _needed(self, name: str, default: str | None = None) -> str:
        if not (value := self.get(name) or default):
            raise UnsetVariable(name)
        return value
