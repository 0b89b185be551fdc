"""One host's responses in a SQLite file. Every call blocks.

A turn holds only its own items, and points to its parent. One that is deleted or expires can no longer be asked for,
but its items stay for as long as a later turn has them in its history.
"""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, invalid
from poold.wire import responses as r

_FORMAT = 1
_BYTES_OF_A_ROW = 200
_EVENT_ROWS_AT_A_TIME = 64
_EXPIRED_AT_A_TIME = 200
# A router that generates a response reports every second.
_ABANDONED_AFTER_S = 15
_ABANDONED = {"code": "server_error", "message": "The poold that was generating this response has gone. Send it again."}

_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS turns (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, owner TEXT, parent INTEGER, changed REAL, is_open INTEGER,
        session TEXT, instance TEXT, event_count INTEGER DEFAULT 0, item_bytes INTEGER DEFAULT 0,
        event_bytes INTEGER DEFAULT 0, response BLOB DEFAULT x'',
        size AS ({_BYTES_OF_A_ROW} + item_bytes + event_bytes + length(response))
    );
    CREATE INDEX IF NOT EXISTS turns_by_parent ON turns (parent);
    CREATE INDEX IF NOT EXISTS turns_by_age ON turns (changed) WHERE id NOT NULL;
    CREATE INDEX IF NOT EXISTS turns_by_owner ON turns (owner, changed) WHERE id NOT NULL;
    CREATE TABLE IF NOT EXISTS items (
        place INTEGER PRIMARY KEY, turn INTEGER, id TEXT, is_output INTEGER, can_be_named INTEGER, item BLOB
    );
    CREATE INDEX IF NOT EXISTS items_by_turn ON items (turn);
    CREATE INDEX IF NOT EXISTS items_by_id ON items (id) WHERE can_be_named;
    CREATE TABLE IF NOT EXISTS events (turn INTEGER, until INTEGER, data BLOB, PRIMARY KEY (turn, until));
    CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, size INTEGER);
    CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON turns BEGIN
        INSERT INTO owners VALUES (new.owner, new.size) ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
    END;
    CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE ON turns BEGIN
        UPDATE owners SET size = size + new.size - old.size WHERE owner = new.owner;
    END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON turns BEGIN
        DELETE FROM items WHERE turn = old.number;
        UPDATE owners SET size = size - old.size WHERE owner = old.owner;
        DELETE FROM owners WHERE owner = old.owner AND size = 0;
    END;
    PRAGMA user_version = {_FORMAT};
"""
_ITEMS_OF_CHAIN = """
    WITH RECURSIVE chain(turn) AS (SELECT :turn UNION ALL SELECT parent FROM turns JOIN chain ON number = turn)
    SELECT {} FROM items WHERE turn IN chain
"""


class _Item(msgspec.Struct):
    id: Any = None


class ResponseFile:
    def __init__(self, path: Path, *, may_be_shared: bool) -> None:
        """A write-ahead log saves most syncs, but does not work between hosts."""
        self.oldest = 0.0
        """What has last changed before this time has expired."""
        self._opened_at = time.time()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            os.close(os.open(path, os.O_CREAT, 0o600))
        self._db = db = sqlite3.connect(path, check_same_thread=False, isolation_level="IMMEDIATE")
        try:
            if (version := self._value("PRAGMA user_version")) > _FORMAT:
                raise sqlite3.NotSupportedError("a newer poold has written it")
            if not version:
                db.executescript(f"PRAGMA auto_vacuum = FULL; {_SCHEMA}")
            db.executescript(
                f"PRAGMA journal_mode = {'DELETE' if may_be_shared else 'WAL'}; PRAGMA synchronous = NORMAL;"
                "PRAGMA secure_delete = ON; PRAGMA wal_autocheckpoint = 200; PRAGMA journal_size_limit = 1000000;"
                "PRAGMA cache_size = -256"
            )
        except sqlite3.Error:
            db.close()
            raise
        db.row_factory = sqlite3.Row

    def close(self) -> None:
        self._db.close()

    def add(self, new: r.NewResponse, limit_bytes: float) -> None:
        if len(new.input) + len(new.response) > limit_bytes / 2:
            raise _too_large()
        if self._value("SELECT 1 FROM turns WHERE id = ?", new.id):
            return
        parent = new.parent and self._find(r.OwnedResponse(owner=new.owner, id=new.parent))["number"]
        with self._db:
            sql = "INSERT INTO turns (id, owner, parent, session) VALUES (?, ?, ?, ?)"
            number = self._db.execute(sql, (new.id, new.owner, parent, new.session)).lastrowid or 0
            self._add_items(number, new.id, new.input, is_output=False)
            self._update(number, new, 0, limit_bytes)

    def extend(self, state: r.ResponseState, limit_bytes: float) -> None:
        """Raises `PoolError` if the response is no longer wanted."""
        turn = self._find(state)
        if not turn["is_open"]:
            raise r.no_such_response(state.id)
        with self._db:
            self._update(turn["number"], state, turn["event_count"], limit_bytes)

    def response(self, asked: r.OwnedResponse) -> r.ResponseJson:
        return r.ResponseJson(self._find(asked)["response"])

    def cancel(self, asked: r.OwnedResponse) -> r.ResponseJson:
        if (turn := self._find(asked))["is_open"]:
            self._end(turn, status="cancelled")
        elif not json.loads(turn["response"]).get("background"):
            raise invalid("Only a response that was made with background: true can be cancelled.")
        return self.response(asked)

    def delete(self, asked: r.OwnedResponse) -> None:
        self._forget_for_good([self._find(asked)["number"]])

    def expire(self) -> bool:
        """Returns whether more may have expired."""
        sql = "SELECT number FROM turns WHERE id NOT NULL AND changed <= ? LIMIT ?"
        if expired := [number for (number,) in self._db.execute(sql, (self.oldest, _EXPIRED_AT_A_TIME))]:
            self._forget_for_good(expired)
        return len(expired) == _EXPIRED_AT_A_TIME

    def conversation(self, asked: r.OwnedResponse) -> r.Conversation:
        if (turn := self._find(asked))["is_open"]:
            raise invalid(f"The response {asked.id} is not finished. Wait for it, or cancel it.")
        # SQLite joins the items, since each row that Python takes would have to wait for the GIL.
        sql = f"SELECT CAST(group_concat(item) AS BLOB) FROM ({_ITEMS_OF_CHAIN.format('item')} ORDER BY place)"
        items = self._db.execute(sql, {"turn": turn["number"]}).fetchone()[0]
        return r.Conversation(items or b"", turn["instance"], turn["session"])

    def events(self, query: r.ResponseEventQuery) -> r.ResponseEvents:
        turn = self._find(query)
        sql = "SELECT until, data FROM events WHERE turn = ? AND until > ? ORDER BY until LIMIT ?"
        rows = self._db.execute(sql, (turn["number"], query.start, _EVENT_ROWS_AT_A_TIME)).fetchall()
        end = rows[-1]["until"] if len(rows) == _EVENT_ROWS_AT_A_TIME else turn["event_count"]
        events = _last(b"".join(row["data"] for row in rows), end - query.start)
        return r.ResponseEvents(events, end, None if turn["is_open"] or end < turn["event_count"] else turn["response"])

    def input_items(self, query: r.InputItemQuery) -> r.StoredItems:
        paging, sql = query.paging, _ITEMS_OF_CHAIN.format("place, id") + "AND NOT (is_output AND turn = :turn)"
        rows = self._db.execute(f"{sql} ORDER BY place", {"turn": self._find(query)["number"]}).fetchall()
        if paging.order == "desc":
            rows.reverse()
        # Of two items with one id the later counts, so that paging always moves on.
        positions = {row["id"]: at for at, row in enumerate(rows)}
        for param, cursor in (("after", paging.after), ("before", paging.before)):
            if cursor and cursor not in positions:
                raise invalid(f"The response has no input item {shown(cursor)}.", param)
        rows = rows[positions.get(paging.after, -1) + 1 : positions.get(paging.before)]
        page = rows[-paging.limit :] if paging.before and not paging.after else rows[: paging.limit]
        sql = "SELECT item FROM items WHERE place = ?"
        items = (r.StoredItem(row["id"], self._value(sql, row["place"])) for row in page)
        return r.StoredItems(tuple(items), len(rows) > len(page))

    def items(self, asked: r.ItemReferences) -> r.StoredItems:
        sql = """SELECT item FROM items JOIN turns ON number = turn WHERE items.id = ? AND can_be_named
            AND owner = ? AND turns.id NOT NULL AND changed > ? ORDER BY place DESC"""
        found = ((each, self._value(sql, each, asked.owner, self.oldest)) for each in asked.ids)
        return r.StoredItems(tuple(r.StoredItem(each, item) for each, item in found if item))

    def _find(self, asked: r.OwnedResponse) -> sqlite3.Row:
        sql = "SELECT * FROM turns WHERE id = ? AND owner = ? AND changed > ?"
        turn: sqlite3.Row | None = self._db.execute(sql, (asked.id, asked.owner, self.oldest)).fetchone()
        if turn is None:
            raise r.no_such_response(asked.id)
        # While this host was down, no router could report.
        if turn["is_open"] and max(turn["changed"], self._opened_at) < time.time() - _ABANDONED_AFTER_S:
            self._end(turn, status="failed", error=_ABANDONED)
            return self._find(asked)
        return turn

    def _end(self, turn: sqlite3.Row, **members: object) -> None:
        response = json.dumps(json.loads(turn["response"]) | members).encode()
        with self._db:
            self._db.execute("UPDATE turns SET is_open = 0, response = ? WHERE number = ?", (response, turn["number"]))

    def _update(self, number: int, state: r.ResponseState, known_events: int, limit_bytes: float) -> None:
        # A report is sent again if its reply was lost.
        if events := _last(state.events, state.event_count - known_events):
            self._db.execute("INSERT INTO events VALUES (?, ?, ?)", (number, state.event_count, events))
        if state.output is not None:
            self._add_items(number, state.id, state.output, is_output=True)
        self._db.execute(
            """UPDATE turns SET changed = ?, is_open = ?, instance = ?, event_count = max(event_count, ?),
            event_bytes = event_bytes + ?, response = coalesce(?, response) WHERE number = ?""",
            (
                *(time.time(), state.output is None, state.instance, state.event_count),
                *(len(events), state.response or None, number),
            ),
        )
        self._make_room(number, limit_bytes)

    def _add_items(self, number: int, response_id: str, array: bytes, *, is_output: bool) -> None:
        """An id that a client has chosen may be easy to guess, so no reference can name its item."""
        rows = []
        for at, item in enumerate(map(bytes, msgspec.json.decode(array, type=list[msgspec.Raw]))):
            given = msgspec.json.decode(item, type=_Item).id
            given = given if isinstance(given, str) else ""
            made = "item_" + hashlib.sha256(f"{response_id} {is_output} {at}".encode()).hexdigest()[:32]
            rows.append((number, given or made, is_output, is_output or not given, item))
        self._db.executemany("INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?)", rows)
        size = len(array) + _BYTES_OF_A_ROW * len(rows)
        self._db.execute("UPDATE turns SET item_bytes = item_bytes + ? WHERE number = ?", (size, number))

    def _make_room(self, newest: int, limit_bytes: float) -> None:
        """The key that holds the most loses its oldest responses, so no key is pushed below an equal share."""
        sql = """SELECT number FROM turns WHERE id NOT NULL
            AND owner = (SELECT owner FROM owners ORDER BY size DESC) ORDER BY changed"""
        while self._value("SELECT total(size) FROM owners") > limit_bytes:
            if (oldest := self._value(sql)) in (newest, None):
                raise _too_large()
            self._forget(oldest)

    def _forget_for_good(self, numbers: Sequence[int]) -> None:
        with self._db:
            for number in numbers:
                self._forget(number)
        # The log still holds the text.
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _forget(self, number: int | None) -> None:
        self._db.execute("DELETE FROM events WHERE turn = ?", (number,))
        self._db.execute("UPDATE turns SET id = NULL, response = x'', event_bytes = 0 WHERE number = ?", (number,))
        unneeded = """SELECT parent FROM turns WHERE number = :turn AND id IS NULL
            AND NOT EXISTS (SELECT 1 FROM turns WHERE parent = :turn)"""
        while turn := self._db.execute(unneeded, {"turn": number}).fetchone():
            self._db.execute("DELETE FROM turns WHERE number = ?", (number,))
            number = turn["parent"]

    def _value(self, sql: str, *parameters: object) -> Any:
        row = self._db.execute(sql, parameters).fetchone()
        return row[0] if row else None


def _last(events: bytes, count: int) -> bytes:
    return b"\n\n".join(events.split(b"\n\n")[-count - 1 :]) if count > 0 else b""


def _too_large() -> PoolError:
    message = "The response does not fit in this key's share of max_total_gb under [responses]."
    return PoolError(Code.REQUEST_TOO_LARGE, message)
