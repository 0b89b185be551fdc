"""Polls a host's devices, and separates the engines' memory from that of other programs."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

from attrs import evolve, frozen

from poold.config.schema import Config
from poold.devices.amd import has_amd_device
from poold.devices.cpu import HostRam, ram
from poold.devices.faults import Faults
from poold.devices.nvidia import has_nvidia_device, mig_problem
from poold.devices.sensor import Reading, Sensor, SensorError
from poold.devices.simulated import SimulatedGpus
from poold.devices.vendors import GpuSensor, gpu_sensor
from poold.domain.gpus import HOST_RAM, Device, label
from poold.util.tasks import within
from poold.util.threads import in_own_thread, start_thread
from poold.util.warn_once import WarnOnce

log = logging.getLogger(__name__)

_FIRST_READING_DEADLINE_S = 20
_READING_DEADLINE_S = 3
_MISSES_OF_A_LOST_GPU = 2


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
    def __init__(
        self,
        claims: Callable[[], list[Claim]],
        faults: Faults,
        changed: Callable[[], None],
        tell: Callable[[str], None],
    ) -> None:
        """`changed` is called after each reading. `tell` gets the end of a sentence about the host, for an event."""
        self.devices: dict[int, Device] = {}
        """Those that are out of service stay here, since instances may still be on them."""
        self.out_of_service: dict[int, str] = {}
        """Each with a sentence that says why."""
        self.unified: set[int] = set()
        self.problem: str | None = None
        """Why the host can take no work."""
        self.ram_bytes = 0
        self._claims = claims
        self._faults = faults
        self._changed = changed
        self._tell = tell
        self._sensor: Sensor = HostRam()
        self._awaited: Sensor | None = None
        """The sensor of GPUs that should be there, and have not answered yet."""
        self._missed: Counter[int] = Counter()
        self._usage: dict[int, dict[int, int]] = {}
        self._hung_reads: dict[int, Future[list[Reading]]] = {}
        self._lock = asyncio.Lock()
        self._warning = WarnOnce(log, "The GPUs can be read again.")

    @property
    def gpu_faults(self) -> dict[str, str]:
        return {str(index): why for index, why in sorted(self.out_of_service.items()) if index != HOST_RAM}

    @property
    def in_service(self) -> tuple[Device, ...]:
        return tuple(device for index, device in self.devices.items() if index not in self.out_of_service)

    def is_faulty(self, index: int) -> bool:
        """A GPU that only fails to answer is not, since its engines may still work."""
        return index in self.out_of_service and not self._missed[index]

    async def clear(self, gpus: Collection[int]) -> None:
        """Overlook the hardware errors that these GPUs have had so far."""
        for index in self.devices.keys() & gpus:
            self._faults.clear(self.devices[index].uuid)
        await self.refresh()

    async def discover(self, config: Config, environ: Mapping[str, str], *, known: Sequence[Device]) -> str | None:
        """Return why the host can take no work, if it cannot."""
        simulated, visible = config.worker.simulated_gpus, environ.get("CUDA_VISIBLE_DEVICES")
        # Sleep on a simulated GPU uses no real RAM, so only sleep_ram_gib limits it.
        self.ram_bytes = sys.maxsize if simulated else (await asyncio.to_thread(ram))[0]
        self._sensor = sensor = SimulatedGpus(simulated) if simulated else await asyncio.to_thread(gpu_sensor, environ)
        try:
            readings, failure = await self._read(sensor, (), _FIRST_READING_DEADLINE_S), None
        except SensorError as error:
            readings, failure = [], str(error)
        if readings and not any(each.device.uuid for each in readings):
            readings, failure = [], f"{label([readings[0].device.index])} {readings[0].unusable}"
        cause = failure or f"{_name_of(sensor)} finds none"
        if mig := not simulated and mig_problem(visible):
            log.error("%s", mig)
        if not readings and known:
            # A driver upgrade breaks NVML but not the running engines, so the ledger keeps the known devices.
            self.devices, self._awaited = {device.index: device for device in known}, sensor
            self.problem = mig or f"This host had GPUs and now has none ({cause}). Mend the driver."
        elif not readings and mig:
            self.problem = mig
        elif not readings:
            if visible not in ("", "-1") and (failure or await asyncio.to_thread(has_nvidia_device)):
                log.warning("A GPU cannot be used yet (%s). poold tries again, and uses the CPU so far.", cause)
                self._awaited = sensor
            elif visible is None and await asyncio.to_thread(has_amd_device):
                log.warning(
                    "This host has an AMD GPU, but ROCm does not show it (%s), so models run on the CPU.", cause
                )
            else:
                log.info("No GPU is in use (%s), so models run on the CPU.", cause)
            self._sensor = HostRam()
            readings = await self._read(self._sensor, (), _FIRST_READING_DEADLINE_S)
        await self._faults.open()
        self._take(readings)
        return self.problem

    async def look_for_gpus(self) -> None:
        """Take the GPUs into service, if their driver was late and now answers."""
        if (sensor := self._awaited) is None:
            return
        try:
            readings = await self._read(sensor, (), _READING_DEADLINE_S)
        except SensorError:
            return
        if found := {each.device.index: each.device for each in readings if each.device.uuid}:
            async with self._lock:
                self._sensor, self._awaited, self.problem = sensor, None, None
                self.out_of_service = {index: f"{label([index])} is gone." for index in self.devices.keys() - found}
                self.devices |= found
                self._tell(f"has found {label(found)}")
                self._take(readings)

    async def driver_version(self) -> str | None:
        if not isinstance(self._sensor, GpuSensor):
            return None
        with suppress(TimeoutError, SensorError):
            return await within(in_own_thread(self._sensor.driver_version), _READING_DEADLINE_S)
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
                readings = await self._read(self._sensor, {claim.session for claim in before}, _READING_DEADLINE_S)
            except SensorError as error:
                self._warning.warn(f"{error}. The last reading stands in.")
                self._usage = {}
                return
            self._warning.clear()
            self._apply([] if self._awaited and self.problem else self._take(readings), before, finished)
        self._changed()
        await self._faults.save()

    def _take(self, readings: list[Reading]) -> list[Reading]:
        """Note which devices are there and are well. Return the readings of those that are there."""
        present: dict[int, Reading] = {}
        for each in readings:
            index, uuid = each.device.index, each.device.uuid
            if uuid and self.devices.setdefault(index, each.device).uuid == uuid:
                present[index] = each
                self._set_fault(index, each.unusable or self._error_of(each))
            elif index not in self.devices:
                self._set_fault(index, each.unusable)
        self.unified |= {index for index, each in present.items() if each.unified}
        for index, device in self.devices.items():
            self._missed[index] = 0 if index in present else self._missed[index] + 1
            if self._missed[index] >= _MISSES_OF_A_LOST_GPU and index not in self.out_of_service:
                self.out_of_service[index] = f"{label([index])} does not answer."
                self._tell(f"has lost {label([index])} ({device.name}), which is out of service")
        return list(present.values())

    def _error_of(self, reading: Reading) -> str | None:
        error = self._faults.of(reading)
        return error and f"{error}. Reset it, and run `poold workers clear`"

    def _set_fault(self, index: int, fault: str | None) -> None:
        was_out, name = self.out_of_service.pop(index, None), label([index])
        if fault:
            self.out_of_service[index] = f"{name} {fault}."
        if fault and (not was_out or self._missed[index]):
            self._tell(f"takes {name} out of service. It {fault}.")
        elif was_out and not fault:
            self._tell(f"has {name} back in service")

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

    async def _read(self, sensor: Sensor, sessions: Collection[int], deadline_s: float) -> list[Reading]:
        """While an earlier read still hangs, no further thread is started."""
        if (hung := self._hung_reads.get(id(sensor))) and not hung.done():
            raise SensorError(f"{_name_of(sensor)} does not answer")
        reading = start_thread(sensor.read, sessions)
        try:
            return await within(asyncio.wrap_future(reading), deadline_s)
        except TimeoutError:
            self._hung_reads[id(sensor)] = reading
            raise SensorError(f"{_name_of(sensor)} does not answer") from None


def _name_of(sensor: Sensor) -> str:
    return sensor.name if isinstance(sensor, GpuSensor) else "The kernel"
