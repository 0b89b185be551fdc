"""Stands in for ROCm's libamd_smi.so under the real amdsmi package. $AMD_STAND_IN names a JSON file with the GPUs."""

import ctypes
import json
import os
from pathlib import Path

NOT_SUPPORTED = 2


def gpus():
    return json.loads(Path(os.environ["AMD_STAND_IN"]).read_text())


def sockets(count, handles):
    count._obj.value = len(gpus())
    if handles:
        handles[:] = range(1, len(gpus()) + 1)


def processors(socket, count, handles):
    count._obj.value = 1
    if handles:
        handles[0] = socket.value


def processes(gpu, count, found):
    count._obj.value = len(gpu.get("processes", ()))
    for entry, (pid, size) in zip(found, gpu.get("processes", ()), strict=False):
        entry.pid, entry.memory_usage.vram_mem = pid, size


def fill(reference, **fields):
    for name, value in fields.items():
        setattr(getattr(reference, "_obj", reference), name, value)


OF_THE_HOST = {
    "amdsmi_init": lambda _: None,
    "amdsmi_get_socket_handles": sockets,
    "amdsmi_get_processor_handles": processors,
}
OF_A_GPU = {
    "enumeration_info": lambda gpu, out: fill(
        out, hip_id=gpu["hip"], drm_render=128 + 8 * gpu["hip"], hip_uuid=f"GPU-{gpu['hip']}a".encode()
    ),
    "asic_info": lambda gpu, out: fill(out, market_name=b"AMD Instinct MI300X"),
    "device_uuid": lambda gpu, _, out: fill(out, value=f"uuid-{gpu['hip']}".encode()),
    "memory_total": lambda gpu, _, out: gpu.get("error") or fill(out, value=24 << 30),
    "memory_usage": lambda gpu, _, out: fill(out, value=gpu.get("used", 0)),
    "activity": lambda gpu, out: fill(out, gfx_activity=gpu.get("busy", 0xFFFF)),
    "total_ecc_count": lambda gpu, out: fill(out, uncorrectable_count=gpu["ecc"]) if "ecc" in gpu else NOT_SUPPORTED,
    "driver_info": lambda gpu, out: fill(out, driver_version=b"6.14.14"),
    "process_list": processes,
}


class Library:
    def __getattr__(self, name):
        def call(*args):
            if of_a_gpu := OF_A_GPU.get(name.removeprefix("amdsmi_get_gpu_")):
                return of_a_gpu(gpus()[args[0].value - 1], *args[1:]) or 0
            return (OF_THE_HOST[name](*args) or 0) if name in OF_THE_HOST else NOT_SUPPORTED

        return call


class Loader(ctypes.CDLL):
    def __new__(cls, name, *args, **options):
        return Library() if str(name).endswith("libamd_smi.so") else super().__new__(cls)


ctypes.CDLL = Loader
