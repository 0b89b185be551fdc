"""Polls a host's devices, and separates the engines' memory from that of other programs."""

import asyncio
import logging
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future

from attrs import evolve, frozen

from poold.config.schema import Config
from poold.domain.gpus import Device
from poold.util.tasks import within
from poold.util.threads import start_thread
from poold.util.warn_once import WarnOnce
from poold.worker.devices.sensors import HostRam, Nvml, Reading, Sensor, SensorError, SimulatedGpus, ram

log = logging.getLogger(__name__)

_FIRST_READING_DEADLINE_S = 20
_READING_DEADLINE_S = 3


@frozen
class Claim:
    """What the ledger says that one engine holds."""

    session: int
    held: Mapping[int, int]
    moving_on: Collection[int]
    """The devices on which the engine's use is changing at the moment."""


def foreign_bytes(reading: Reading, claims: Sequence[Claim]) -> int:
    """The memory that other programs use.

    If an engine's use cannot be measured, as in a container, the ledger's figure is used.
    """
    index = reading.device.index
    ours = sum(reading.by_session.get(claim.session, claim.held.get(index, 0)) for claim in claims)
    return max(reading.used - ours, 0)


class DeviceMonitor:
    def __init__(self, claims: Callable[[], list[Claim]], changed: Callable[[], None]) -> None:
        self.devices: dict[int, Device] = {}
        self.ram_bytes = 0
        self._claims = claims
        self._changed = changed
        self._sensor: Sensor = HostRam()
        self._usage: dict[int, dict[int, int]] = {}
        self._hung_read: Future[list[Reading]] | None = None
        self._lock = asyncio.Lock()
        self._warning = WarnOnce(log, "The GPUs can be read again.")

    async def discover(self, config: Config, environ: Mapping[str, str], *, known: Sequence[Device]) -> str | None:
        """Return why the host can take no work, if it cannot."""
        simulated = config.worker.simulated_gpus
        # Sleep on a simulated GPU uses no real RAM, so only sleep_ram_gib limits it.
        self.ram_bytes = sys.maxsize if simulated else (await asyncio.to_thread(ram))[0]
        self._sensor = SimulatedGpus(simulated) if simulated else Nvml(environ.get("CUDA_VISIBLE_DEVICES"))
        try:
            readings, cause = await self._read((), _FIRST_READING_DEADLINE_S), "NVML finds none"
        except SensorError as error:
            readings, cause = [], str(error)
        if not readings and known:
            # A driver upgrade breaks NVML but not the running engines, so the ledger keeps the known devices.
            self.devices = {device.index: device for device in known}
            return f"This host had GPUs and now has none ({cause}). Mend the driver, then restart poold."
        if not readings:
            log.info("No GPU is in use (%s), so models run on the CPU.", cause)
            self._sensor, self._hung_read = HostRam(), None
            readings = await self._read((), _FIRST_READING_DEADLINE_S)
        self.devices = {reading.device.index: reading.device for reading in readings}
        return None

    def usage_of(self, session: int) -> dict[int, int]:
        return self._usage.get(session, {})

    async def refresh(self, finished: int | None = None) -> None:
        """`finished` is the session of an engine whose transition has ended, though the ledger still shows it."""
        if not self.devices:
            return
        async with self._lock:
            before = self._claims()
            try:
                readings = await self._read({claim.session for claim in before}, _READING_DEADLINE_S)
            except SensorError as error:
                self._warning.warn(f"{error}. The last reading stands in.")
                self._usage = {}
                return
            self._warning.clear()
            self._apply(readings, before, finished)
        self._changed()

    def _apply(self, readings: list[Reading], before: list[Claim], finished: int | None) -> None:
        after = self._claims()
        # While an engine's use changes, a reading cannot be divided between that engine and other programs.
        changing = {
            index
            for claim in (*before, *after)
            for index in (
                *claim.moving_on,
                *(claim.held if claim not in before or claim not in after else ()),
            )
            if claim.session != finished
        }
        for reading in readings:
            index = reading.device.index
            if index in self.devices and index not in changing:
                self.devices[index] = evolve(reading.device, foreign_bytes=foreign_bytes(reading, after))
        self._usage = {
            claim.session: self.usage_of(claim.session)
            if claim.session != finished and (claim.moving_on or claim not in before)
            else {each.device.index: size for each in readings if (size := each.by_session.get(claim.session))}
            for claim in after
        }

    async def _read(self, sessions: Collection[int], deadline_s: float) -> list[Reading]:
        """While an earlier read still hangs, no further thread is started."""
        if self._hung_read and not self._hung_read.done():
            raise SensorError("NVML does not answer")
        reading = start_thread(self._sensor.read, sessions)
        try:
            return await within(asyncio.wrap_future(reading), deadline_s)
        except TimeoutError:
            self._hung_read = reading
            raise SensorError("NVML does not answer") from None
