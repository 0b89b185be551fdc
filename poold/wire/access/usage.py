"""The requests and replies about stored usage."""

from typing import Annotated

from attrs import field, frozen

from poold.domain import checks
from poold.domain.access import UsageRow
from poold.domain.codec import OMIT_IF_EMPTY
from poold.wire.access.spending import day


@frozen(kw_only=True)
class UsageQuery:
    key: str | None = None
    model: str | None = None
    team: str | None = None
    no_team: bool = field(default=False, metadata=OMIT_IF_EMPTY)
    """Only the usage of keys that were in no team."""
    since: str | None = field(default=None, validator=day)
    until: str | None = field(default=None, validator=day)
    format: Annotated[str, checks.OneOf(lambda: ("json", "csv"))] = "json"


@frozen
class UsageList:
    usage: tuple[UsageRow, ...]


@frozen(kw_only=True)
class UsagePageQuery(UsageQuery):
    cursor: str = ""
    key_id: str | None = None


@frozen
class UsagePage(UsageList):
    next: str | None = None
    """The cursor of the next page. A page can be empty although more follow."""
