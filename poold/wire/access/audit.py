"""The audit of changes."""

from typing import Any

from attrs import field, frozen

from poold.domain import checks


@frozen(kw_only=True)
class AuditedChange:
    time: float
    actor: str
    """The name of a key or a person, a config file, or "poold"."""
    via: str = ""
    """The credential, and the address that it came from."""
    action: str
    """The kind of the subject and what was done to it, as in "key.rotate"."""
    subject: str
    before: dict[str, Any] | None = None
    """The fields that have changed, with their secrets hidden. Null if the subject is new, or was only operated."""
    after: dict[str, Any] | None = None


@frozen(kw_only=True)
class AuditQuery:
    since: float | None = None
    """Unix time, or ISO 8601, which is in UTC unless it says otherwise."""
    until: float | None = None
    actor: str | None = None
    subject: str | None = None
    limit: int = field(default=1000, validator=checks.between(1, 10_000))
    """The latest so many are given."""

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        return checks.with_unix_times(fields, "since", "until")

    def matches(self, change: AuditedChange) -> bool:
        is_in_time = (self.since or 0) <= change.time and (self.until is None or change.time <= self.until)
        return is_in_time and self.actor in (None, change.actor) and self.subject in (None, change.subject)


@frozen
class AuditList:
    changes: tuple[AuditedChange, ...]
    """The oldest first."""
