"""Moves a pool from one manager to several."""

import asyncio
from contextlib import AsyncExitStack

from poold.domain.errors import StartupError
from poold.store.etcd.election import Election, StoreSnapshot
from poold.store.etcd.layout import StoreIdentity
from poold.store.etcd.store import EtcdStore
from poold.store.sqlite.store import SqliteStore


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


async def _fill(election: Election, store_id: str, entries: dict[str, bytes]) -> None:
    """Write as the leader, so that managers and other copies are fenced off meanwhile."""
    whole = StoreIdentity(store_id)
    tenure = None
    while not tenure:
        await election.resign()
        seen = await election.snapshot()
        _check_vacant(election, seen, store_id)
        if seen.leader_url is None:
            copied_before = seen.identity == whole
            tenure = await election.claim(seen, "", StoreIdentity(store_id, half_copied=not copied_before))
        else:
            await election.wait_for_change(seen)  # For another copy to end, or a killed one's lease.
    held = await tenure.read_range("", None, None)
    if not copied_before:
        await tenure.commit(dict.fromkeys(held) | entries)
        await tenure.write_identity(whole.dump())
    elif held != entries:
        raise _occupied(election, "an earlier copy of this store, and the two have come to differ")


def _check_vacant(election: Election, seen: StoreSnapshot, store_id: str) -> None:
    if seen.leader_url:
        raise StartupError(
            f"{election.layout.title} has a leader at {seen.leader_url}. Stop its managers before copying."
        )
    if seen.has_data and seen.identity and seen.identity.store_id != store_id:
        raise _occupied(election, "another pool's data")


def _occupied(election: Election, content: str) -> StartupError:
    return StartupError(
        f"{election.layout.title} already holds {content}. Nothing was copied. "
        "To replace it, delete the keys under that prefix first."
    )
