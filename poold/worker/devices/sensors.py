"""Reads a host's devices: GPUs through NVML, simulated GPUs, or RAM. Everything here blocks, and NVML can hang."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import psutil
from attrs import field, frozen

from poold.domain.gpus import HOST_RAM, Device, DeviceKind
from poold.launchers import procfs
from poold.util.units import GIB

T = TypeVar("T")


@frozen
class Reading:
    device: Device
    used: int = 0
    by_session: dict[int, int] = field(factory=dict)
    """The part of `used` that could be traced to each of the sessions asked about."""
    unified: bool = False
    """The GPU has no memory of its own, and uses the host's."""


class Sensor(Protocol):
    def read(self, sessions: Collection[int]) -> list[Reading]: ...


class SensorError(Exception):
    pass


@frozen
class SimulatedGpus:
    sizes_gib: Sequence[float]

    def read(self, sessions: Collection[int]) -> list[Reading]:
        kind = DeviceKind.SIMULATED
        return [
            Reading(
                Device(
                    index=at,
                    name="Simulated GPU",
                    uuid=f"simulated-{at}",
                    kind=kind,
                    total_bytes=int(size * GIB),
                )
            )
            for at, size in enumerate(self.sizes_gib)
        ]


class HostRam:
    def read(self, sessions: Collection[int]) -> list[Reading]:
        total, available = ram()
        by_session: Counter[int] = Counter()
        for process in procfs.in_sessions(sessions) if sessions else ():
            by_session[process.session] += procfs.private_bytes(process.pid)
        device = Device(index=HOST_RAM, name="Host RAM", uuid="ram", kind=DeviceKind.CPU, total_bytes=total)
        return [Reading(device, total - available, by_session)]


def ram(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> tuple[int, int]:
    """Total and available host RAM, within the limits of this process's cgroup and those above it."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for limit_file, used_key in _cgroup_limits(cgroups, membership):
        with suppress(OSError, ValueError):
            limit = int(limit_file.read_text())
            total = min(total, limit)
            stats = dict(line.split() for line in limit_file.with_name("memory.stat").read_text().splitlines())
            available = min(available, limit - int(stats.get(used_key, 0)))
    return total, max(min(available, total), 0)


def _cgroup_limits(cgroups: Path, membership: Path) -> list[tuple[Path, str]]:
    limits: list[tuple[Path, str]] = []
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:
                    limits.append((cgroups / group / "memory.max", "anon"))
                elif "memory" in controllers.split(","):
                    limits.append((cgroups / "memory" / group / "memory.limit_in_bytes", "total_rss"))
    return limits


def mig_problem(visible: str | None) -> str | None:
    if "MIG-" not in (visible or ""):
        return None
    return "CUDA_VISIBLE_DEVICES names MIG devices, which poold cannot use. Name whole GPUs, with MIG turned off."


def has_nvidia_device(root: Path = Path("/")) -> bool:
    """Whether the kernel shows a driver's node or an NVIDIA display controller, whatever NVML says."""
    if any(root.glob("dev/nvidia[0-9]*")) or (root / "proc/driver/nvidia").exists():
        return True
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False


def simulated_use(folder: Path, pid: int) -> dict[int, int]:
    """What a fake engine itself says that it holds on simulated GPUs."""
    for claim in folder.glob(f"claim-{pid}-*"):
        with suppress(OSError, ValueError):
            return {int(index): int(gib * GIB) for index, gib in json.loads(claim.read_text()).items()}
    return {}


class Nvml:
    """`visible` is the CUDA_VISIBLE_DEVICES that poold was given. Indices stay those of nvidia-smi."""

    def __init__(self, visible: str | None) -> None:
        import pynvml

        self._nvml = pynvml
        self._visible = None if visible is None else [part.strip() for part in visible.split(",") if part.strip()]
        self._started = False

    def read(self, sessions: Collection[int]) -> list[Reading]:
        nvml = self._nvml
        try:
            if not self._started:
                nvml.nvmlInit()
                self._started = True
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError_LibraryNotFound:
            return []
        except nvml.NVMLError as error:
            raise SensorError(f"NVML failed: {error}") from None
        # One GPU that has fallen off the bus must not hide the others.
        readings = (self._optional(self._read_one, index, sessions) for index in range(count))
        return [reading for reading in readings if reading and self._is_visible(reading.device)]

    def driver_version(self) -> str | None:
        return self._optional(self._nvml.nvmlSystemGetDriverVersion)

    def _read_one(self, index: int, sessions: Collection[int]) -> Reading:
        nvml = self._nvml
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, free, unified = memory.total, memory.free, False
        except nvml.NVMLError_NotSupported:
            (total, free), unified = ram(), True
        rates = self._optional(nvml.nvmlDeviceGetUtilizationRates, handle)
        by_session: Counter[int] = Counter()
        for process in self._optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ():
            session = procfs.session_of(process.pid)
            if process.usedGpuMemory is not None and session is not None and session in sessions:
                by_session[session] += process.usedGpuMemory
        device = Device(
            index=index,
            name=nvml.nvmlDeviceGetName(handle),
            uuid=nvml.nvmlDeviceGetUUID(handle),
            total_bytes=total,
            utilization=rates.gpu if rates else 0,
        )
        return Reading(device, total - free, by_session, unified)

    def _is_visible(self, device: Device) -> bool:
        return self._visible is None or any(
            part == str(device.index) or (part.startswith("GPU-") and device.uuid.startswith(part))
            for part in self._visible
        )

    def _optional(self, call: Callable[..., T], *args: Any) -> T | None:
        try:
            return call(*args)
        except self._nvml.NVMLError:
            return None
