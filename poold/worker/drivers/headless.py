"""The `Driver` of a member other than rank 0. Its engine has no HTTP, and rank 0 puts it to sleep and wakes it."""

from collections.abc import Callable

from poold.domain.models.level import Level
from poold.engines.control import Probe
from poold.worker.drivers.engine import EngineDriver
from poold.worker.instance.driver import Slept, Spawned, Started


class HeadlessDriver(EngineDriver):
    async def launch(self, spawned: Spawned, is_waited_for: Callable[[], bool]) -> Started:
        if self._running is None:
            await self._spawn(spawned)
        return Started(None, None)

    async def record_probe(self) -> Probe | None:
        return None

    async def sleep(self, level: Level) -> Slept:
        await self._measure()
        return Slept(self.measured, await self.ram_bytes() if level is Level.SLEEP_1 else None)

    async def wake(self, level: Level) -> None:
        await self._measure()

    async def check_health(self) -> None:
        return

    async def check_progress(self) -> None:
        if self._running:
            # Its worker processes did not exist yet at the launch.
            await self._running.note_ready()

    async def metrics_page(self) -> str | None:
        return None
