"""The store's contents as typed tables. Memory changes only after the store has."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from attrs import evolve, frozen

from poold.domain import codec
from poold.domain.access import BATCHES_REMEMBERED, Charge, KeyView, RetiredSecret, UsageBatch
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, StartupError, invalid, no_such
from poold.manager.state import audit
from poold.manager.state.records import (
    API,
    AccessRecord,
    ConfigKeys,
    InviteRecord,
    JoinedHost,
    ModelRecord,
    PoolSecret,
    SeenBatches,
    SplitRecord,
    TeamRecord,
    Tombstone,
    Versioned,
    WorkerRecord,
)
from poold.store.base import Store
from poold.util.tasks import Tasks
from poold.wire.access.people import Person
from poold.wire.batches import StoredBatch, StoredFile
from poold.wire.canaries.reports import CanaryFigures
from poold.wire.daemons import Submission

log = logging.getLogger(__name__)
T = TypeVar("T")

_TOMBSTONES_KEPT = 10_000

HISTORIES = ((f"{audit.TABLE}/", f"{audit.TABLE}0"), ("usage/", "usage0"))
"""The ranges of entries that stay in the store, and are not loaded. "0" follows "/"."""

# This is ten times as fast as `codec`, which counts for a year of rows.
_decode_usage = msgspec.json.Decoder(Charge).decode


class Table(dict[str, T], Generic[T]):
    def __init__(self, name: str, row_type: type[T], most: float = math.inf) -> None:
        super().__init__()
        self.name = name
        self.row_type = row_type
        self.set_aside: dict[str, str] = {}
        """Why each row that this poold cannot read is left out. It stays in the store, untouched."""
        self._most = most

    def load(self, key: str, data: bytes) -> None:
        try:
            self[key] = codec.from_json(data, self.row_type)
        except PoolError as error:
            entry = f"The stored {self.name.removesuffix('s')} {shown(key)}"
            self.set_aside[key] = f"{entry} is set aside, since it cannot be read: {error} Upgrade the manager."
            log.warning("%s", self.set_aside[key])

    def existing(self, key: str) -> T:
        if key not in self:
            raise no_such(self.name.removesuffix("s"), key, self)
        return self[key]

    def check_room(self) -> None:
        if len(self) >= self._most:
            raise invalid(f"The pool already has {self._most} {self.name}. Remove some first.")

    def change(self, key: str, row: T | None) -> "Change":
        return Change(self, key, row)


@frozen
class Change:
    table: Table[Any]
    key: str
    row: object
    """None deletes."""

    def is_in(self, *tables: Table[Any]) -> bool:
        # Two empty tables are equal.
        return any(self.table is each for each in tables)

    @property
    def is_needed(self) -> bool:
        return self.table.get(self.key) != self.row or self.key in self.table.set_aside


def _with_versions(changes: list[Change], tombstones: Table[Tombstone]) -> Iterator[Change]:
    """Gives each definition its next version. One that is made anew goes on counting, so that no version repeats."""

    def subject(change: Change, row: Versioned) -> str:
        return f"{change.table.name}/{row.name if isinstance(row, KeyView) else change.key}"

    held = ((each, each.table.get(each.key)) for each in changes)
    gone = {subject(change, row): row.version for change, row in held if isinstance(row, Versioned)}
    for change in changes:
        if not isinstance(row := change.row, Versioned):
            yield change
        elif version := gone.pop(name := subject(change, row), None):
            # A model counts for itself, since its record also changes with what its engines show.
            yield change if isinstance(row, ModelRecord) else evolve(change, row=evolve(row, version=version + 1))
        elif last := tombstones.get(name):
            yield from (evolve(change, row=evolve(row, version=last.version + 1)), tombstones.change(name, None))
        else:
            yield change
    if gone and len(tombstones) >= _TOMBSTONES_KEPT:
        oldest = sorted(tombstones, key=lambda name: tombstones[name].deleted_at)[: len(gone)]
        yield from (tombstones.change(name, None) for name in oldest)
    yield from (tombstones.change(name, Tombstone(version, time.time())) for name, version in gone.items())


def _payer_in(row: Charge) -> str:
    return row.key if row.payer == row.key else f"{row.key}#{row.payer}"


class Registry:
    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        changed: Callable[[Change], None],
        counted: Callable[[Sequence[Charge]], None],
    ) -> None:
        """`changed` and `counted` are told of each change, and of each batch of usage, once it is stored."""
        self.models = Table("models", ModelRecord, 20_000)
        self.canary_figures = Table("canary-figures", CanaryFigures)
        self.splits = Table("splits", SplitRecord, 1_000)
        self.teams = Table("teams", TeamRecord, 1_000)
        self.tombstones = Table("tombstones", Tombstone)
        self.submissions = Table("submissions", Submission)
        self.workers = Table("workers", WorkerRecord)
        self.hosts = Table("joined-hosts", JoinedHost)
        self.forgotten_hosts = Table("forgotten-hosts", PoolSecret)
        """Their seals, by the fingerprints of their keys."""
        self.invites = Table("invites", InviteRecord)
        """By the hash of the token."""
        self.keys = Table("keys", KeyView, 50_000)
        """By the hash of the secret."""
        self.retired = Table("retired-secrets", RetiredSecret)
        self.config_keys = Table("config-keys", ConfigKeys)
        """By the daemon whose file holds them."""
        self.people = Table("people", Person, 10_000)
        self.secrets = Table("secrets", PoolSecret)
        """Random values that the pool makes once, by their purpose."""
        self.access = Table("access", AccessRecord)
        self.usage = Table("usage", Charge)
        """History stays in the store, so this table is always empty. Use `add_usage` and `usage_page`."""
        self.counted_usage = Table("batches", SeenBatches)
        """By router: the ids of its last reports of usage, so that none is added twice."""
        self.files = Table("batch-files", StoredFile)
        self.batches = Table("batch-jobs", StoredBatch)
        self.audit = audit.ChangeAudit(store)
        self.commits = 0
        self._changed = changed
        self._counted = counted
        self.store = store
        self._tasks = tasks
        self._lock = asyncio.Lock()

    @property
    def leading(self) -> bool:
        return self.store.leading

    async def load(self) -> None:
        tables = {table.name: table for table in vars(self).values() if isinstance(table, Table)}

        def decode(entries: dict[str, bytes]) -> None:
            for path, data in entries.items():
                name, _, key = path.partition("/")
                # A table that this version lacks is a newer manager's, and is left as it is.
                if (table := tables.get(name)) is not None:
                    table.load(key, data)

        await asyncio.to_thread(decode, await self.snapshot())
        await self.audit.load()

    async def snapshot(self) -> dict[str, bytes]:
        """The stored entries at one moment, without the histories."""
        (audit_start, audit_end), (usage_start, usage_end) = HISTORIES
        entries: dict[str, bytes] = {}
        async with self._lock:
            for start, end in (("", audit_start), (audit_end, usage_start), (usage_end, None)):
                entries |= await self.store.read_range(start, end)
        return entries

    async def edit(self, plan: Callable[[], Iterable[Change]], *, essential: bool = False) -> None:
        """Store the changes that `plan` returns. Nothing else changes between its checks and the write.

        Essential changes are stored on a full disk too. A change of `usage` adds its row.
        """
        await self._tasks.run_shielded(self._edit(plan, self.audit.cause, essential))

    def edit_later(self, plan: Callable[[], Iterable[Change]]) -> None:
        """Like `edit`, without waiting. Use it for changes that no client was promised."""
        self._tasks.spawn(self._edit(plan, self.audit.cause))

    async def note(self, action: str, subject: str, after: dict[str, Any] | None) -> None:
        """Audit an action that has changed no row. It has happened, so a failure here is only logged."""
        entry = audit.entry_for(self.audit.cause, action, subject, after)

        async def store() -> None:
            async with self._lock:
                await self.audit.commit({}, [entry], essential=True)

        try:
            await self._tasks.run_shielded(store())
        except PoolError as error:
            log.warning("%s of %s by %s is missing from the audit. %s", action, subject, entry.actor, error)

    async def add_usage(self, batch: UsageBatch) -> None:
        """This is idempotent."""
        await self._tasks.run_shielded(self._add_usage(batch))

    async def edit_with_usage(self, plan: Callable[[], Iterable[Change]], rows: Sequence[Charge]) -> None:
        """Like an essential `edit` that also adds these rows, all or nothing."""

        async def edit() -> None:
            async with self._lock:
                await self._commit_with_usage(list(plan()), rows)

        await self._tasks.run_shielded(edit())

    async def usage_page(self, start: str, end: str, limit: int) -> dict[str, Charge]:
        """Rows by their keys, which begin with the day."""
        prefix = f"{self.usage.name}/"
        found = await self._usage_rows(self.store.read_range(prefix + start, prefix + end, limit))
        return {path.removeprefix(prefix): row for path, row in found.items()}

    def describe(self, sources: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.submissions[source].place if source in self.submissions else API for source in sources)

    def files_among(self, sources: Iterable[str]) -> tuple[str, ...]:
        return self.describe(source for source in sources if source != API)

    async def _edit(self, plan: Callable[[], Iterable[Change]], cause: audit.Cause, essential: bool = False) -> None:
        async with self._lock:
            changes = list(_with_versions([change for change in plan() if change.is_needed], self.tombstones))
            if rows := [change.row for change in changes if isinstance(change.row, Charge)]:
                await self._commit_with_usage([each for each in changes if each.table is not self.usage], rows, cause)
            elif changes:
                await self._commit(changes, essential, cause)

    async def _add_usage(self, batch: UsageBatch) -> None:
        async with self._lock:
            seen = self.counted_usage.get(batch.router, SeenBatches()).ids
            if batch.id not in seen:
                ids = SeenBatches((*seen, batch.id)[-BATCHES_REMEMBERED:])
                await self._commit_with_usage([self.counted_usage.change(batch.router, ids)], batch.rows)

    async def _commit_with_usage(
        self, changes: list[Change], rows: Sequence[Charge], cause: audit.Cause = audit.BY_POOLD
    ) -> None:
        keys = [" ".join(filter(None, (row.day, _payer_in(row), row.model, row.team))) for row in rows]
        stored = await self._usage_rows(self.store.read_keys([f"{self.usage.name}/{key}" for key in keys]))
        for key, row in zip(keys, rows, strict=True):
            before = stored.get(f"{self.usage.name}/{key}")
            changes.append(self.usage.change(key, row.plus(before) if before else row))
        await self._commit(changes, True, cause)
        self._counted(rows)

    async def _usage_rows(self, reading: Awaitable[dict[str, bytes]]) -> dict[str, Charge]:
        try:
            return {path: _decode_usage(data) for path, data in (await reading).items()}
        except (StartupError, ValueError) as error:
            raise PoolError(Code.MANAGER_UNAVAILABLE, f"The stored usage cannot be read: {error}") from None

    async def _commit(self, changes: list[Change], essential: bool, cause: audit.Cause) -> None:
        entries = {
            f"{each.table.name}/{each.key}": None if each.row is None else codec.to_json(each.row) for each in changes
        }
        audited = audit.entries_for(cause, ((each.key, each.table.get(each.key), each.row) for each in changes))
        await self.audit.commit(entries, audited, essential=essential)
        self.commits += 1
        for change in changes:
            change.table.set_aside.pop(change.key, None)
            if change.row is None:
                change.table.pop(change.key, None)
            elif change.table is not self.usage:
                change.table[change.key] = change.row
        for change in changes:
            self._changed(change)
