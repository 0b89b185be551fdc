"""The timings of the pool's requests, with their totals."""

import heapq
import json
import math
import sqlite3
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, astuple

from poold.config.schema import HistoryConfig
from poold.domain.errors import Code, PoolError
from poold.store.history import totals
from poold.store.history.file import HistoryFile, is_full
from poold.util.text import encodable
from poold.util.units import DAY_S
from poold.wire.history.requests import PastRequest, RequestBatch, RequestRow, RequestsQuery, UnpackedBatch, explained
from poold.wire.views import Period

_HOURS_KEPT_S = 400 * DAY_S
_BATCHES_KEPT_S = 7 * DAY_S
_TIMEOUT_S = 15
_REMOVED_AT_ONCE = 20_000
_REMOVED_FOR_ROOM = 200
_ROWS_IN_A_COPY = 5000
_COLUMNS = ", ".join(RequestRow.__struct_fields__)
_DURATION = "queue_s + wake_s + pause_s + first_token_s + generation_s"
SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS requests (number INTEGER PRIMARY KEY AUTOINCREMENT, devices, {_COLUMNS});
    CREATE INDEX IF NOT EXISTS requests_by_end ON requests (ended);
    CREATE INDEX IF NOT EXISTS requests_by_id ON requests (id, ended);
    CREATE INDEX IF NOT EXISTS requests_by_model ON requests (model, ended);
    CREATE INDEX IF NOT EXISTS requests_by_asked ON requests (asked, ended) WHERE asked NOT NULL;
    CREATE TABLE IF NOT EXISTS batches (id TEXT UNIQUE, taken_at REAL, first INTEGER, last INTEGER);
    CREATE INDEX IF NOT EXISTS batches_by_time ON batches (taken_at);
    CREATE TABLE IF NOT EXISTS removed (id INTEGER PRIMARY KEY, until REAL);
    INSERT OR IGNORE INTO removed VALUES (0, 0);
    {totals.SCHEMA}
"""
_INSERT = f"INSERT INTO requests (devices, {_COLUMNS}) VALUES "
_VALUES = f"(?{', ?' * len(RequestRow.__struct_fields__)})"
# Each statement has a cost of its own, and each size of statement stays compiled.
_ROWS_IN_A_STATEMENT = 16
_AGES = {"requests": "ended", "spans": "ended", "batches": "taken_at"}

# Otherwise sqlite3 searches for an adapter for each such value, which is a fifth of what it costs to insert a row.
sqlite3.register_adapter(bool, int)
sqlite3.register_adapter(type(None), lambda none: none)


class RequestLog:
    def __init__(self, path: Path) -> None:
        self._file = HistoryFile(path, "past requests", SCHEMA, _TIMEOUT_S)
        self.close = self._file.close

    async def add(self, batches: Sequence[UnpackedBatch], periods: Sequence[Period], bounds: HistoryConfig) -> None:
        """`periods` must include those in which the requests ran. What has been added before is passed over."""

        def add(db: sqlite3.Connection) -> None:
            now, devices = time.time(), {each.instance: json.dumps(each.devices) for each in periods}
            rows = [row for batch in batches for row in _insert(db, batch, devices)]
            totals.add_gpu_time(db, periods, rows, now)
            _prune(db, bounds, now)

        if not await self._file.use(lambda db: self._file.write(db, lambda: add(db))):
            raise PoolError(Code.MANAGER_UNAVAILABLE, "The manager cannot store past requests. Check its disk.")

    async def search(self, query: RequestsQuery) -> tuple[PastRequest, ...]:
        conditions = {
            "ended >= ?": query.since,
            "ended <= ?": query.until,
            "key = ?": query.key,
            "status = ?": query.status,
            "id = ?": query.id,
            f"{_DURATION} >= ?": query.min_duration_s,
        }
        # One query with OR would sort all of a model's requests, where two each follow an index.
        choices = [{"model = ?": query.model}, {"asked = ?": query.model}] if query.model else [{}]

        def search(db: sqlite3.Connection) -> tuple[PastRequest, ...]:
            found = [row for choice in choices for row in _newest(db, conditions | choice, query.limit)]
            return tuple(map(_past_request, heapq.nlargest(query.limit, found, key=lambda row: (row[1], row[0]))))

        return await self._file.use(search)

    async def totals(self, since: float, until: float) -> totals.Totals:
        def read(db: sqlite3.Connection) -> totals.Totals:
            now, (removed_until,) = time.time(), db.execute("SELECT until FROM removed").fetchone()
            return totals.read(db, since, until, max(removed_until, now - totals.SPANS_KEPT_S), now)

        return await self._file.use(read)

    async def batches_after(self, moment: float) -> tuple[RequestBatch, ...]:
        """The next few, in the order in which they were taken."""

        def read(db: sqlite3.Connection) -> tuple[RequestBatch, ...]:
            batches, count = [], 0
            later = db.execute("SELECT * FROM batches WHERE taken_at > ? ORDER BY taken_at LIMIT 1000", [moment])
            for batch_id, taken_at, *numbers in later.fetchall():
                rows = db.execute(f"SELECT {_COLUMNS} FROM requests WHERE number BETWEEN ? AND ?", numbers).fetchall()
                batches.append(RequestBatch.of(batch_id, list(map(_row_of, rows)), taken_at))
                if (count := count + len(rows)) >= _ROWS_IN_A_COPY:
                    break
            return tuple(batches)

        return await self._file.use(read)

    async def last_taken_at(self) -> float:
        return await self._file.use(lambda db: db.execute("SELECT max(taken_at) FROM batches").fetchone()[0] or 0.0)

    async def counted_until(self) -> float:
        """The end of the latest time on a GPU that has been added."""
        return await self._file.use(lambda db: db.execute("SELECT max(ended) FROM spans").fetchone()[0] or 0.0)


def _insert(db: sqlite3.Connection, batch: UnpackedBatch, devices: dict[str, str]) -> Sequence[RequestRow]:
    if db.execute("SELECT 1 FROM batches WHERE id = ?", [batch.id]).fetchone() or not (rows := batch.rows):
        return []
    for at in range(0, len(rows), _ROWS_IN_A_STATEMENT):
        values = [(devices.get(row.instance or ""), *astuple(row)) for row in rows[at : at + _ROWS_IN_A_STATEMENT]]
        db.execute(_INSERT + ", ".join([_VALUES] * len(values)), list(chain.from_iterable(values)))
    (last,) = db.execute("SELECT max(number) FROM requests").fetchone()
    first = last - len(rows) + 1
    db.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", (batch.id, batch.taken_at or time.time(), first, last))
    totals.add_requests(db, first, last)
    return rows


def _newest(db: sqlite3.Connection, conditions: dict[str, Any], limit: int) -> list[Any]:
    given = {sql: value for sql, value in conditions.items() if value is not None}
    values = [encodable(each) if isinstance(each, str) else each for each in given.values()]
    index = "INDEXED BY requests_by_id" if "id = ?" in given else ""
    where = " AND ".join(given) or "true"
    sql = f"SELECT number, {_COLUMNS} FROM requests {index} WHERE {where} ORDER BY ended DESC LIMIT {limit}"
    return db.execute(sql, values).fetchall()


def _prune(db: sqlite3.Connection, bounds: HistoryConfig, now: float) -> None:
    """Each call does a bounded amount of work. For room, the hourly totals go only once no single request is left."""
    kept_s = {"requests": bounds.keep_days * DAY_S, "spans": totals.SPANS_KEPT_S, "batches": _BATCHES_KEPT_S}
    for table, seconds in kept_s.items():
        _remove_oldest(db, table, _REMOVED_AT_ONCE, now - seconds)
    db.execute("DELETE FROM hours WHERE hour < ?", [now - _HOURS_KEPT_S])
    for _ in range(_REMOVED_AT_ONCE // _REMOVED_FOR_ROOM):
        if not is_full(db, bounds.max_gb * 1e9):
            break
        if not _remove_oldest(db, "requests", _REMOVED_FOR_ROOM, math.inf):
            db.execute("DELETE FROM hours WHERE hour = (SELECT min(hour) FROM hours)")


def _remove_oldest(db: sqlite3.Connection, table: str, count: int, before: float) -> int:
    age = _AGES[table]
    oldest = db.execute(f"SELECT rowid, {age} FROM {table} WHERE {age} < ? ORDER BY {age} LIMIT {count}", [before])
    if rows := oldest.fetchall():
        db.executemany(f"DELETE FROM {table} WHERE rowid = ?", [row[:1] for row in rows])
        if table == "requests":
            db.execute("UPDATE removed SET until = max(until, ?)", rows[-1][1:])
    return len(rows)


def _row_of(values: Sequence[Any]) -> RequestRow:
    row = RequestRow(*values)
    row.is_background, row.is_split = bool(row.is_background), bool(row.is_split)
    return row


def _past_request(values: Sequence[Any]) -> PastRequest:
    fields = asdict(row := _row_of(values[1:]))
    fields["model"] = row.model or row.asked
    del fields["instance"], fields["is_split"]
    return PastRequest(
        **fields,
        number=values[0],
        duration_s=round(row.ended - row.began, 4),
        why=row.cause and explained(row.cause, row.held_by),
    )
