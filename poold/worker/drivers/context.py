"""What the drivers of one worker share."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import aiohttp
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
from poold.worker.instance.logs import EngineLog
from poold.worker.instance.record import InstanceRecord
from poold.worker.measurements import Measurements


@frozen(kw_only=True)
class DriverContext:
    config: Callable[[], Config]
    catalog: Catalog
    monitor: DeviceMonitor
    ports: Ports
    files: StateFiles
    session: aiohttp.ClientSession
    resize: Callable[[Assignment], Allocation]
    """The share that an instance should have on its devices, as they are now. Raises `PoolError`."""
    room_for: Callable[[ModelSpec], AbstractAsyncContextManager[object]]
    """Held while a model's files are fetched."""
    events: EventFeed
    measurements: Measurements = field(factory=Measurements)
    standbys: Standbys = field(factory=Standbys)
    socket_sessions: dict[str, aiohttp.ClientSession] = field(factory=dict)
    """By path, since a session for Unix sockets reaches only one."""

    @property
    def records(self) -> Path:
        return self.config().state_dir / "instances"

    @property
    def logs(self) -> Path:
        return self.config().state_dir / "logs"

    def log_of(self, assignment: Assignment) -> EngineLog:
        return EngineLog(self.logs, assignment.spec.alias, assignment.id)

    def control_of(self, record: InstanceRecord) -> Control:
        spec = record.assignment.spec
        return self.catalog.engine_for(spec).control(
            spec, record.engine.address.url, self.session_for(record.engine.address)
        )

    def session_for(self, address: Address) -> aiohttp.ClientSession:
        if address.socket and address.socket not in self.socket_sessions:
            connector = aiohttp.UnixConnector(address.socket, limit=0, force_close=True)
            self.socket_sessions[address.socket] = aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout()
            )
        return self.socket_sessions[address.socket] if address.socket else self.session
