"""Which vendor's GPUs a host has, and how they are handed to a process or a container."""

from collections.abc import Mapping, Sequence

from poold.devices import amd, nvidia
from poold.domain.gpus import Device, DeviceKind, GpuSet, Vendor

GpuSensor = nvidia.Nvml | amd.AmdSmi


def gpu_sensor(environ: Mapping[str, str]) -> GpuSensor:
    """A host with both uses NVIDIA's, since the AMD GPU is then usually the one in its CPU. This blocks."""
    if not nvidia.has_nvidia_device() and amd.has_rocm():
        return amd.AmdSmi(environ)
    return nvidia.Nvml(environ.get("CUDA_VISIBLE_DEVICES"))


def process_env(environ: Mapping[str, str], gpus: Sequence[Device]) -> dict[str, str]:
    """`environ`, changed so that a process sees only these GPUs."""
    listed = str(GpuSet(each.index for each in gpus))
    return amd.process_env(environ, listed) if _are_amd(gpus) else {**environ, **nvidia.process_env(listed)}


def for_container(gpus: Sequence[Device], *, is_podman: bool) -> tuple[dict[str, str], list[str]]:
    """The variables and the runtime's flags."""
    if _are_amd(gpus):
        return {}, amd.container_flags(gpus, is_podman=is_podman)
    real = [each.index for each in gpus if each.kind is DeviceKind.GPU]
    env = nvidia.container_env(str(GpuSet(each.index for each in gpus)), are_real=bool(real))
    return env, nvidia.container_flags(real, is_podman=is_podman)


def _are_amd(gpus: Sequence[Device]) -> bool:
    return any(each.vendor == Vendor.AMD for each in gpus)
