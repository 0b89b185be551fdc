"""The operations on what routers enforce and count: keys, splits and usage."""

import secrets
import time
from collections.abc import Iterable
from itertools import islice

from attrs import asdict, evolve, fields_dict

from poold.domain import codec
from poold.domain.access import (
    KEY_PREFIX,
    KeyReply,
    KeySpec,
    KeyView,
    NewKey,
    UsageBatch,
    UsageRow,
    hash_key,
    is_reserved,
    without_keys,
)
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError, invalid, no_such
from poold.domain.quotas import KEY
from poold.domain.splits import Split
from poold.manager.api.doubts import Doubts
from poold.manager.api.spending import Spending
from poold.manager.cluster.controller import Controller
from poold.manager.state.definitions import check_not_from_a_file, holder_of, name_clash, put_by_api
from poold.manager.state.records import AccessRecord
from poold.manager.state.registry import Change, Registry
from poold.wire import messages as m
from poold.wire.routes import Policy
from poold.wire.spending import KeyChange

# A page holds up the event loop for about a millisecond.
_USAGE_PAGE_ROWS = 250
_ROUTERS = "routers"
_MOST_WARNINGS = 20
_YEAR_10000_S = 253_402_300_800


class Access:
    def __init__(self, registry: Registry, controller: Controller, spending: Spending) -> None:
        self._spending = spending
        self._registry = registry
        self._controller = controller

    def policy(self) -> Policy:
        splits = {name: record.defined for name, record in self._registry.splits.items()}
        # A key whose team is set aside would escape that team's budget.
        keys = {
            digest: key for digest, key in self._registry.keys.items() if key.team not in self._registry.teams.set_aside
        }
        has_keys = self._registry.keys or self._registry.keys.set_aside
        if not keys and (has_keys or self._registry.access.get(_ROUTERS, AccessRecord()).closed):
            # A router is closed while it knows a key. No secret has the empty hash.
            keys[""] = KeyView(name="closed")
        teams = {name: record.defined for name, record in self._registry.teams.items()}
        return Policy(keys=keys, splits=splits, teams=teams)

    async def create_key(self, spec: KeySpec) -> NewKey:
        keys = self._registry.keys
        secret = KEY_PREFIX + secrets.token_urlsafe(32)
        view = KeyView(**asdict(spec, recurse=False), id=secrets.token_hex(8), created_at=time.time(), hint=secret[-4:])

        def plan() -> Iterable[Change]:
            if is_reserved(spec.name) or any(key.name == spec.name for key in keys.values()):
                message = f"The name {spec.name!r} is taken. Revoke that key first, or choose another name."
                raise PoolError(Code.ALIAS_EXISTS, message, param="name")
            keys.check_room()
            self._check_key(spec)
            yield keys.change(hash_key(secret), view)

        await self._registry.edit(plan)
        return NewKey(**asdict(view, recurse=False), key=secret, warnings=tuple(self._doubts().about_key(view)))

    async def change_key(self, request: KeyChange) -> KeyReply:
        keys, changes = self._registry.keys, request.changes
        if changes.get("name", request.name) != request.name:
            raise invalid("name cannot change, since usage is counted under it. Make a new key.", "name")

        def changed(held: KeyView) -> KeyView:
            known = {name: value for name, value in codec.write(held).items() if name in fields_dict(KeySpec)}
            fields = {
                name: value for name, value in (known | changes).items() if value is not None or name not in known
            }
            return evolve(held, **asdict(codec.read_strictly(fields, KeySpec), recurse=False))

        def plan() -> Iterable[Change]:
            digest = self._digest_of(request.name)
            self._check_key(key := changed(keys[digest]))
            yield keys.change(digest, key)

        await self._registry.edit(plan)
        key = keys[self._digest_of(request.name)]
        return KeyReply(**asdict(key, recurse=False), warnings=tuple(self._doubts().about_key(key)))

    async def list_keys(self, _: m.Nothing) -> m.KeyList:
        keys, doubts = sorted(self._registry.keys.values(), key=lambda key: key.name), self._doubts()
        spending = (self._spending.state((KEY, key.id)) for key in keys)
        warnings = islice((each for key in keys for each in doubts.about_key_models(key)), _MOST_WARNINGS)
        return m.KeyList(tuple(keys), tuple(filter(None, spending)), tuple(warnings))

    async def delete_key(self, request: m.ByName) -> m.Done:
        keys = self._registry.keys

        def plan() -> Iterable[Change]:
            yield keys.change(self._digest_of(request.name), None)
            if len(keys) == 1:
                yield self._registry.access.change(_ROUTERS, AccessRecord(closed=True))

        await self._registry.edit(plan, essential=True)
        note = "" if keys else " It was the last key. Clients still need one, until you run `poold keys open`."
        return m.Done(message=f"{request.name} is revoked.{note}")

    async def open_access(self, _: m.Nothing) -> m.Done:
        def plan() -> Iterable[Change]:
            if count := len(self._registry.keys):
                raise invalid(f"The pool has {count} key(s), so clients need one. Revoke them first.")
            yield self._registry.access.change(_ROUTERS, None)

        await self._registry.edit(plan)
        return m.Done(message="Routers without api_keys now serve clients that have no key.")

    async def put_split(self, split: Split) -> Split:
        registry = self._registry

        def plan() -> Iterable[Change]:
            yield put_by_api(registry, registry.splits, split)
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
        return split

    async def list_splits(self, _: m.Nothing) -> m.SplitList:
        splits, doubts = tuple(record.defined for _, record in sorted(self._registry.splits.items())), self._doubts()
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
        found = await self._registry.usage_page(start, end, _USAGE_PAGE_ROWS)
        rows = (row for row in found.values() if query.key in (None, row.key) and query.model in (None, row.model))
        rows = (row for row in rows if query.team in (None, row.team) and query.key_id in (None, row.payer))
        return m.UsagePage(
            tuple(row.shown() for row in rows), f"{max(found)}\x01" if len(found) == _USAGE_PAGE_ROWS else None
        )

    async def usage(self, query: m.UsageQuery) -> m.UsageList:
        rows: list[UsageRow] = []
        cursor: str | None = ""
        while cursor is not None:
            page = await self.usage_page(m.UsagePageQuery(**asdict(query), cursor=cursor))
            rows += page.usage
            cursor = page.next
        return m.UsageList(tuple(rows))

    def _check_key(self, key: KeySpec) -> None:
        if (key.expires_at or 0) > _YEAR_10000_S:
            raise invalid("expires_at must be in seconds, and not in milliseconds.", "expires_at")
        if key.team and key.team not in self._registry.teams:
            hint = did_you_mean(key.team, self._registry.teams) or " Make it first, with `poold teams set`."
            raise invalid(f"There is no team {shown(key.team)}.{hint}", "team")

    def _digest_of(self, name: str) -> str:
        digests = {key.name: digest for digest, key in self._registry.keys.items()}
        if name not in digests:
            raise no_such("key named", without_keys(name), digests)
        return digests[name]

    def _doubts(self) -> Doubts:
        return Doubts(self._registry, self._controller)
