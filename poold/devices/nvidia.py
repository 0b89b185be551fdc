"""NVIDIA's GPUs, through NVML."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from poold.devices.cpu import ram
from poold.devices.sensor import Reading, SensorError, ecc_errors
from poold.domain.gpus import Device
from poold.launchers import procfs

T = TypeVar("T")

# NVML announces these as critical too. A faulty or killed program causes most, and 92 and 121 are corrected errors.
_HARMLESS_XIDS = frozenset({13, 31, 43, 45, 68, 92, 109, 121})
_MOST_EVENTS_IN_A_READING = 100


def process_env(gpus: str) -> dict[str, str]:
    """What shows a process only these GPUs, in the order of NVML."""
    return {"CUDA_VISIBLE_DEVICES": gpus, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def container_env(gpus: str, *, are_real: bool) -> dict[str, str]:
    if are_real:
        # The container sees only its own GPUs, numbered from 0.
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    # An image may ask for all GPUs, and gets them where NVIDIA's runtime is the default.
    return process_env(gpus) | {"NVIDIA_VISIBLE_DEVICES": "void"}


def container_flags(gpus: Sequence[int], *, is_podman: bool) -> list[str]:
    if is_podman:
        return [f"--device=nvidia.com/gpu={index}" for index in gpus]
    # Docker reads the value as a line of CSV.
    quote = '"' * (len(gpus) > 1)
    return ["--gpus", f"{quote}device={','.join(map(str, gpus))}{quote}"] if gpus else []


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


class Nvml:
    """`visible` is the CUDA_VISIBLE_DEVICES that poold was given. Indices stay those of nvidia-smi."""

    name, vendor, tool = "NVML", "NVIDIA", "nvidia-smi"

    def __init__(self, visible: str | None) -> None:
        import pynvml

        self._nvml = pynvml
        self._visible = None if visible is None else [part.strip() for part in visible.split(",") if part.strip()]
        self._started = False
        self._event_sets: dict[str, object] = {}
        self._xids: defaultdict[str, dict[int, str]] = defaultdict(dict)

    def read(self, sessions: Collection[int]) -> list[Reading]:
        """A GPU that cannot be read has no UUID."""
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
        readings = []
        for index in range(count):
            try:
                readings.append(self._read_one(index, sessions))
            except nvml.NVMLError as error:
                # One GPU that has fallen off the bus must not hide the others.
                readings.append(Reading(Device(index=index), unusable=f"cannot be read ({error}). See `dmesg`"))
        return [reading for reading in readings if self._is_visible(reading.device)]

    def driver_version(self) -> str | None:
        return self._optional(self._nvml.nvmlSystemGetDriverVersion)

    def _read_one(self, index: int, sessions: Collection[int]) -> Reading:
        nvml = self._nvml
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
        mode = self._optional(nvml.nvmlDeviceGetComputeMode, handle)
        mig, _ = self._optional(nvml.nvmlDeviceGetMigMode, handle) or (None, None)
        # In MIG mode, only root may ask for the memory.
        if mig == nvml.NVML_DEVICE_MIG_ENABLE:
            why = f"is in MIG mode, which poold cannot use. `nvidia-smi -i {index} -mig 0` turns that off"
            return Reading(Device(index=index, name=name, uuid=uuid), unusable=why)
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
            name=name,
            uuid=uuid,
            total_bytes=total,
            utilization=rates.gpu if rates else 0,
            single_process=mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        )
        prohibited = f"is in the compute mode PROHIBITED. `nvidia-smi -i {index} -c DEFAULT` lets programs use it"
        return Reading(
            device,
            total - free,
            by_session,
            unified,
            unusable=prohibited if mode == nvml.NVML_COMPUTEMODE_PROHIBITED else None,
            errors=tuple(self._memory_errors(handle)),
            error_events=self._xids_of(handle, uuid),
        )

    def _memory_errors(self, handle: object) -> Iterator[str]:
        nvml = self._nvml
        since_reset = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        yield from ecc_errors(self._optional(nvml.nvmlDeviceGetTotalEccErrors, handle, *since_reset))
        _, bad_rows, is_pending, has_failed = self._optional(nvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
        if has_failed:
            yield "has failed to remap a faulty row of its memory"
        elif is_pending and bad_rows:
            yield "has a faulty row of memory, which only a reset remaps"

    def _xids_of(self, handle: object, uuid: str) -> tuple[str, ...]:
        nvml = self._nvml
        if uuid not in self._event_sets:
            self._event_sets[uuid] = events = self._optional(nvml.nvmlEventSetCreate)
            self._optional(nvml.nvmlDeviceRegisterEvents, handle, nvml.nvmlEventTypeXidCriticalError, events)
        for _ in range(_MOST_EVENTS_IN_A_READING if self._event_sets[uuid] else 0):
            if (event := self._optional(nvml.nvmlEventSetWait_v2, self._event_sets[uuid], 0)) is None:
                break
            if (xid := event.eventData) not in _HARMLESS_XIDS:
                self._xids[uuid][xid] = f"reported the critical Xid {xid} at {time.strftime('%F %T')}"
        return tuple(self._xids[uuid].values())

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
