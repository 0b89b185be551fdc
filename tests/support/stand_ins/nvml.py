"""Tells the compiled stand-in for NVIDIA's library what to report."""

import subprocess
from pathlib import Path

from poold.util.units import GIB
from tests.support.programs import program

NOT_SUPPORTED, DRIVER_NOT_LOADED, GPU_IS_LOST = 3, 9, 15
NOT_AVAILABLE = 2**64 - 1


def compile_into(folder):
    source, compiler = Path(__file__).with_name("nvml_stand_in.c"), program("cc", "install a C compiler")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


class Driver:
    def __init__(self, library, path):
        self.path = path
        self.env = {"LD_LIBRARY_PATH": str(library), "NVML_STAND_IN": str(path)}

    def says(self, *lines):
        self.path.with_suffix(".new").write_text("".join(f"{line}\n" for line in lines))
        self.path.with_suffix(".new").replace(self.path)
        return self.env


def gpu(uuid, total_gib=24, used_gib=0, utilization=0, error=0):
    return f"gpu GPU-{uuid} {total_gib * GIB} {int(used_gib * GIB)} {utilization} {error}"


async def gpus_of(node):
    return (await node.get("/health", role="worker"))["gpu_info"]
