"""GPUs that exist only for fake engines."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from poold.devices.sensor import Reading
from poold.domain.gpus import Device, DeviceKind
from poold.util.units import GIB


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


def simulated_use(folder: Path, pid: int) -> dict[int, int]:
    """What a fake engine itself says that it holds on simulated GPUs."""
    for claim in folder.glob(f"claim-{pid}-*"):
        with suppress(OSError, ValueError):
            return {int(index): int(gib * GIB) for index, gib in json.loads(claim.read_text()).items()}
    return {}
