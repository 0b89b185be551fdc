"""The requests and replies about teams and budgets."""

from typing import Any

from attrs import field, fields_dict, frozen

from poold.domain.access import UsageRow
from poold.domain.checks import between, is_day, must_be
from poold.domain.codec import OMIT_IF_EMPTY
from poold.domain.quotas import QuotaState, Spent, Team

day = must_be("a day such as '2030-01-31'", is_day)


@frozen(kw_only=True)
class KeyChange:
    name: str
    changes: dict[str, Any]
    """Fields of the key. Null restores a field's default. With `version`, any other version is left unchanged."""


@frozen(kw_only=True)
class KeyRotation:
    name: str
    overlap_s: float = field(default=0, validator=between(0, 366 * 86_400))
    """How long the old secret goes on working."""


@frozen(kw_only=True)
class TeamSave(Team):
    version: int | None = field(default=None, metadata=OMIT_IF_EMPTY)
    """The one that was read. The save is refused if the team has another by now. With 0, it must be new."""

    def defined(self) -> Team:
        return Team(**{name: getattr(self, name) for name in fields_dict(Team)})


@frozen(kw_only=True)
class TeamView(TeamSave):
    keys: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    spending: QuotaState | None = None
    warnings: tuple[str, ...] = ()


@frozen
class TeamList:
    teams: tuple[TeamView, ...]


@frozen(kw_only=True)
class SpendingQuery:
    epoch: str = ""
    version: int = 0


@frozen(kw_only=True)
class SpendingUpdate:
    """The sums that have changed since the version asked about."""

    epoch: str
    version: int
    whole: bool
    spent: tuple[Spent, ...]


@frozen(kw_only=True)
class OwnUsageQuery:
    since: str | None = field(default=None, validator=day)
    """By default, the first day of this month or this week, whichever is earlier."""
    until: str | None = field(default=None, validator=day)


@frozen(kw_only=True)
class OwnUsage:
    key: str
    team: str | None
    budgets: tuple[QuotaState, ...]
    usage: tuple[UsageRow, ...] | None
    """Null while no manager can be reached."""
