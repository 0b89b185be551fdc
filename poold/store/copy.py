"""Fills a store: to move a pool from one manager to several, or from a backup."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path

from poold.domain.errors import StartupError
from poold.store.etcd.election import Election, StoreSnapshot
from poold.store.etcd.layout import StoreIdentity
from poold.store.etcd.store import EtcdStore
from poold.store.sqlite.file import SqliteFile
from poold.store.sqlite.store import SqliteStore

Keep = Callable[[str, dict[str, bytes]], None]
"""Saves a store's id and entries before they are replaced."""


async def copy_to_etcd(source: SqliteStore, target: EtcdStore) -> int:
    """Copy every entry and the store's id, which running engines carry, and return the number of entries.

    Both stores are opened and closed here. A refusal is a `StartupError`, and a failure of etcd a
    `PoolError`, after which the copy can be run again.
    """
    if not await asyncio.to_thread(source.path.exists):
        raise StartupError(f"There is no store at {source.path} to copy.")
    async with AsyncExitStack() as stack:
        for store in (source, target):
            stack.push_async_callback(store.close)
            await store.open()
        term = await source.lead("")
        entries = await source.read_range()
        await _fill(target.election, term.store_id, entries)
    return len(entries)


async def replace_sqlite(path: Path, store_id: str, entries: dict[str, bytes], aside: Path) -> bool:
    """Return whether there was a store. It is moved to `aside`, since it may be too damaged to read."""
    draft = path.with_suffix(".restored")

    def replace() -> bool:
        draft.unlink(missing_ok=True)
        with closing(SqliteFile(draft, store_id)) as file:
            file.open()
            try:
                file.write(entries)
            except sqlite3.Error as error:
                raise StartupError(f"Cannot write {draft}: {error}. The store was not changed.") from None
        Path(f"{draft}.lock").unlink()
        present = [ending for ending in ("", "-journal") if Path(f"{path}{ending}").exists()]
        for ending in present:
            Path(f"{path}{ending}").rename(f"{aside}{ending}")
        draft.rename(path)
        return bool(present)

    return await asyncio.to_thread(replace)


async def replace_etcd(target: EtcdStore, store_id: str, entries: dict[str, bytes], keep: Keep) -> None:
    try:
        await target.open()
        await _fill(target.election, store_id, entries, keep)
    finally:
        await target.close()


async def _fill(election: Election, store_id: str, entries: dict[str, bytes], keep: Keep | None = None) -> None:
    """Write as the leader, so that managers and other copies are fenced off meanwhile."""
    whole = StoreIdentity(store_id)
    tenure = None
    while not tenure:
        await election.resign()
        seen = await election.snapshot()
        _check_vacant(election, seen, None if keep else store_id)
        if seen.leader_url is None:
            copied_before = seen.identity == whole and not keep
            tenure = await election.claim(seen, "", StoreIdentity(store_id, half_copied=not copied_before))
        else:
            await election.wait_for_change(seen)  # For another copy to end, or a killed one's lease.
    held = await tenure.read_range("", None, None)
    if keep and held and seen.identity:
        keep(seen.identity.store_id, held)
    if not copied_before:
        await tenure.commit(dict.fromkeys(held) | entries)
        await tenure.write_identity(whole.dump())
    elif held != entries:
        raise _occupied(election, "an earlier copy of this store, and the two have come to differ")


def _check_vacant(election: Election, seen: StoreSnapshot, store_id: str | None) -> None:
    if seen.leader_url:
        raise StartupError(
            f"{election.layout.title} has a leader at {seen.leader_url}. Stop its managers before copying."
        )
    if store_id and seen.has_data and seen.identity and seen.identity.store_id != store_id:
        raise _occupied(election, "another pool's data")


def _occupied(election: Election, content: str) -> StartupError:
    return StartupError(
        f"{election.layout.title} already holds {content}. Nothing was copied. "
        "To replace it, delete the keys under that prefix first."
    )
