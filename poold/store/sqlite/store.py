"""The store of a pool with one manager: a SQLite file, used from one thread."""

import asyncio
import sqlite3
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from poold.domain.errors import PoolError, StartupError
from poold.store.errors import not_leading, unavailable
from poold.store.reserve import DiskReserve
from poold.store.sqlite.file import SqliteFile
from poold.wire.term import Term

T = TypeVar("T")

DEADLINE_S = 30

# A single manager needs no fencing, and a constant term cannot decrease when a backup is restored. It is below every
# etcd term, so workers accept a store that was copied to etcd.
_TERM_NUMBER = 1

_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR_WRITE")
_BEFORE_THE_COMMIT = (*_NO_ROOM, "SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_READONLY")


class SqliteStore:
    def __init__(self, path: Path, reserve: DiskReserve | None = None) -> None:
        self.path = path
        self._reserve = reserve
        self._file = SqliteFile(path)
        # With one thread, a load always runs after any write that timed out.
        self._thread: ThreadPoolExecutor | None = None
        self._store_id = ""
        self._over = asyncio.Event()
        self._over.set()

    async def open(self) -> None:
        if self._thread:
            return
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sqlite")
        try:
            self._store_id = await self._run(self._file.open)
        except (PoolError, StartupError) as error:
            await self.close()
            raise StartupError(str(error)) from error

    async def lead(self, url: str) -> Term:
        await self.open()
        self._over.clear()
        return Term(self._store_id, _TERM_NUMBER)

    @property
    def leading(self) -> bool:
        return not self._over.is_set()

    async def deposed(self) -> None:
        await self._over.wait()

    @property
    def leader_url(self) -> str | None:
        return None

    async def read_range(self, start: str = "", end: str | None = None, limit: int | None = None) -> dict[str, bytes]:
        return await self._read(partial(self._file.read_range, start, end, limit))

    async def read_keys(self, keys: Collection[str]) -> dict[str, bytes]:
        return await self._read(partial(self._file.read_keys, keys))

    async def commit(self, changes: Mapping[str, bytes | None], *, essential: bool = False) -> None:
        if not self.leading:
            raise not_leading()
        write = partial(self._file.write, dict(changes))
        if essential and self._reserve:
            write = partial(self._reserve.write, write, _is_full)
        try:
            await self._run(write)
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if not name.startswith(_BEFORE_THE_COMMIT):
                self._over.set()
            fix = " Nothing was changed. Make room on its disk and try again." if name in _NO_ROOM else ""
            raise unavailable(f"Cannot write the store {self.path}: {error}.{fix}") from error
        except (PoolError, asyncio.CancelledError):
            self._over.set()  # The thread may yet finish the write.
            raise

    async def close(self) -> None:
        self._over.set()
        if self._thread:
            with suppress(PoolError):
                await self._run(self._file.close)
            self._thread.shutdown(wait=False)
            self._thread = None

    async def _read(self, read: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
        if not self.leading:
            raise not_leading()
        try:
            return await self._run(read)
        except sqlite3.Error as error:
            raise unavailable(f"Cannot read the store {self.path}: {error}.") from error

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(DEADLINE_S):
                return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except TimeoutError:
            raise unavailable(f"The disk that holds {self.path} has not answered for {DEADLINE_S} s.") from None


def _is_full(error: Exception) -> bool:
    # With no room for the journal's name, SQLite reports that it cannot open a file.
    return getattr(error, "sqlite_errorname", "") in (*_NO_ROOM, "SQLITE_CANTOPEN")
