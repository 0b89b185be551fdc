"""Hands the timings of requests to the manager. While that is away, they wait on disk, within a bound."""

import asyncio
import logging
import secrets
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from poold.domain.errors import PoolError, StartupError
from poold.store.files import StateFiles
from poold.util.tasks import Tasks, restart_on_error, within
from poold.util.warn_once import WarnOnce
from poold.wire import operations as ops
from poold.wire.history.requests import RequestBatch, RequestRow

log = logging.getLogger(__name__)

_SEND_EVERY_S = 1
_RETRY_EVERY_S = 3
_MANAGER_TIMEOUT_S = 2
_ROWS_IN_A_BATCH = 2000
_MOST_IN_MEMORY = 50_000
_MOST_BYTES_ON_DISK = 100_000_000
_BLOCK_BYTES = 4096


class RequestOutbox:
    def __init__(self, manager: ops.Peer, files: StateFiles, spool: Path) -> None:
        self._manager = manager
        self._files = files
        self._spool = spool
        self._rows: deque[RequestRow] = deque(maxlen=_MOST_IN_MEMORY)
        self.add = self._rows.append
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._trouble = WarnOnce(log, "The timings of requests are kept again.")

    def start(self) -> None:
        self._tasks.spawn(self._keep_sending())

    async def close(self) -> None:
        await self.flush()
        await self._tasks.close()

    async def flush(self) -> bool:
        """Returns whether the manager has taken all. A caller that leaves loses nothing."""
        return await self._tasks.run_shielded(self._flush())

    @restart_on_error
    async def _keep_sending(self) -> None:
        # An earlier daemon may add to the spool for as long as it drains, so it is looked at again and again.
        while True:
            is_taken = await self.flush() and await self._send_spool()
            await asyncio.sleep(_SEND_EVERY_S if is_taken else _RETRY_EVERY_S)

    async def _flush(self) -> bool:
        async with self._lock:
            is_taken, left = True, len(self._rows)
            while left > 0 and self._rows:
                rows = [self._rows.popleft() for _ in range(min(len(self._rows), _ROWS_IN_A_BATCH))]
                batch, left = RequestBatch.of(f"{time.time_ns():x}{secrets.token_hex(4)}", rows), left - len(rows)
                if not (is_taken := is_taken and await self._send(batch)):
                    await self._put_aside(batch)
            return is_taken

    async def _send(self, batch: RequestBatch) -> bool:
        try:
            await within(self._manager.call(ops.ADD_REQUESTS, batch), _MANAGER_TIMEOUT_S)
        except (PoolError, TimeoutError):
            return False
        return True

    async def _put_aside(self, batch: RequestBatch) -> None:
        """A file's name holds its size. The oldest files go first."""
        try:
            await self._files.write(self._spool / f"{batch.id}.{len(batch.rows) + _BLOCK_BYTES}.json", batch)
            held = 0
            for path in reversed(await self._spooled()):
                if (held := held + int(path.suffixes[0][1:])) > _MOST_BYTES_ON_DISK:
                    await self._files.remove(path)
        except OSError as error:
            self._trouble.warn(f"The timings of requests cannot wait in {self._spool}, and are lost: {error}.")
        else:
            self._trouble.clear()

    async def _send_spool(self) -> bool:
        """For a second at most, so that new rows do not pile up meanwhile."""
        until = time.monotonic() + _SEND_EVERY_S
        with suppress(OSError, StartupError):
            for path in await self._spooled():
                if (batch := await self._files.read_or_set_aside(path, RequestBatch)) and not await self._send(batch):
                    return False
                await self._files.remove(path)
                if time.monotonic() > until:
                    break
        return True

    async def _spooled(self) -> list[Path]:
        return sorted(await self._files.list(self._spool, "*.[0-9]*[0-9].json"))
