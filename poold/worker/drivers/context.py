"""What the drivers of one worker share."""

from collections.abc import Callable
from pathlib import Path

from attrs import field, frozen

from poold.config.catalog import Catalog
from poold.config.schema import Config
from poold.devices.monitor import DeviceMonitor
from poold.domain.models.allocation import Allocation
from poold.engines.control import Control
from poold.launchers.ports import Ports
from poold.launchers.standbys import Standbys
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.net.address import Address
from poold.store.files import StateFiles
from poold.telemetry.events import EventFeed
from poold.worker.copies.supply import WeightsSupply
from poold.worker.drivers.sessions import ControlSessions
from poold.worker.instance.logs import EngineLog
from poold.worker.measurements import Measurements


@frozen(kw_only=True)
class DriverContext:
    config: Callable[[], Config]
    catalog: Catalog
    monitor: DeviceMonitor
    ports: Ports
    files: StateFiles
    resize: Callable[[Assignment], Allocation]
    """The share that an instance should have on its devices, as they are now. Raises `PoolError`."""
    weights: WeightsSupply
    events: EventFeed
    measurements: Measurements = field(factory=Measurements)
    standbys: Standbys = field(factory=Standbys)
    sessions: ControlSessions = field(factory=ControlSessions)

    @property
    def records(self) -> Path:
        return self.config().state_dir / "instances"

    @property
    def logs(self) -> Path:
        return self.config().state_dir / "logs"

    def log_of(self, assignment: Assignment) -> EngineLog:
        return EngineLog(self.logs, assignment.spec.alias, assignment.id)

    def control_of(self, spec: ModelSpec, address: Address) -> Control:
        engine = self.catalog.engine_for(spec)
        return engine.control(spec, address.url + engine.path_prefix(address.key), self.sessions.to(address))
