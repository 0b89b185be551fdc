"""Hands out a backup in parts: the store, and then the files of batches."""

import asyncio
import os
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

import msgspec
from attrs import evolve

from poold.config.schema import Config
from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.manager.state.registry import HISTORIES, Registry
from poold.store.backup_file import BATCH_FILES, ENTRIES
from poold.wire.fleet import BackupPart, BackupQuery

_PAGE_ROWS = 2000
_CHUNK_BYTES = 1 << 20


class Backups:
    def __init__(self, registry: Registry, store_id: str, config: Callable[[], Config]) -> None:
        self._registry = registry
        self._store_id = store_id
        self._config = config
        self._files: list[str] | None = None

    async def part(self, query: BackupQuery) -> BackupPart:
        """The files come last and only grow, so they hold all that the store says of them."""
        if query.cursor.startswith(BATCH_FILES):
            return await asyncio.to_thread(self._of_files, query.cursor.removeprefix(BATCH_FILES), query.offset)
        if query.cursor:
            end = next((end for _, end in HISTORIES if query.cursor < end), "")
            entries = await self._registry.store.read_range(query.cursor, end, _PAGE_ROWS)
            after = f"{max(entries)}\x01" if len(entries) == _PAGE_ROWS else end
        else:
            entries, after = await self._definitions(), ""
        ahead = (max(start, after) for start, end in HISTORIES if after < end)
        data = await asyncio.to_thread(msgspec.json.encode, {key: each.decode() for key, each in entries.items()})
        following = BackupQuery(cursor=next(ahead, BATCH_FILES))
        return BackupPart(store_id=self._store_id, name=ENTRIES, data=data + b"\n", next=following)

    async def _definitions(self) -> dict[str, bytes]:
        await self._registry.note("pool.backup", "all", None)
        entries = await self._registry.snapshot()
        # An invitation that has been used since must not come back, nor a session that has ended.
        entries = {path: row for path, row in entries.items() if not path.startswith(f"{self._registry.invites.name}/")}
        for person in self._registry.people.values():
            if person.sessions and (path := f"{self._registry.people.name}/{person.id}") in entries:
                entries[path] = codec.to_json(evolve(person, sessions={}))
        return entries

    def _of_files(self, least: str, offset: int) -> BackupPart:
        folder = self._config().batch_dir(self._store_id)
        try:
            # The folder is listed once for each backup, since it may hold thousands of files.
            if self._files is None or not least:
                self._files = sorted(each.name for each in folder.glob("*"))
            for path in map(folder.joinpath, self._files[bisect_left(self._files, least) :]):
                start = offset if path.name == least else 0
                if (data := _chunk_of(path, start)) is not None:
                    name, is_whole = BATCH_FILES + path.name, len(data) < _CHUNK_BYTES
                    following = BackupQuery(f"{name}\x01") if is_whole else BackupQuery(name, start + len(data))
                    return BackupPart(store_id=self._store_id, name=name, data=data, next=following)
        except OSError as error:
            raise PoolError(Code.INTERNAL_ERROR, f"The batches in {folder} cannot be read: {error.strerror}.") from None
        return BackupPart(store_id=self._store_id)


def _chunk_of(path: Path, offset: int) -> bytes | None:
    """None if the file has just been deleted."""
    try:
        with path.open("rb") as file:
            return os.pread(file.fileno(), _CHUNK_BYTES, offset)
    except FileNotFoundError:
        return None
