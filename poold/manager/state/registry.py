"""The store's contents as typed tables. Memory changes only after the store has."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from attrs import frozen

from poold.domain import codec
from poold.domain.access import KeyView, UsageRow
from poold.domain.checks import shown
from poold.domain.errors import PoolError, StartupError
from poold.domain.models.rules import engine_names
from poold.domain.wire.messages import Submission
from poold.manager.state.records import API, ModelRecord, SeenBatches, SplitRecord, WorkerRecord
from poold.store.base import Store
from poold.util.tasks import Tasks

log = logging.getLogger(__name__)
T = TypeVar("T")


class Table(dict[str, T], Generic[T]):
    def __init__(self, name: str, row_type: type[T]) -> None:
        super().__init__()
        self.name = name
        self.row_type = row_type
        self.set_aside: dict[str, T] = {}
        """Rows that only a newer poold can use. They stay in the store, untouched."""
        self.on_change: Callable[[str], None] = lambda _: None

    def change(self, key: str, row: T | None) -> "Change":
        return Change(self, key, row)


@frozen
class Change:
    table: Table[Any]
    key: str
    row: object
    """None deletes."""


class Registry:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self.models = Table("models", ModelRecord)
        self.splits = Table("splits", SplitRecord)
        self.submissions = Table("submissions", Submission)
        self.workers = Table("workers", WorkerRecord)
        self.keys = Table("keys", KeyView)
        """By the hash of the secret."""
        self.usage = Table("usage", UsageRow)
        self.batches = Table("batches", SeenBatches)
        self._store = store
        self._tasks = tasks
        self._lock = asyncio.Lock()

    @property
    def leading(self) -> bool:
        return self._store.leading

    async def load(self) -> None:
        tables = {table.name: table for table in vars(self).values() if isinstance(table, Table)}

        def decode(entries: dict[str, bytes]) -> None:
            for path, data in entries.items():
                name, _, key = path.partition("/")
                # A table that this version lacks is a newer manager's, and is left as it is.
                if (table := tables.get(name)) is not None:
                    try:
                        table[key] = codec.from_json(data, table.row_type)
                    except PoolError as error:
                        fix = "Run the poold that wrote it, or restore a backup"
                        raise StartupError(f"The stored entry {path!r} cannot be read: {error} {fix}.") from None

        await asyncio.to_thread(decode, await self._store.load())
        for alias in [alias for alias, record in self.models.items() if record.defined.engine not in engine_names()]:
            self.models.set_aside[alias] = self.models.pop(alias)
            log.warning("%s", self.why_set_aside(alias))

    def why_set_aside(self, alias: str) -> str:
        engine = shown(self.models.set_aside[alias].defined.engine)
        return f"The stored model {alias!r} is set aside, since this poold has no engine {engine}. Upgrade the manager."

    async def edit(self, plan: Callable[[], Iterable[Change]]) -> None:
        """Store the changes that `plan` returns. Nothing else changes between its checks and the write."""
        await self._tasks.run_shielded(self._edit(plan))

    def edit_later(self, plan: Callable[[], Iterable[Change]]) -> None:
        """Like `edit`, without waiting. Use it for changes that no client was promised."""
        self._tasks.spawn(self._edit(plan))

    def describe(self, sources: Iterable[str]) -> tuple[str, ...]:
        return tuple(
            f"{self.submissions[source].origin} on {source}" if source in self.submissions else API
            for source in sources
        )

    async def _edit(self, plan: Callable[[], Iterable[Change]]) -> None:
        async with self._lock:
            changes = [change for change in plan() if change.table.get(change.key) != change.row]
            if not changes:
                return
            await self._store.commit(
                {
                    f"{each.table.name}/{each.key}": None if each.row is None else codec.to_json(each.row)
                    for each in changes
                }
            )
            for change in changes:
                if change.row is None:
                    change.table.pop(change.key, None)
                else:
                    change.table[change.key] = change.row
            for change in changes:
                change.table.on_change(change.key)
