"""Makes events of the changes to what clients are served, whether they came through the API or from a file."""

from poold.domain.events import EventKind
from poold.manager.state.audit import FROM_A_FILE
from poold.telemetry.events import EventFeed
from poold.wire.access.audit import AuditedChange

_KINDS = {"split": EventKind.SPLIT_CHANGED, "team": EventKind.TEAM_CHANGED}
_VERBS = {"add": "added", "remove": "deleted"}


def announce_change(events: EventFeed, change: AuditedChange) -> None:
    noun, _, verb = change.action.partition(".")
    what = f"{change.subject} was {_VERBS.get(verb, 'changed')}"
    how = f"in {change.actor}" if change.via == FROM_A_FILE else "through the API"
    if noun in _KINDS:
        events.emit(_KINDS[noun], f"the {noun} {what} {how}{_outcome(change)}")
    # The API tells of its own changes to a model, and a new model has the event `placed`.
    elif noun == "model" and verb != "add" and change.via == FROM_A_FILE:
        events.emit(EventKind.MODEL_CHANGED, f"{what} {how}{_outcome(change)}", model=change.subject)


def _outcome(change: AuditedChange) -> str:
    """Other values than a split's weights are left to the audit."""
    if isinstance(targets := (change.after or {}).get("targets"), dict):
        whole = sum(targets.values())
        return ": " + ", ".join(f"{100 * (weight / whole):.3g}% to {name}" for name, weight in targets.items())
    return f": {', '.join(change.after)}" if change.before and change.after else ""
