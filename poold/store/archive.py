"""The pool's past: events and the periods of the timeline in one SQLite file, and requests in another.

Nothing depends on these files. Writes never hold up their caller, and a failure costs only history.
"""

import asyncio
import math
import sqlite3
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from poold.domain import codec
from poold.domain.errors import PoolError
from poold.domain.events import WORTH_A_LOOK, PoolEvent, as_told
from poold.models.activity import UNLOADED
from poold.store.history.file import HistoryFile, is_full
from poold.store.history.requests import RequestLog
from poold.util.tasks import Tasks, restart_on_error, set_within
from poold.util.text import encodable
from poold.util.units import DAY_S, MIB
from poold.wire.views import EventSearch, Period, TimelineQuery, TimelineView

T = TypeVar("T")

MAX_BYTES = 64 * MIB
REQUESTS_FILE = "requests.db"
_LONGEST_TEXT = 2000
_MOST_PENDING = 5000
_MOST_PERIODS = 20_000
_WRITE_GAP_S = 0.1
_MARK_EVERY_S = 60
_TIMEOUT_S = 5
_EVENT_TIME = "json_extract(CAST(event AS TEXT), '$.time')"
# An open period ends at infinity, so that one index finds all that reach into a window.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS events (number INTEGER PRIMARY KEY, kind TEXT, model TEXT, words TEXT, event BLOB);
    CREATE TABLE IF NOT EXISTS periods (
        id INTEGER PRIMARY KEY, worker_id TEXT, devices BLOB, model TEXT, instance TEXT, activity TEXT,
        is_awaited INTEGER, began REAL, ended REAL, reason TEXT
    );
    CREATE INDEX IF NOT EXISTS periods_by_end ON periods (ended);
    CREATE INDEX IF NOT EXISTS periods_by_model ON periods (model, ended);
    CREATE TABLE IF NOT EXISTS watched (id INTEGER PRIMARY KEY, until REAL);
    -- The last daemon may have died. What it saw is known only up to its last mark.
    UPDATE periods SET ended = (SELECT until FROM watched) WHERE ended = 9e999;
"""


class Archive:
    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self.requests = RequestLog(path.with_name(REQUESTS_FILE))
        self._file = HistoryFile(path, "events and the timeline", _SCHEMA, _TIMEOUT_S)
        self._max_bytes = max_bytes
        self._pending: deque[PoolEvent | Period] = deque(maxlen=_MOST_PENDING)
        self._has_pending = asyncio.Event()
        self._tasks = Tasks()

    async def open(self) -> tuple[PoolEvent, ...]:
        """Returns the newest events, oldest first."""
        self._tasks.spawn(self._keep_written())
        with suppress(PoolError):
            return await self.events(EventSearch(limit=2000))
        return ()

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(PoolError):
            await self._use(lambda _: None, marks=True)
        await self._file.close()
        await self.requests.close()

    def add(self, entry: PoolEvent | Period) -> None:
        """A period replaces the one with its id."""
        self._pending.append(entry)
        self._has_pending.set()

    async def events(self, search: EventSearch) -> tuple[PoolEvent, ...]:
        """The newest that match, oldest first."""
        words = _storable(search.text).casefold().split()
        where: list[tuple[Any, ...]] = [("(instr(words, ?) OR instr(words, ?))", each, as_told(each)) for each in words]
        where += [("model = ?", _storable(search.model))] if search.model else []
        where += [("instr(?, ' ' || kind || ' ')", f" {' '.join(WORTH_A_LOOK)} ")] if search.only_trouble else []
        where += [(f"{_EVENT_TIME} >= ?", search.since)] if search.since is not None else []
        where += [(f"{_EVENT_TIME} <= ?", search.until)] if search.until is not None else []
        rows = await self._select("event FROM events", [("number > ?", search.after), *where], "number", search.limit)
        return tuple(codec.from_json(event, PoolEvent) for (event,) in reversed(rows))

    async def count_events(self, since: float, until: float) -> Counter[tuple[str, str]]:
        """By kind and model."""
        sql = f"SELECT kind, model, count(*) FROM events WHERE {_EVENT_TIME} BETWEEN ? AND ? GROUP BY 1, 2"
        return await self._use(lambda db: Counter({row[:2]: row[2] for row in db.execute(sql, (since, until))}))

    async def periods_since(self, moment: float, *, with_dormant: bool = True) -> tuple[Period, ...]:
        """Those that had not ended by then, the oldest first.

        An instance is dormant if it has been unloaded, and not asked for, ever since.
        """
        dormant = f"activity = '{UNLOADED}' AND NOT is_awaited AND began < ?1 AND ended = 9e999"
        where = "ended >= ?1" if with_dormant else f"ended >= ?1 AND NOT ({dormant})"
        sql = f"SELECT * FROM periods WHERE {where} ORDER BY ended DESC LIMIT {_MOST_PERIODS}"
        return await self._use(lambda db: tuple(map(_period_of, sorted(db.execute(sql, [moment])))))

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

    async def _select(self, what: str, where: Sequence[tuple[Any, ...]], order: str, limit: int) -> list[Any]:
        """Each condition is followed by its values."""
        sql = f"SELECT {what} WHERE {' AND '.join(each[0] for each in where)} ORDER BY {order} DESC LIMIT {limit}"
        return await self._use(lambda db: db.execute(sql, [value for each in where for value in each[1:]]).fetchall())

    @restart_on_error
    async def _keep_written(self) -> None:
        while True:
            await set_within(self._has_pending, _MARK_EVERY_S)
            self._has_pending.clear()
            with suppress(PoolError):
                await self._use(lambda _: None, marks=True)
            await asyncio.sleep(_WRITE_GAP_S)

    async def _use(self, then: Callable[[sqlite3.Connection], T], *, marks: bool = False) -> T:
        """Writes what is pending first."""

        def write_and_call(db: sqlite3.Connection) -> T:
            entries = [self._pending.popleft() for _ in range(len(self._pending))]
            if entries or marks:
                self._file.write(db, lambda: self._write(db, entries))
            return then(db)

        return await self._file.use(write_and_call)

    def _write(self, db: sqlite3.Connection, entries: list[PoolEvent | Period]) -> None:
        now = time.time()
        for each in entries:
            table, row = ("events", _event_row(each)) if isinstance(each, PoolEvent) else ("periods", _period_row(each))
            db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
            self._make_room(db)
        if entries or db.execute("SELECT 1 FROM periods WHERE ended = ?", [math.inf]).fetchone():
            db.execute("REPLACE INTO watched VALUES (0, ?)", [now])
            db.execute("DELETE FROM periods WHERE ended < ?", [now - 2 * DAY_S])

    def _make_room(self, db: sqlite3.Connection) -> None:
        if is_full(db, self._max_bytes):
            for table, age in (("events", "number"), ("periods", "ended")):
                oldest = f"SELECT rowid FROM {table} ORDER BY {age} LIMIT (SELECT count(*) / 50 + 1 FROM {table})"
                db.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest}) AND {age} < ?", [math.inf])


def _storable(text: str) -> str:
    return encodable(text[:_LONGEST_TEXT])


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
