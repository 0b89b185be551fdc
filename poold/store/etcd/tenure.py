"""One term of leadership in etcd: keeping it, and the reads and fenced writes during it."""

import asyncio
import logging
import time
import uuid
from collections.abc import Collection, Iterator, Mapping

from poold.domain.errors import PoolError
from poold.store.errors import not_leading, unavailable
from poold.store.etcd.client import (
    OUT_OF_RANGE,
    RETRY_PAUSE_S,
    EtcdClient,
    EtcdError,
    EtcdRefusal,
    Json,
    NoAnswer,
    decode,
    encode,
    revision_of,
)
from poold.store.etcd.layout import Layout, created_at, delete, first, found_by, get, put, unchanged_since
from poold.store.etcd.lease import EtcdLease
from poold.wire.term import Term

log = logging.getLogger(__name__)

REREAD_S = 2
HISTORY_S = 1800
_RETRY_FOR_S = 15
_PAGE_KEYS = 250

# By default etcd takes 128 operations and 1.5 MiB in one transaction.
_BATCH_CHANGES = 100
_BATCH_BYTES = 1_500_000


class Tenure:
    def __init__(self, client: EtcdClient, layout: Layout, lease: EtcdLease, term: Term) -> None:
        self.term = term
        self._client = client
        self._layout = layout
        self._lease = lease
        self._written_at = term.number
        self._lock = asyncio.Lock()
        self._over = asyncio.Event()
        self._loops = [asyncio.create_task(loop) for loop in (lease.keep(), self._watch_key(), self._compact())]
        for loop in self._loops:
            loop.add_done_callback(self._loop_ended)

    @property
    def holds(self) -> bool:
        return not self._over.is_set() and self._lease.left_s > 0

    def end(self) -> None:
        self._over.set()
        for loop in self._loops:
            loop.cancel()

    async def ended(self) -> None:
        await asyncio.wait(self._loops)

    async def read_keys(self, keys: Collection[str]) -> dict[str, bytes]:
        reads = [get(self._layout.data + key.encode()) for key in keys]
        entries: dict[str, bytes] = {}
        for at in range(0, len(reads), _BATCH_CHANGES):
            reply = await self._call_with_retries("kv/txn", {"success": reads[at : at + _BATCH_CHANGES]}, [])
            entries.update(self._entry(item) for item in found_by(reply) if item)
        return entries

    async def read_range(self, start: str, end: str | None, limit: int | None) -> dict[str, bytes]:
        async with self._lock:
            while True:
                try:
                    return await self._read_pages(start, end, limit)
                except EtcdRefusal as refusal:
                    if refusal.grpc_code != OUT_OF_RANGE:  # The revision was compacted between pages.
                        raise

    async def commit(self, changes: Mapping[str, bytes | None]) -> None:
        batches = list(_batches(self._layout, changes))
        async with self._lock:
            if not self.holds:
                raise not_leading()
            for index, batch in enumerate(batches):
                try:
                    await self._write(batch)
                except PoolError:
                    if index:
                        self.end()  # The store holds a part of this commit.
                    raise

    async def write_identity(self, value: bytes) -> None:
        async with self._lock:
            await self._write([put(self._layout.identity, value)])

    def _loop_ended(self, loop: asyncio.Task[None]) -> None:
        if not loop.cancelled() and (error := loop.exception()):
            log.error("This manager's term ends, since a task that keeps it has failed.", exc_info=error)
        self.end()

    async def _read_pages(self, start: str, end: str | None, limit: int | None) -> dict[str, bytes]:
        entries: dict[str, bytes] = {}
        data = self._layout.data
        wanted = self._layout.data_from(data + start.encode()) | {"revision": 0}
        if end is not None:
            wanted["range_end"] = encode(data + end.encode())
        while True:
            wanted["limit"] = _PAGE_KEYS if limit is None else limit - len(entries)
            page = await self._call_with_retries("kv/range", wanted, [])
            entries.update(map(self._entry, page.get("kvs", [])))
            if not page.get("more") or len(entries) == limit:
                return entries
            wanted["key"] = encode(decode(page["kvs"][-1], "key") + b"\0")
            wanted["revision"] = wanted["revision"] or revision_of(page)

    def _entry(self, item: Json) -> tuple[str, bytes]:
        return decode(item, "key").removeprefix(self._layout.data).decode(), decode(item, "value")

    async def _write(self, operations: list[Json]) -> None:
        """Carry out one transaction, at most once and only during this term.

        It names itself in `last_write` and requires that key to be unchanged. So a repeat only reads back
        what an earlier attempt did, and an attempt that arrives late does nothing.
        """
        layout, name = self._layout, uuid.uuid4().hex.encode()
        transaction = {
            "compare": [
                created_at(layout.leader, self.term.number),
                unchanged_since(layout.last_write, self._written_at),
            ],
            "success": [put(layout.last_write, name), *operations],
            "failure": [get(layout.last_write)],
        }
        unanswered: list[NoAnswer] = []
        refusal = None
        try:
            try:
                reply = await self._call_with_retries("kv/txn", transaction, unanswered)
            except EtcdRefusal as error:
                # The write that fills etcd's quota can be refused and carried out all the same.
                refusal = error
                reply = await self._call_with_retries("kv/txn", {"success": [get(layout.last_write)]}, [])
        except (PoolError, asyncio.CancelledError):
            self.end()
            raise
        if (reply.get("succeeded") and not refusal) or decode(found_by(reply)[0], "value") == name:
            self._written_at = revision_of(reply)
            return
        if unanswered or not refusal:
            self.end()
        raise refusal or not_leading()

    async def _call_with_retries(self, method: str, body: Json, unanswered: list[NoAnswer]) -> Json:
        """Repeat a request through a member's failure, and note each attempt that got no answer."""
        give_up_at = time.monotonic() + _RETRY_FOR_S
        while self.holds and time.monotonic() < give_up_at:
            try:
                return await self._client.call_once(method, body)
            except NoAnswer as failure:
                unanswered.append(failure)
                await asyncio.sleep(RETRY_PAUSE_S)
        raise unanswered[-1] if unanswered else not_leading()

    async def _watch_key(self) -> None:
        """Return once the election key is not this term's. It can be deleted while the lease lives."""
        key = self._layout.leader
        while True:
            try:
                found = await self._client.call("kv/range", {"key": encode(key)})
            except EtcdError:
                await asyncio.sleep(REREAD_S)
                continue
            if int(first(found).get("create_revision", 0)) != self.term.number:
                return
            await self._client.wait_for_change(key, revision_of(found), REREAD_S)

    async def _compact(self) -> None:
        """Drop old revisions, which etcd would keep until it is full.

        This takes the history of etcd's other users too, so it always leaves them the last HISTORY_S.
        """
        old = self.term.number
        while True:
            await asyncio.sleep(HISTORY_S)
            try:
                now = revision_of(await self._client.call("kv/range", {"key": encode(self._layout.leader)}))
                await self._compact_before(old)
                old = now
            except EtcdError as error:
                log.warning("Cannot compact etcd's history. %s", error)

    async def _compact_before(self, revision: int) -> None:
        try:
            await self._client.call("kv/compaction", {"revision": revision})
        except EtcdRefusal as refusal:
            if refusal.grpc_code != OUT_OF_RANGE:  # Somebody else has compacted further.
                raise


def _batches(layout: Layout, changes: Mapping[str, bytes | None]) -> Iterator[list[Json]]:
    batch: list[Json] = []
    room = _BATCH_BYTES
    for name, value in changes.items():
        key = layout.data + name.encode()
        size = len(key) + len(value or b"")
        if size > _BATCH_BYTES:
            raise unavailable(f"The entry {name!r} has {size} bytes, and etcd takes {_BATCH_BYTES} at most.")
        if size > room or len(batch) == _BATCH_CHANGES:
            yield batch
            batch, room = [], _BATCH_BYTES
        batch.append(delete(key) if value is None else put(key, value))
        room -= size
    if batch:
        yield batch
