"""Hides a model's command line from all but admins, since poold cannot tell which of its words are secrets."""

import re
from functools import lru_cache
from typing import Any, TypeVar

from attrs import evolve

from poold.domain.models.parts import ServerCall
from poold.domain.models.spec import HIDDEN, Spec

SpecT = TypeVar("SpecT", bound=Spec)

COMMAND_LINES = ("args", "command", "stop_command")
_FLAG = re.compile(r"--[a-z][a-z0-9_.-]*|-[a-zA-Z]{1,3}")
# A word may be a script, JSON or a URL, of which a program quotes only a part.
_PART = re.compile(r"""[^\s"'`=,:;&?@()\[\]{}<>\\]{4,}""")
_LONG = 8


def without_arguments(spec: SpecT) -> SpecT:
    """Only the names of the flags are left."""
    lines: dict[str, Any] = {name: tuple(map(_flag_alone, getattr(spec, name))) for name in COMMAND_LINES}
    calls = {
        name: evolve(call, path=_path_alone(call.path), body=None)
        for name in ("sleep_call", "wake_call")
        if (call := getattr(spec, name))
    }
    return evolve(spec, health_path=_path_alone(spec.health_path), **lines | calls)


def is_hidden(word: object) -> bool:
    return str(word).rpartition("=")[2] == HIDDEN


def has_hidden_arguments(spec: Spec) -> bool:
    """Such a spec can be shown, but neither checked nor run."""
    return any(is_hidden(word) for name in COMMAND_LINES for word in getattr(spec, name))


def hide_arguments(spec: Spec, text: str) -> str:
    """For text that may quote the model's engine."""
    calls: list[ServerCall] = list(filter(None, (spec.sleep_call, spec.wake_call)))
    queries = (path.partition("?")[2] for path in (spec.health_path, *(call.path for call in calls)))
    words = (*spec.args, *spec.command, *spec.stop_command, *queries, *(str(call.body or "") for call in calls))
    pattern = _pattern_for((*words, *spec.secrets().values()), (*spec.names, spec.source))
    return pattern.sub(HIDDEN, text) if pattern else text


def _flag_alone(word: str) -> str:
    flag, equals, _ = word.partition("=")
    return flag + (equals and f"={HIDDEN}") if _FLAG.fullmatch(flag) else HIDDEN


def _path_alone(target: str) -> str:
    path, mark, _ = target.partition("?")
    return path + (mark and f"?{HIDDEN}")


@lru_cache(maxsize=1024)
def _pattern_for(words: tuple[str, ...], public: tuple[str, ...]) -> re.Pattern[str] | None:
    parts = {part for word in words for part in _PART.findall(word) if not _FLAG.fullmatch(part)} - set(public)
    # A short part may well be a piece of an ordinary word.
    choices = (
        re.escape(part) if len(part) >= _LONG else rf"(?<!\w){re.escape(part)}(?!\w)"
        for part in sorted(parts, key=len, reverse=True)
    )
    return re.compile("|".join(choices)) if parts else None
