"""The SQLite file itself: making it, checking it and writing to it. Every call blocks."""

import fcntl
import os
import sqlite3
import struct
import uuid
import zlib
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from poold.domain.errors import StartupError
from poold.store.base import FORMAT_VERSION
from poold.store.errors import newer_format
from poold.util.disk import sync_folder
from poold.util.units import MIB

_MAGIC = b"SQLite format 3\0"
_APPLICATION_ID = int.from_bytes(b"pool")
# Of SQLite's file header: the magic, `user_version` and `application_id`.
_HEADER = struct.Struct(">16s44xI4xI")

_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE identity (store_id TEXT NOT NULL, checksum INTEGER NOT NULL);
    CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL);
"""
_SELECT = "SELECT key, value, checksum FROM entries"
# A larger file is mostly history, which a start must not wait for. Its entries are checked as they are read.
_CHECKED_WHOLE_UP_TO = 4 * MIB


class SqliteFile:
    """One process's exclusive use of a SQLite file."""

    def __init__(self, path: Path, store_id: str | None = None) -> None:
        """A file that has to be made gets `store_id`, or else a new one."""
        self._new_id = store_id or uuid.uuid4().hex
        self._path = path
        self._held = ExitStack()

    def open(self) -> str:
        """Return the store's id. An existing file is only read, so that it opens on a full disk."""
        try:
            with ExitStack() as held:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock(held)
                if not os.path.lexists(self._path):
                    self._create()
                self._check_header()
                self._db = held.enter_context(closing(_connect(self._path)))
                store_id = self._check_contents()
                if self._path.stat().st_mode & 0o077:
                    self._path.chmod(0o600)
                self._held = held.pop_all()
                return store_id
        except (OSError, sqlite3.Error) as error:
            raise StartupError(
                f"Cannot open the store {self._path}: {error}. "
                "Check that its disk has room and that this user may write to its folder."
            ) from error

    def close(self) -> None:
        self._held.close()

    def read_range(self, start: str, end: str | None, limit: int | None) -> dict[str, bytes]:
        # SQLite sorts every blob after every text, so the empty blob is an end that no key reaches.
        bounds = start, b"" if end is None else end, -1 if limit is None else limit
        return self._checked(self._query(f"{_SELECT} WHERE key >= ? AND key < ? ORDER BY key LIMIT ?", *bounds))

    def read_keys(self, keys: Collection[str]) -> dict[str, bytes]:
        return self._checked([row for key in keys for row in self._query(f"{_SELECT} WHERE key = ?", key)])

    def _checked(self, rows: list[tuple[object, ...]]) -> dict[str, bytes]:
        entries = {}
        for key, value, checksum in rows:
            if not (isinstance(key, str) and isinstance(value, bytes) and checksum == _checksum(key, value)):
                raise self._damaged(f"the entry {key!r} fails its checksum")
            entries[key] = value
        return entries

    def write(self, changes: Mapping[str, bytes | None]) -> None:
        with self._db:
            for key, value in changes.items():
                if value is None:
                    self._db.execute("DELETE FROM entries WHERE key = ?", (key,))
                else:
                    self._db.execute(
                        "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", (key, value, _checksum(key, value))
                    )

    def _lock(self, held: ExitStack) -> None:
        # A file of its own, because on NFS this lock would collide with SQLite's.
        lock = os.open(f"{self._path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        held.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"Another poold is using the store {self._path}. Stop it first, or give each its own state_dir."
            ) from None

    def _create(self) -> None:
        """The file is created atomically, so an empty file is known to be damaged."""
        draft = Path(f"{self._path}.new")
        # SQLite would apply the journal of a deleted file to the new one.
        for leftover in (draft, Path(f"{draft}-journal"), Path(f"{self._path}-journal")):
            leftover.unlink(missing_ok=True)
        draft.touch(0o600)
        store_id = self._new_id
        with closing(_connect(draft)) as db, db:
            db.executescript(f"PRAGMA synchronous = EXTRA; BEGIN; {_SCHEMA}")
            db.execute("INSERT INTO identity VALUES (?, ?)", (store_id, _checksum(store_id)))
        draft.rename(self._path)
        sync_folder(self._path.parent)

    def _check_header(self) -> None:
        """Check the header before SQLite opens the file, since opening may write to it."""
        with self._path.open("rb") as file:
            header = file.read(_HEADER.size)
        if len(header) < _HEADER.size:
            raise self._damaged("it is cut short")
        magic, version, application_id = _HEADER.unpack(header)
        if magic != _MAGIC or application_id != _APPLICATION_ID or version == 0:
            raise self._damaged("it is not a poold database")
        if version > FORMAT_VERSION:
            raise newer_format(f"The store {self._path}", version)

    def _check_contents(self) -> str:
        # The default rollback journal, unlike WAL, needs no room on disk for reading. EXTRA also syncs
        # the journal's removal, which is the moment of commit.
        self._query("PRAGMA synchronous = EXTRA")
        size = self._path.stat().st_size
        if size <= _CHECKED_WHOLE_UP_TO and self._query("PRAGMA integrity_check(1)") != [("ok",)]:
            raise self._damaged("it fails SQLite's integrity check")
        whole = self._query("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        if whole != [(self._path.stat().st_size,)]:
            raise self._damaged("it has the wrong length")
        if size <= _CHECKED_WHOLE_UP_TO:
            self._checked(self._query(_SELECT))
        match self._query("SELECT store_id, checksum FROM identity"):
            case [(str(store_id), checksum)] if checksum == _checksum(store_id):
                return store_id
        raise self._damaged("its id is unreadable")

    def _query(self, sql: str, *parameters: object) -> list[tuple[object, ...]]:
        try:
            return self._db.execute(sql, parameters).fetchall()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # Text that is not UTF-8 comes without a code, and a missing table with the generic one.
            name = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
                raise self._damaged("SQLite cannot make sense of it") from error
            raise

    def _damaged(self, why: str) -> StartupError:
        return StartupError(
            f"The store {self._path} is damaged: {why}. It was left untouched. "
            "Restore it from a backup, or move it away to start with an empty one."
        )


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=5, isolation_level="IMMEDIATE")


def _checksum(key: str, value: bytes = b"") -> int:
    """SQLite checks its own structure, but would not notice a changed byte within a value."""
    return zlib.crc32(value, zlib.crc32(key.encode()))
