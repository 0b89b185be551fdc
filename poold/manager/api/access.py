"""What routers enforce, and the operations on splits and usage."""

import secrets
from collections.abc import Iterable
from itertools import islice

from attrs import asdict

from poold.domain.access import (
    KeyView,
    UsageBatch,
    UsageRow,
)
from poold.domain.checks import did_you_mean
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.quotas import person_of
from poold.manager.api.doubts import Doubts
from poold.manager.cluster.controller import Controller
from poold.manager.state.definitions import check_not_from_a_file, holder_of, name_clash, put_by_api
from poold.manager.state.records import ROUTERS, AccessRecord, PoolSecret
from poold.manager.state.registry import Change, Registry
from poold.wire import messages as m
from poold.wire.access.people import PeopleRules
from poold.wire.access.roles import CALLER
from poold.wire.routes import Policy

# A page holds up the event loop for about a millisecond.
_USAGE_PAGE_ROWS = 250
# One key or person has few rows a day, and the rest of a page is read in vain.
_ROWS_AT_A_PREFIX = 40
_SALT = "cache-salt"
_MOST_WARNINGS = 20


class Access:
    def __init__(self, registry: Registry, controller: Controller) -> None:
        self._registry = registry
        self._controller = controller

    def policy(self, people_rules: PeopleRules | None) -> Policy:
        splits = {name: record.defined for name, record in self._registry.splits.items()}
        # A key whose team is set aside would escape that team's budget.
        keys = {
            digest: key for digest, key in self._registry.keys.items() if key.team not in self._registry.teams.set_aside
        }
        has_keys = self._registry.keys or self._registry.keys.set_aside
        if not keys and (has_keys or self._registry.access.get(ROUTERS, AccessRecord()).closed):
            # A router is closed while it knows a key. No secret has the empty hash.
            keys[""] = KeyView(name="closed")
        teams = {name: record.defined for name, record in self._registry.teams.items()}
        salt = self._registry.secrets.get(_SALT, PoolSecret("")).value
        return Policy(
            keys=keys,
            splits=splits,
            teams=teams,
            salt_secret=salt,
            retired=dict(self._registry.retired),
            people={
                at: each
                for at, each in self._registry.people.items()
                if each.team not in self._registry.teams.set_aside
            },
            people_rules=people_rules,
        )

    def missing_secrets(self) -> Iterable[Change]:
        if _SALT not in (table := self._registry.secrets):
            yield table.change(_SALT, PoolSecret(secrets.token_hex(32)))

    async def put_split(self, request: m.SplitView) -> m.SplitView:
        registry, split = self._registry, request.defined()

        def plan() -> Iterable[Change]:
            yield put_by_api(registry, registry.splits, split, request.version)
            if (held := registry.splits.get(split.name)) and held.defined == split:
                return
            if clash := name_clash(registry, split):
                raise clash
            for target in split.targets:
                if target in registry.splits:
                    raise invalid(f"targets names the split {target!r}. Name that split's models instead.", "targets")
                if target not in self._controller.fleet.models() and not holder_of(registry, target):
                    message = f"targets names {target!r}, which is no model.{did_you_mean(target, registry.models)}"
                    raise PoolError(Code.MODEL_NOT_FOUND, message, param="targets")

        await registry.edit(plan)
        return self._view(split.name)

    async def list_splits(self, _: m.Nothing) -> m.SplitList:
        splits, doubts = tuple(map(self._view, sorted(self._registry.splits))), self._doubts()
        warnings = islice((each for split in splits for each in doubts.about_split(split)), _MOST_WARNINGS)
        files = {name: self._registry.files_among(each.sources) for name, each in self._registry.splits.items()}
        return m.SplitList(splits, tuple(warnings), {name: each for name, each in files.items() if each})

    async def delete_split(self, request: m.ByName) -> m.Done:
        splits = self._registry.splits

        def plan() -> Iterable[Change]:
            check_not_from_a_file(self._registry, request.name, splits.existing(request.name).sources)
            yield splits.change(request.name, None)

        await self._registry.edit(plan)
        return m.Done(message=f"{request.name} is deleted.")

    async def add_usage(self, batch: UsageBatch) -> m.Done:
        await self._registry.add_usage(batch)
        return m.Done()

    async def usage_page(self, query: m.UsagePageQuery) -> m.UsagePage:
        # In a row's key a space follows the day, and "!" follows the space.
        start, end = max(query.since or "", query.cursor), f"{query.until}!" if query.until else "\x7f"
        person = self._registry.people.get(query.key_id or "")
        prefix = person.name if person else query.key or ""
        most = _ROWS_AT_A_PREFIX if prefix else _USAGE_PAGE_ROWS
        found = await self._registry.usage_page(start, end, most)
        teams = {row.team for row in found.values() if not (query.no_team and row.team)}
        teams = {team for team in teams if query.team in (None, team) and CALLER.get().sees(team)}
        rows = (row for row in found.values() if row.team in teams and query.model in (None, row.model))
        if query.key_id is not None:
            rows = (row for row in rows if query.key_id in (row.payer, person_of(row.payer)))
        shown = tuple(row.shown() for row in rows if query.key in (None, row.key))
        return m.UsagePage(shown, _next_after(max(found), prefix) if len(found) == most else None)

    async def usage(self, query: m.UsageQuery) -> m.UsageList:
        rows: list[UsageRow] = []
        cursor: str | None = ""
        while cursor is not None:
            page = await self.usage_page(m.UsagePageQuery(**asdict(query), cursor=cursor))
            rows += page.usage
            cursor = page.next
        return m.UsageList(tuple(rows))

    def _view(self, name: str) -> m.SplitView:
        record = self._registry.splits[name]
        return m.SplitView(**asdict(record.defined, recurse=False), version=record.version)

    def _doubts(self) -> Doubts:
        return Doubts(self._registry, self._controller)


def _next_after(last: str, prefix: str) -> str:
    """Skips the rest of a day's rows once the keys' names no longer begin with `prefix`."""
    day, _, rest = last.partition(" ")
    return f"{last}\x01" if rest.startswith(prefix) else f"{day} {prefix}" if rest < prefix else f"{day}!"
