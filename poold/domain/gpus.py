"""Devices that hold models, and sets of them."""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Self

from attrs import field, frozen

from poold.domain.checks import shown

HOST_RAM = -1
"""The index of the one device of a host without GPUs."""
HOST_RAM_NAME = "Host RAM"


class GpuSet(tuple[int, ...]):
    """Host GPU indices in rising order, written as "0,2,3"."""

    __slots__ = ()

    def __new__(cls, indices: Iterable[int] = ()) -> Self:
        return super().__new__(cls, sorted(indices))

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, str) and value.strip().lower() == "both":
            return cls((0, 1))
        if isinstance(value, list | tuple):
            parts = list(value)
        else:
            parts = value.split(",") if isinstance(value, str) else [value]
        texts = [str(part).strip() for part in parts]
        if not texts or not all(re.fullmatch(r"-?[0-9]{1,4}", text) for text in texts):
            raise ValueError(f'must list GPU indices, such as "0" or "0,1", not {shown(value)}')
        gpus = cls(map(int, texts))
        if gpus[0] < 0:
            raise ValueError(f"holds {gpus[0]}, but GPU indices begin at 0")
        if len(set(gpus)) < len(gpus):
            raise ValueError(f"names a GPU twice in {shown(value)}")
        return gpus


class DeviceKind(StrEnum):
    GPU = "gpu"
    SIMULATED = "simulated"
    CPU = "cpu"


class Vendor(StrEnum):
    NVIDIA = "nvidia"
    AMD = "amd"


@frozen(kw_only=True)
class Device:
    index: int = 0
    name: str = ""
    uuid: str = ""
    kind: DeviceKind = DeviceKind.GPU
    vendor: Vendor = field(default=Vendor.NVIDIA, metadata={"omit_if_default": True})
    render_node: int | None = field(default=None, metadata={"omit_if_default": True})
    """Of an AMD GPU: the N of /dev/dri/renderDN."""
    total_bytes: int = 0
    foreign_bytes: int = 0
    """Used by programs other than this worker's engines."""
    utilization: int = 0
    """Percent."""
    single_process: bool = field(default=False, metadata={"omit_if_default": True})
    """Its compute mode is EXCLUSIVE_PROCESS, so even a sleeping engine keeps every other out."""

    def share(self, fraction: float) -> int:
        return int(fraction * self.total_bytes)


def even_split(indices: Sequence[int]) -> str:
    """Equal shares that sum to 1, each at its GPU's index: (0, 2) gives "0.50,0.00,0.50"."""
    percent, left_over = divmod(100, len(indices))
    shares = {index: percent + (place < left_over) for place, index in enumerate(reversed(indices))}
    return ",".join(f"{shares.get(index, 0) / 100:.2f}" for index in range(max(indices) + 1))


def label(devices: Iterable[int]) -> str:
    """Devices as a message names them."""
    indices = GpuSet(devices)
    if not indices:
        return "no GPU"
    if indices == (HOST_RAM,):
        return "host RAM"
    return f"GPU {indices}" if len(indices) == 1 else f"GPUs {indices}"
