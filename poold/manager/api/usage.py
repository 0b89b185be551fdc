"""The operations on stored usage."""

from attrs import asdict

from poold.domain.access import (
    UsageBatch,
    UsageRow,
)
from poold.domain.quotas import person_of
from poold.manager.state.registry import Registry
from poold.util.fairness import make_way
from poold.wire import messages as m
from poold.wire.access.roles import CALLER
from poold.wire.access.usage import UsageList, UsagePage, UsagePageQuery, UsageQuery

# A page holds up the event loop for about a millisecond.
_USAGE_PAGE_ROWS = 250
# One key or person has few rows a day, and the rest of a page is read in vain.
_ROWS_AT_A_PREFIX = 40


class StoredUsage:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def add(self, batch: UsageBatch) -> m.Done:
        await self._registry.add_usage(batch)
        return m.Done()

    async def page(self, query: UsagePageQuery) -> UsagePage:
        # In a row's key a space follows the day, and "!" follows the space.
        start, end = max(query.since or "", query.cursor), f"{query.until}!" if query.until else "\x7f"
        person = self._registry.people.get(query.key_id or "")
        prefix = person.name if person else query.key or ""
        most = _ROWS_AT_A_PREFIX if prefix else _USAGE_PAGE_ROWS
        found = await self._registry.usage_page(start, end, most)
        if query.cursor:
            await make_way()
        teams = {row.team for row in found.values() if not (query.no_team and row.team)}
        teams = {team for team in teams if query.team in (None, team) and CALLER.get().sees(team)}
        rows = (row for row in found.values() if row.team in teams and query.model in (None, row.model))
        if query.key_id is not None:
            rows = (row for row in rows if query.key_id in (row.payer, person_of(row.payer)))
        shown = tuple(row.shown() for row in rows if query.key in (None, row.key))
        return UsagePage(shown, _next_after(max(found), prefix) if len(found) == most else None)

    async def whole(self, query: UsageQuery) -> UsageList:
        rows: list[UsageRow] = []
        cursor: str | None = ""
        while cursor is not None:
            page = await self.page(UsagePageQuery(**asdict(query), cursor=cursor))
            rows += page.usage
            cursor = page.next
        return UsageList(tuple(rows))


def _next_after(last: str, prefix: str) -> str:
    """Skips the rest of a day's rows once the keys' names no longer begin with `prefix`."""
    day, _, rest = last.partition(" ")
    return f"{last}\x01" if rest.startswith(prefix) else f"{day} {prefix}" if rest < prefix else f"{day}!"
