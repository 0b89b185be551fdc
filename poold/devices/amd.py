"""AMD's GPUs, through amdsmi. Their indices are HIP's."""

import io
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from poold.devices.sensor import Reading, SensorError, ecc_errors
from poold.domain.gpus import Device, Vendor
from poold.launchers import procfs

_COMPUTE_NODE = Path("/dev/kfd")
_LIBRARY_FIX = "Install the amdsmi of this ROCm into poold's environment, from /opt/rocm/share/amd_smi"


def process_env(environ: Mapping[str, str], gpus: str) -> dict[str, str]:
    """vLLM refuses to start unless the two variables agree, and ROCR_VISIBLE_DEVICES would renumber the GPUs."""
    kept = {name: value for name, value in environ.items() if name != "ROCR_VISIBLE_DEVICES"}
    return kept | {"CUDA_VISIBLE_DEVICES": gpus, "HIP_VISIBLE_DEVICES": gpus}


def container_flags(gpus: Sequence[Device], *, is_podman: bool) -> list[str]:
    """The container sees only these GPUs, numbered from 0."""
    nodes = [_COMPUTE_NODE, *(Path(f"/dev/dri/renderD{each.render_node}") for each in gpus)]
    owners = sorted({str(node.stat().st_gid) for node in nodes if node.exists()})
    # Rootless podman maps a group's number to another, and refuses any number beside keep-groups.
    groups = ["keep-groups"] if is_podman and os.geteuid() else owners
    return [*(f"--device={node}" for node in nodes), *(f"--group-add={group}" for group in groups)]


def has_rocm() -> bool:
    try:
        _binding()
    except KeyError:
        return False
    except AttributeError:
        pass
    return True


def has_amd_device() -> bool:
    return _COMPUTE_NODE.exists()


def _binding() -> Any:
    """Without ROCm's library, the import prints and raises KeyError. With an older one, it raises AttributeError."""
    with redirect_stdout(io.StringIO()):
        import amdsmi
    return amdsmi


class AmdSmi:
    name, vendor, tool = "amdsmi", "AMD", "amd-smi"

    def __init__(self, environ: Mapping[str, str]) -> None:
        # Each list counts within what the one before it has left.
        lists = (
            environ.get("ROCR_VISIBLE_DEVICES"),
            environ.get("HIP_VISIBLE_DEVICES") or environ.get("CUDA_VISIBLE_DEVICES"),
        )
        self._visible = [[part.strip() for part in each.split(",")] for each in lists if each is not None]
        self._smi: Any = None

    def read(self, sessions: Collection[int]) -> list[Reading]:
        """A GPU that cannot be read has no UUID."""
        handles = self._handles()
        numbered = {
            info["hip_id"]: (handle, info)
            for handle in handles
            if (info := self._optional(self._smi.amdsmi_get_gpu_enumeration_info, handle))
            and isinstance(info["hip_id"], int)
        }
        if handles and not numbered:
            raise SensorError("amdsmi cannot tell which GPU is which. It needs ROCm 6.4 or newer")
        shown = sorted(numbered)
        for parts in self._visible:
            named = {str(place): at for place, at in enumerate(shown)} | {
                numbered[at][1]["hip_uuid"]: at for at in shown
            }
            shown = [named[part] for part in parts if part in named]
        return [self._read_one(index, *numbered[index], sessions) for index in sorted(set(shown))]

    def driver_version(self) -> str | None:
        handles = self._handles()
        info = self._optional(self._smi.amdsmi_get_gpu_driver_info, handles[0]) if handles else None
        return str(info["driver_version"]) if info else None

    def _handles(self) -> list[object]:
        try:
            smi = self._smi or _binding()
        except AttributeError as error:
            raise SensorError(f"amdsmi does not match ROCm's library ({error}). {_LIBRARY_FIX}") from None
        try:
            if self._smi is None:
                smi.amdsmi_init()
                self._smi = smi
            return list(smi.amdsmi_get_processor_handles())
        except smi.AmdSmiException as error:
            raise SensorError(f"amdsmi failed: {_one_line(error)}") from None

    def _read_one(self, index: int, handle: object, info: dict[str, Any], sessions: Collection[int]) -> Reading:
        smi, vram = self._smi, self._smi.AmdSmiMemoryType.VRAM
        try:
            name, uuid = smi.amdsmi_get_gpu_asic_info(handle)["market_name"], smi.amdsmi_get_gpu_device_uuid(handle)
            total, used = smi.amdsmi_get_gpu_memory_total(handle, vram), smi.amdsmi_get_gpu_memory_usage(handle, vram)
        except smi.AmdSmiException as error:
            return Reading(Device(index=index), unusable=f"cannot be read ({_one_line(error)}). See `dmesg`")
        by_session: Counter[int] = Counter()
        for process in self._optional(smi.amdsmi_get_gpu_process_list, handle) or ():
            session, size = procfs.session_of(process["pid"]), process["memory_usage"]["vram_mem"]
            if size and session is not None and session in sessions:
                by_session[session] += size
        busy = (self._optional(smi.amdsmi_get_gpu_activity, handle) or {}).get("gfx_activity")
        device = Device(
            index=index,
            name=name,
            uuid=uuid,
            vendor=Vendor.AMD,
            render_node=info["drm_render"] if isinstance(info["drm_render"], int) else None,
            total_bytes=total,
            utilization=busy if isinstance(busy, int) else 0,
        )
        count = (self._optional(smi.amdsmi_get_gpu_total_ecc_count, handle) or {}).get("uncorrectable_count")
        return Reading(device, used, by_session, errors=ecc_errors(count))

    def _optional(self, call: Callable[[object], Any], handle: object) -> Any:
        with suppress(self._smi.AmdSmiException):
            return call(handle)
        return None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
