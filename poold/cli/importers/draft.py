"""The config that an import builds, and the notes on what it lacks."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain, count
from typing import Any
from unicodedata import normalize

from poold.cli.importers.yaml_file import number
from poold.domain import codec
from poold.domain.checks import MAX_NAME_LENGTH, is_name, shown
from poold.domain.errors import PoolError
from poold.domain.splits import Split
from poold.models.spec import ModelSpec

Note = Callable[[str], None]

_ESSENTIAL = ("engine", "command", "url", "model_name", "model_path", "memory_gib", "gpu_memory_utilization")
_DEFINITIONS = ("models", "splits", "teams", "keys")
# A service refuses these in quotes, and a variable's value is always text.
_NUMERIC = ("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "presence_penalty", "frequency_penalty")


class ConfigDraft:
    """Whatever poold would refuse is left out and named, so that the result always loads."""

    def __init__(self) -> None:
        self.tables: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.names: set[str] = set()
        """Those that models, their aliases and splits have claimed."""
        self._notes: dict[str, dict[str, None]] = {}

    @property
    def config(self) -> dict[str, dict[str, Any]]:
        """The settings come before the definitions."""
        order = (*(name for name in self.tables if name not in _DEFINITIONS), *_DEFINITIONS)
        return {name: self.tables[name] for name in order if self.tables.get(name)}

    @property
    def notes(self) -> list[str]:
        """Each sentence once, after all the places that it is about."""
        return [f"{', '.join(at)}: {sentence}" if any(at) else sentence for sentence, at in self._notes.items()]

    def noting(self, at: str = "") -> Note:
        return lambda sentence: self._notes.setdefault(sentence, {}).setdefault(at)

    def claim(self, name: str, note: Note, *, must: bool = False) -> str:
        """A free name that poold allows. Unless it `must` give one, the result is empty if the name is taken."""
        if allowed_name(name) in self.names and not must:
            note(f"The name {shown(name)} is in use already, and is not carried over.")
            return ""
        if (free := claim_among(self.names, name)) != name:
            note(f"The name {shown(name)} cannot be used, so clients must ask for {free!r}.")
        return free

    def put_model(self, alias: str, fields: dict[str, Any], note: Note) -> None:
        """This also adds `fields` to a model that is there."""
        fields = given(fields)
        kept = self.tables["models"].get(alias) or {name: fields[name] for name in fields if name in _ESSENTIAL}
        if problem := refusal({"alias": alias} | kept, ModelSpec):
            note(f"{alias!r} is not carried over: {problem}")
            return
        for name, value in fields.items():
            if problem := refusal({"alias": alias} | kept | {name: value}, ModelSpec):
                note(f"What would be its {name} is not carried over: {problem}")
            else:
                kept[name] = value
        self.tables["models"][alias] = kept


def allowed_name(name: str) -> str:
    if is_name(name):
        return name
    return re.sub(r"[^\w.:@+-]+", "-", normalize("NFC", name)).strip(".:@+_-")[: MAX_NAME_LENGTH - 10] or "model"


def claim_among(taken: set[str], name: str) -> str:
    """Takes the name, or one like it that is allowed and free."""
    allowed = allowed_name(name)
    numbered = (allowed_name(f"{allowed[: MAX_NAME_LENGTH - 20]}-{n}") for n in count(2))
    taken.add(free := next(each for each in chain([allowed], numbered) if each not in taken))
    return free


def preset(field: str, parameters: Mapping[str, Any], note: Note) -> dict[str, Any]:
    """Those of the parameters that `defaults` or `overrides` can hold."""
    kept = {}
    for name, value in parameters.items():
        value = number(value) if name in _NUMERIC else value
        if problem := refusal({"name": "any", "targets": {"other": 1}, field: {name: value}}, Split):
            note(f"The parameter {shown(name)} is not carried over: {problem}")
        else:
            kept[name] = value
    return kept


def note_rest(entry: Mapping[str, Any], note: Note, why_not: Mapping[str, str]) -> None:
    """Names the settings that are left in `entry`, apart from those that are off or empty."""
    by_reason: dict[str, list[str]] = {}
    for key, value in entry.items():
        if value or (value == 0 and value is not False):
            by_reason.setdefault(why_not.get(key, ""), []).append(key)
    for why, keys in by_reason.items():
        note(f"{', '.join(keys)} {'are' if keys[1:] else 'is'} not carried over{why and f': {why}'}.")


def given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {}) or name == "health_path"}


def refusal(fields: dict[str, Any], shape: type) -> str | None:
    try:
        codec.read_strictly(fields, shape)
    except PoolError as error:
        return error.message
    return None
