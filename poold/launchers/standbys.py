"""A worker's standbys: one for each runtime and kind of device that its instances use."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import quote

from poold.engines.base import Preload
from poold.launchers.standby import Standby
from poold.util.tasks import Tasks
from poold.util.threads import in_own_thread

log = logging.getLogger(__name__)

# Imports that have failed will most likely fail again, and each try takes seconds of a core.
_RETRY_IMPORTS_S = 600


class Standbys:
    def __init__(self) -> None:
        self.resident_bytes = 0
        self._by_key: dict[object, Standby] = {}
        self._runs: dict[Standby, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    def get(self, preload: Preload, env: Mapping[str, str], logs: Path) -> Standby:
        """Starts the standby if there is none. The result may still be importing, or may have failed to."""
        key = preload.program, frozenset(env.items())
        standby = self._by_key.get(key)
        if standby is None or _is_due_for_replacement(standby):
            name = quote(f"{preload.name}-{env.get('CUDA_VISIBLE_DEVICES') or 'cpu'}", safe=",")[:150]
            path = logs / "standby" / f"{name}.log"
            standby = self._by_key[key] = Standby(preload, env, path)
            self._runs[standby] = self._tasks.spawn(self._run(standby, path))
        return standby

    async def keep_only(self, needed: Collection[Standby]) -> None:
        """End the other standbys, and measure these."""
        self._by_key = {key: each for key, each in self._by_key.items() if each in needed}
        for standby in self._runs.keys() - needed:
            self._runs.pop(standby).cancel()
        self.resident_bytes = await in_own_thread(sum, (each.resident_bytes() for each in needed)) if needed else 0

    async def close(self) -> None:
        await self._tasks.close()

    async def _run(self, standby: Standby, path: Path) -> None:
        await standby.run()
        then = "It is replaced." if standby.was_ready else f"Engines are launched plainly, and its log is {path}."
        log.warning("The standby of the runtime %s has ended (%s). %s", standby.preload.name, standby.ending, then)


def _is_due_for_replacement(standby: Standby) -> bool:
    return bool(standby.ending) and (standby.was_ready or time.monotonic() > standby.ended_at + _RETRY_IMPORTS_S)
