"""Counts requests and tokens, hands the counts to the manager exactly once, and then renews the router's leases."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from attrs import frozen

from poold.domain.access import BATCHES_REMEMBERED, Charge, KeySpec, UsageBatch
from poold.domain.errors import PoolError, StartupError
from poold.domain.quotas import Spent, rounded, today
from poold.router.allowances.leases import Leases, SavedLeases
from poold.store.files import StateFiles
from poold.util.tasks import Tasks, restart_on_error, set_within, within
from poold.util.warn_once import WarnOnce
from poold.wire import operations as ops
from poold.wire.operations import Peer

log = logging.getLogger(__name__)

# The store writes about this many changes atomically, so a batch and its id are stored together.
_ROWS_IN_A_BATCH = 90
_REPORT_EVERY_S = 1
_URGENT_LEASE_GAP_S = 0.1
_MANAGER_TIMEOUT_S = 2
# With more changed sums than this, all move to a file of their own, so that they are not rewritten every second.
_MOST_SUMS_IN_THE_OUTBOX = 500
_SAVE_SUMS_EVERY_S = 10


@frozen
class _Outbox:
    batches: tuple[UsageBatch, ...] = ()
    """These have their ids and must not change, since the manager may have them already."""
    rows: tuple[Charge, ...] = ()
    spent: tuple[Spent, ...] = ()
    """So that budgets hold after a restart without the manager. These are newer than those in `_Sums`."""
    leases: SavedLeases = SavedLeases()


@frozen
class _Sums:
    spent: tuple[Spent, ...] = ()


class UsageMeter:
    def __init__(
        self,
        router: str,
        manager: Peer,
        files: StateFiles,
        path: Path,
        leases: Leases,
        running: Callable[[], Iterable[Charge]],
        tasks: Tasks,
    ) -> None:
        """`running` gives what the requests in flight have used so far."""
        self._leases = leases
        self._running = running
        self._tasks = tasks
        self._router = router
        self._manager = manager
        self._files = files
        self._path = path
        self._counts: dict[tuple[str, str, str, str, str | None], list[Any]] = {}
        """Requests, both kinds of token and cost, by day, the key's name and id, model and team."""
        self._batches: list[UsageBatch] = []
        self._saved = _Outbox()
        self._sums_path, self._sums_saved_at = path.with_suffix(".sums.json"), -math.inf
        self._lock = asyncio.Lock()
        self._spool = path.with_suffix(".d")
        """Where earlier daemons leave the counts of the requests that they finish, a batch to a file."""
        self._sent_from_spool: set[str] = set()
        self._released = False
        self._warning = WarnOnce(log, "Usage is being saved again.")
        self._refusal = WarnOnce(log, "The manager takes usage again.")
        self._cut_off = WarnOnce(log, "Limits follow the manager again.")

    async def load(self) -> None:
        self._saved = await self._files.read_or_set_aside(self._path, _Outbox) or _Outbox()
        self._batches = list(self._saved.batches)
        self._add(self._saved.rows)
        sums = await self._files.read_or_set_aside(self._sums_path, _Sums) or _Sums()
        self._leases.restore(self._saved.leases, sums.spent + self._saved.spent)

    @restart_on_error
    async def report(self) -> None:
        clock, urgent = asyncio.get_running_loop().time, self._leases.is_urgent
        while True:
            due_at = clock() + _REPORT_EVERY_S
            while clock() < due_at and await set_within(urgent, due_at - clock()):
                urgent.clear()
                await self.lease()
                await asyncio.sleep(_URGENT_LEASE_GAP_S)
            await self.flush_in_time()

    def count(self, key: KeySpec, model: str, prompt: int, completion: int, cost: float, requests: int = 1) -> None:
        counts = self._counts.setdefault((today(), key.name, key.id, model, key.team), [0, 0, 0, 0])
        counts[0] += requests
        counts[1] += prompt
        counts[2] += completion
        counts[3] += cost
        if self._released:
            self._tasks.spawn(self.flush())

    async def release(self) -> None:
        """Leave the counts so far to the next poold. Later ones go to the spool, from which it collects them."""
        async with self._lock:
            outbox = self._outbox()
            self._batches, self._counts, self._released = [], {}, True
            if not await self._write(outbox):
                # The next poold must not find the stale file, whose rows may have been sent since.
                with suppress(OSError):
                    await self._files.remove(self._path)
                self._batches = list(outbox.batches)
                self._add(outbox.rows)

    async def close(self) -> None:
        self._leases.is_leaving = True
        await self.flush_in_time()
        await self.save()

    async def flush_in_time(self) -> None:
        try:
            await within(self.flush(), _MANAGER_TIMEOUT_S)
        except TimeoutError:
            await self.save()

    async def flush(self) -> None:
        async with self._lock:
            if self._released:
                await self._write_to_spool()
                return
            # While the manager is unreachable, no new batch is made, so the counts take no more memory.
            more = True
            while await self._send() and self._counts and more:
                more = self._seal()
                await self.save()
            if not self._batches:
                await self._send_spool()
            await self._lease()
            await self._save_sums()
            await self.save()

    async def lease(self) -> None:
        async with self._lock:
            await self._lease()

    async def save(self) -> None:
        """Only a poold that follows a killed one finds the running requests here, and counts them."""
        if not self._released:
            await self._write(self._outbox(self._running()))

    def _outbox(self, running: Iterable[Charge] = ()) -> _Outbox:
        return _Outbox(tuple(self._batches), (*self._rows(), *running), self._leases.spent(), self._leases.saved())

    async def _save_sums(self) -> None:
        """Sums change only under the lock, which the caller holds."""
        leases = self._leases
        if len(leases.unsaved) > _MOST_SUMS_IN_THE_OUTBOX and leases.now() > self._sums_saved_at + _SAVE_SUMS_EVERY_S:
            self._sums_saved_at, sums, owners = leases.now(), _Sums(leases.spent(whole=True)), set(leases.unsaved)
            if await self._store(self._sums_path, sums):
                leases.unsaved -= owners

    async def _lease(self) -> None:
        # Only with no batch in doubt is it known which of this router's counts the manager's sums hold.
        if self._batches:
            self._leases.cut_off()
            return
        query = self._leases.query(self._rows())
        try:
            update = await within(self._manager.call(ops.LEASE_SHARES, query), _MANAGER_TIMEOUT_S)
        except (PoolError, TimeoutError) as error:
            self._leases.cut_off()
            if self._leases.meters:
                self._cut_off.warn(
                    f"The router keeps to its share of each limit. {str(error) or 'No manager answers.'}"
                )
        else:
            self._cut_off.clear()
            self._leases.apply(query, update)

    async def _write(self, outbox: _Outbox) -> bool:
        if outbox != self._saved and await self._store(self._path, outbox):
            self._saved = outbox
        return outbox == self._saved

    async def _store(self, path: Path, value: object) -> bool:
        try:
            await self._files.write(path, value, essential=True)
        except OSError as error:
            cause = error.strerror or "the disk does not answer"
            self._warning.warn(f"Usage cannot be saved in {path.parent}: {cause}. A stop would lose the newest counts.")
            return False
        self._warning.clear()
        return True

    async def _write_to_spool(self) -> None:
        while self._batches or self._counts:
            if not self._batches:
                self._seal()
            batch = self._batches[0]
            if not await self._store(self._spool / f"{batch.id}.json", batch):
                return
            del self._batches[0]

    async def _send_spool(self) -> None:
        """The oldest goes first. It may have been sent already, and the manager remembers only the latest ids."""
        with suppress(PoolError, OSError, StartupError):
            for path in sorted(await self._files.list(self._spool, "*.json")):
                if path.name not in self._sent_from_spool:
                    await self.save()
                    if batch := await self._files.read_or_set_aside(path, UsageBatch):
                        await self._offer(batch)
                    self._sent_from_spool.add(path.name)
                await self._files.remove(path)
                self._sent_from_spool.remove(path.name)

    def _add(self, rows: Iterable[Charge]) -> None:
        for row in rows:
            counts = self._counts.setdefault((row.day, row.key, row.payer, row.model, row.team), [0, 0, 0, 0])
            for at, count in enumerate((row.requests, row.prompt_tokens, row.completion_tokens, row.cost)):
                counts[at] += count

    def _seal(self) -> bool:
        """Make at most as many batches as the manager remembers ids for. Return whether rows are left."""
        rows = self._rows()[: BATCHES_REMEMBERED * _ROWS_IN_A_BATCH]
        self._counts = dict(islice(self._counts.items(), len(rows), None))
        self._batches = [
            UsageBatch(router=self._router, id=_new_batch_id(), rows=rows[at : at + _ROWS_IN_A_BATCH])
            for at in range(0, len(rows), _ROWS_IN_A_BATCH)
        ]
        return bool(self._counts)

    async def _send(self) -> bool:
        with suppress(PoolError):
            while self._batches:
                await self._offer(self._batches[0])
                del self._batches[0]
        return not self._batches

    async def _offer(self, batch: UsageBatch) -> None:
        try:
            await self._manager.call(ops.ADD_USAGE, batch)
        except PoolError as error:
            self._refusal.warn(f"Usage does not reach the manager, and is kept until it does. {error.message}")
            raise
        self._refusal.clear()

    def _rows(self) -> tuple[Charge, ...]:
        return tuple(
            Charge(
                day=day,
                key=key,
                key_id=key_id,
                model=model,
                requests=requests,
                prompt_tokens=prompt,
                completion_tokens=completion,
                team=team,
                cost=rounded(cost),
            )
            for (day, key, key_id, model, team), (requests, prompt, completion, cost) in self._counts.items()
        )


def _new_batch_id() -> str:
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"
