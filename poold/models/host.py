"""A worker's report on its host."""

import sys
from typing import Any

from attrs import field, fields_dict, frozen

from poold.domain import checks
from poold.domain.events import PoolEvent
from poold.domain.gpus import Device, DeviceKind
from poold.models.instance import InstanceReport


@frozen(kw_only=True)
class SpareRoom:
    """What a host can give to the spares that poold adds unasked."""

    ram_bytes: int
    """Its RAM for sleepers."""
    free_ram_bytes: int = sys.maxsize
    """The RAM that is available beyond a tenth of the whole. Below 0, the host is short of RAM."""
    disk_bytes: int
    """What may be copied to its cache of weights."""


@frozen(kw_only=True)
class HostReport:
    """The body of a registration and of a heartbeat. It is a full snapshot, so a lost report does no harm."""

    worker_id: str = field(validator=checks.name)
    worker_url: str = ""
    gpu_info: tuple[Device, ...] = ()
    instances: dict[str, InstanceReport] = field(factory=dict)
    labels: dict[str, str] = field(factory=dict)
    runtimes: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    """The engines that are installed."""
    features: tuple[str, ...] = ()
    """Only a manager of poold 0.1 reads these."""
    cached_models: tuple[str, ...] = ()
    unobtainable: tuple[str, ...] = ()
    """The models whose weights it has lately failed to get."""
    reserve_bytes: int = 0
    standby_bytes: int = 0
    """The RAM of its standbys."""
    spare_room: SpareRoom | None = None
    """None from an older worker, which would download the weights of a spare."""
    problem: str | None = None
    """Why the host takes no work."""
    is_exposed: bool = False
    """Its address is public, and `insecure` is not set. So it takes no part of a model with `hosts`."""
    gpu_faults: dict[str, str] = field(factory=dict)
    """Why GPUs are out of service, by their indices."""
    version: str = ""
    protocol: int = 0
    run: str = ""
    """Changes at each start of the daemon."""
    sequence: int = 0
    """Increases within a run, so that the manager can ignore a report that arrives out of order."""
    leaving: bool = False
    """The daemon is stopping its engines, and will exit."""
    events: tuple[PoolEvent, ...] = ()

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        """Scripts may send null, {} or [] for an empty value, and may send the instances as a list."""
        fields = {name: value for name, value in fields.items() if value not in (None, {}, [])}
        listed = fields.get("instances")
        if isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed):
            fields["instances"] = {str(entry.get("alias")): entry for entry in listed}
        if isinstance(entries := fields.get("instances"), dict):
            # As a validator, this would look at every instance for each copy of a report.
            models = ((isinstance(entry, dict) and entry.get("model")) or name for name, entry in entries.items())
            checks.names(None, fields_dict(HostReport)["instances"], map(str, models))
        return fields

    @property
    def trouble(self) -> str | None:
        return self.problem or " ".join(self.gpu_faults.values()) or None

    @property
    def has_gpus(self) -> bool:
        return any(device.kind is not DeviceKind.CPU for device in self.gpu_info)
