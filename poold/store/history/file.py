"""A SQLite file that is used from threads, one call at a time, and that is replaced if it is damaged."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from poold.domain.errors import Code, PoolError, invalid
from poold.util.threads import OneAtATime
from poold.util.units import MIB
from poold.util.warn_once import WarnOnce

log = logging.getLogger(__name__)
T = TypeVar("T")

_FORMAT = 1
# The kernel caches the file as well, so SQLite's own 2 MB for each file would gain little.
_SETTINGS = f"""
    PRAGMA cache_size = -256;
    PRAGMA synchronous = NORMAL;
    PRAGMA journal_size_limit = {MIB};
    PRAGMA journal_mode = WAL;
    PRAGMA user_version = {_FORMAT};
"""
_STEPS_BETWEEN_LOOKS = 1_000_000


class HistoryFile:
    def __init__(self, path: Path, holds: str, script: str, timeout_s: float) -> None:
        """`script` runs each time that the file is opened."""
        self._path = path
        self._holds = holds
        self._script = script
        self._timeout_s = timeout_s
        self._db: sqlite3.Connection | None = None
        self._is_closed = False
        self._calls = OneAtATime(timeout_s)
        self._trouble = WarnOnce(log, f"{holds.capitalize()} are stored again.")

    async def use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await self._calls.run(self._call, work)
        except TimeoutError:
            raise PoolError(Code.MANAGER_UNAVAILABLE, f"{self._path} does not answer. Check its disk.") from None

    async def close(self) -> None:
        if self._db:
            with suppress(PoolError):
                await self.use(self._close)
        self._is_closed = True

    def write(self, db: sqlite3.Connection, change: Callable[[], None]) -> bool:
        """For use within `use`: one transaction. A full disk is no error, so that reading goes on."""
        try:
            with db:
                change()
        except sqlite3.OperationalError as error:
            self._trouble.warn(f"{self._holds.capitalize()} cannot be stored in {self._path}: {error}.")
            return False
        self._trouble.clear()
        return True

    def _close(self, db: sqlite3.Connection) -> None:
        self._db, self._is_closed = None, True
        db.close()

    def _call(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._is_closed:
            raise PoolError(Code.MANAGER_UNAVAILABLE, "The manager is stopping.")
        give_up_at = time.monotonic() + self._timeout_s * 0.8
        try:
            db = self._db = self._db or self._connect()
            db.set_progress_handler(lambda: time.monotonic() > give_up_at, _STEPS_BETWEEN_LOOKS)
            return work(db)
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                raise invalid("That takes too long to look up. Narrow it with since and until.") from None
            message = f"{self._path}, which holds {self._holds}, cannot be used: {error}."
            self._trouble.warn(message)
            if type(error) is sqlite3.DatabaseError:
                self._set_aside()
            raise PoolError(Code.MANAGER_UNAVAILABLE, message) from None

    def _connect(self) -> sqlite3.Connection:
        os.close(os.open(self._path, os.O_CREAT, 0o600))
        db = sqlite3.connect(self._path, check_same_thread=False)
        try:
            if db.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
                raise sqlite3.NotSupportedError("a newer poold has written it")
            db.executescript(_SETTINGS + self._script)
        except sqlite3.Error:
            db.close()
            raise
        return db

    def _set_aside(self) -> None:
        """A damaged file is kept once, and the next use starts a new one."""
        if self._db:
            self._db.close()
        self._db = None
        with suppress(OSError):
            self._path.replace(self._path.with_suffix(".damaged"))


def is_full(db: sqlite3.Connection, max_bytes: float) -> bool:
    """An eighth of the bound is left for the write-ahead log."""
    pages, free, size = (db.execute(f"PRAGMA {n}").fetchone()[0] for n in ("page_count", "freelist_count", "page_size"))
    return bool((pages - free) * size > max_bytes * 7 / 8)
