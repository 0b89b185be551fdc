"""The pool's past in a SQLite file of its own: events, and the periods of the timeline.

Nothing depends on this file. Writes never hold up their caller, and a failure costs only history.
"""

import asyncio
import logging
import math
import os
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.events import WORTH_A_LOOK, PoolEvent
from poold.util.tasks import Tasks, restart_on_error, set_within, within
from poold.util.threads import in_own_thread
from poold.util.units import MIB
from poold.util.warn_once import WarnOnce
from poold.wire.views import DAY_S, EventSearch, Period, TimelineQuery, TimelineView

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_BYTES = 64 * MIB
_FORMAT = 1
_LONGEST_TEXT = 2000
_MOST_PENDING = 5000
_MOST_PERIODS = 20_000
_WRITE_GAP_S = 0.1
_MARK_EVERY_S = 60
_TIMEOUT_S = 5
_SIZE_PRAGMAS = ("page_count", "freelist_count", "page_size")
# An open period ends at infinity, so that one index finds all that reach into a window.
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA user_version = {_FORMAT};
    CREATE TABLE IF NOT EXISTS events (number INTEGER PRIMARY KEY, kind TEXT, model TEXT, words TEXT, event BLOB);
    CREATE TABLE IF NOT EXISTS periods (
        id INTEGER PRIMARY KEY, worker_id TEXT, devices BLOB, model TEXT, instance TEXT, activity TEXT,
        is_awaited INTEGER, began REAL, ended REAL, reason TEXT
    );
    CREATE INDEX IF NOT EXISTS periods_by_end ON periods (ended);
    CREATE INDEX IF NOT EXISTS periods_by_model ON periods (model, ended);
    CREATE TABLE IF NOT EXISTS watched (id INTEGER PRIMARY KEY, until REAL);
"""


class Archive:
    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._db: sqlite3.Connection | None = None
        self._pending: deque[PoolEvent | Period] = deque(maxlen=_MOST_PENDING)
        self._has_pending = asyncio.Event()
        self._is_closed = False
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._trouble = WarnOnce(log, "Events and the timeline are stored again.")

    async def open(self) -> tuple[PoolEvent, ...]:
        """Returns the newest events, oldest first."""
        self._tasks.spawn(self._keep_written())
        with suppress(PoolError):
            return await self.events(EventSearch(limit=2000))
        return ()

    async def close(self) -> None:
        if not self._is_closed:
            with suppress(PoolError):
                await self._use(lambda db: db.close(), marks=True)
            self._is_closed = True
            await self._tasks.close()

    def add(self, entry: PoolEvent | Period) -> None:
        """A period replaces the one with its id."""
        self._pending.append(entry)
        self._has_pending.set()

    async def events(self, search: EventSearch) -> tuple[PoolEvent, ...]:
        """The newest that match, oldest first."""
        where: list[tuple[str, Any]] = [("instr(words, ?)", word) for word in _storable(search.text).casefold().split()]
        where += [("model = ?", _storable(search.model))] if search.model else []
        where += [("instr(?, ' ' || kind || ' ')", f" {' '.join(WORTH_A_LOOK)} ")] if search.only_trouble else []
        rows = await self._select("event FROM events", [("number > ?", search.after), *where], "number", search.limit)
        return tuple(codec.from_json(event, PoolEvent) for (event,) in reversed(rows))

    async def timeline(self, query: TimelineQuery) -> TimelineView:
        now, names = time.time(), {"worker_id": query.worker_id, "model": query.model}
        where = [(f"{column} = ?", _storable(name)) for column, name in names.items() if name]
        rows = await self._select(
            "* FROM periods", [("ended > ?", now - query.window_s), *where], "ended", _MOST_PERIODS
        )
        periods = tuple(map(_period_of, rows))
        cut_at = periods[-1].ended if len(periods) == _MOST_PERIODS else None
        return TimelineView(now=now, periods=periods, complete_since=cut_at)

    async def last_periods(self, model: str, since: float) -> tuple[Period, ...]:
        """The model's latest periods, the newest first."""
        rows = await self._select("* FROM periods", [("model = ?", model), ("began >= ?", since)], "ended", 50)
        return tuple(map(_period_of, rows))

    async def _select(self, what: str, where: Sequence[tuple[str, Any]], order: str, limit: int) -> list[Any]:
        sql = f"SELECT {what} WHERE {' AND '.join(each for each, _ in where)} ORDER BY {order} DESC LIMIT {limit}"
        return await self._use(lambda db: db.execute(sql, [value for _, value in where]).fetchall())

    @restart_on_error
    async def _keep_written(self) -> None:
        while True:
            await set_within(self._has_pending, _MARK_EVERY_S)
            self._has_pending.clear()
            with suppress(PoolError):
                await self._use(lambda _: None, marks=True)
            await asyncio.sleep(_WRITE_GAP_S)

    async def _use(self, then: Callable[[sqlite3.Connection], T], *, marks: bool = False) -> T:
        """Writes what is pending first. The lock is held until the thread ends, even if the caller has left."""

        async def use() -> T:
            async with self._lock:
                entries = list(self._pending)
                self._pending.clear()
                return await in_own_thread(self._write_and_call, entries, marks, then)

        try:
            # On a disk that hangs, calls must not pile up behind the one that is stuck.
            async with asyncio.timeout(_TIMEOUT_S), self._lock:
                pass
            return await within(self._tasks.run_shielded(use()), _TIMEOUT_S)
        except TimeoutError:
            raise PoolError(Code.MANAGER_UNAVAILABLE, f"{self._path} does not answer. Check its disk.") from None

    def _write_and_call(
        self, entries: list[PoolEvent | Period], marks: bool, then: Callable[[sqlite3.Connection], T]
    ) -> T:
        try:
            db = self._db = self._db or self._connect()
            try:
                if entries or marks:
                    self._write(db, entries)
                    self._trouble.clear()
            except sqlite3.OperationalError as error:
                self._trouble.warn(f"Events and the timeline cannot be stored in {self._path}: {error}.")
            return then(db)
        except (OSError, sqlite3.Error) as error:
            message = f"{self._path}, which holds events and the timeline, cannot be used: {error}."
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
            db.executescript(f"PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = {MIB}; {_SCHEMA}")
            with db:
                # The last daemon may have died. What it saw is known only up to its last mark.
                db.execute("UPDATE periods SET ended = (SELECT until FROM watched) WHERE ended = ?", [math.inf])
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

    def _write(self, db: sqlite3.Connection, entries: list[PoolEvent | Period]) -> None:
        now = time.time()
        with db:
            for each in entries:
                table, row = (
                    ("events", _event_row(each)) if isinstance(each, PoolEvent) else ("periods", _period_row(each))
                )
                db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
                self._make_room(db)
            if entries or db.execute("SELECT 1 FROM periods WHERE ended = ?", [math.inf]).fetchone():
                db.execute("REPLACE INTO watched VALUES (0, ?)", [now])
                db.execute("DELETE FROM periods WHERE ended < ?", [now - 2 * DAY_S])

    def _make_room(self, db: sqlite3.Connection) -> None:
        """An eighth of the bound is left for the write-ahead log."""
        pages, free, size = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in _SIZE_PRAGMAS)
        if (pages - free) * size > self._max_bytes * 7 / 8:
            for table, age in (("events", "number"), ("periods", "ended")):
                oldest = f"SELECT rowid FROM {table} ORDER BY {age} LIMIT (SELECT count(*) / 50 + 1 FROM {table})"
                db.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest}) AND {age} < ?", [math.inf])


def _storable(text: str) -> str:
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()


def _event_row(event: PoolEvent) -> tuple[Any, ...]:
    message = _storable(event.message)
    stored = codec.to_json(codec.write(event) | {"message": message})
    return event.number, event.kind, event.model, f"{event.kind} {message}".casefold(), stored


def _period_row(period: Period) -> tuple[Any, ...]:
    where = period.worker_id, codec.to_json(period.devices), period.model, period.instance
    when = period.began, period.ended or math.inf
    return period.id, *where, period.activity, period.is_awaited, *when, _storable(period.reason)


def _period_of(row: Sequence[Any]) -> Period:
    return Period(
        id=row[0],
        worker_id=row[1],
        devices=tuple(codec.parse_json(row[2])),
        model=row[3],
        instance=row[4],
        activity=row[5],
        is_awaited=bool(row[6]),
        began=row[7],
        ended=None if row[8] == math.inf else row[8],
        reason=row[9],
    )
