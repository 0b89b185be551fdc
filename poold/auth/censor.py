"""What a reply may show to a caller who is no admin.

Admins see no secret of a spec either. From the others, a model's command line is hidden too, in its spec and in any
text that may quote its engine. Every reply passes through here, so that a new operation cannot forget it.
"""

import asyncio
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, TypeVar

import attrs

from poold.domain.checks import is_name
from poold.domain.events import TROUBLE, PoolEvent
from poold.domain.models.arguments import hide_arguments, without_arguments
from poold.domain.models.spec import Spec
from poold.models.instance import InstanceReport
from poold.wire.fleet import SpecVersion
from poold.wire.history.requests import PastRequest
from poold.wire.messages import LogLine
from poold.wire.views import Period

T = TypeVar("T")

_SPEC_FIELDS = attrs.fields_dict(Spec)
_WITHHELD = "Only an admin can read this, since it may quote a command line that the manager does not know."


class Censor:
    def __init__(self, history_of: Callable[[str], Sequence[SpecVersion]]) -> None:
        """`history_of` gives the versions that are kept of a model, the oldest first."""
        self._history_of = history_of

    def text(self, text: str, model: str | None) -> str:
        return _hidden(text, self._history_of(model or ""))

    async def reply(self, reply: T, model: str | None) -> T:
        """`model` is the one that the request has named. A reply may hold thousands of models, so it gets a thread."""
        shown: T = await asyncio.to_thread(self._shown, reply, self._history_of(model or ""))
        return shown

    def _shown(self, value: Any, history: Sequence[SpecVersion]) -> Any:
        if type(value) is str:
            return _hidden(value, history) if history and not is_name(value) else value
        if type(value) is tuple:
            return tuple(self._shown(each, history) for each in value)
        if type(value) is dict:
            return {name: self._shown(each, history) for name, each in value.items()}
        return self._record(value, history) if attrs.has(type(value)) else value

    def _record(self, record: Any, history: Sequence[SpecVersion]) -> Any:
        if isinstance(model := getattr(record, "model", None) or getattr(record, "alias", None), str):
            history = self._history_of(model)
        shown = without_arguments(record) if isinstance(record, Spec) else copy(record)
        for field in attrs.fields(type(record)):
            if not (isinstance(record, Spec) and field.name in _SPEC_FIELDS):
                object.__setattr__(shown, field.name, self._shown(getattr(record, field.name), history))
        # A past request's error is only a code.
        if model and not history and getattr(record, "error", None) and not isinstance(record, PastRequest):
            object.__setattr__(shown, "error", _WITHHELD)
        known_since = history[0].changed_at if history else float("inf")
        match shown:
            case LogLine():
                return attrs.evolve(shown, text=_hidden(shown.text, history))
            case InstanceReport(log_excerpt=str()):
                return attrs.evolve(shown, log_excerpt=None)
            case PoolEvent(model=str()) if shown.kind in TROUBLE and shown.time < known_since:
                return attrs.evolve(shown, message=_WITHHELD)
            case Period() if shown.began < known_since:
                return attrs.evolve(shown, reason="")
        return shown


def _hidden(text: str, history: Sequence[SpecVersion]) -> str:
    for version in history:
        text = hide_arguments(version.spec, text)
    return text
