"""What the instances and the drivers of one worker share."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import aiohttp
from attrs import field, frozen

from poold.config.schema import Config
from poold.devices.monitor import DeviceMonitor
from poold.domain.models.instance import Assignment
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec
from poold.engines.catalog import Catalog
from poold.engines.control import Control
from poold.launchers.ports import Ports
from poold.launchers.standbys import Standbys
from poold.net.address import Address
from poold.store.files import StateFiles
from poold.telemetry.events import EventFeed
from poold.worker.instance.logs import EngineLog
from poold.worker.instance.record import InstanceRecord
from poold.worker.measurements import Measurements

if TYPE_CHECKING:
    from poold.worker.instance.instance import Instance


@frozen(kw_only=True)
class InstanceContext:
    config: Callable[[], Config]
    now: Callable[[], float]
    """Unix time from a monotonic clock."""
    events: EventFeed
    changed: Callable[[], None]
    """Called when an instance's phase has changed, or what is wanted of it."""
    load_changed: Callable[["Instance"], None]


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
    room_for: Callable[[ModelSpec], AbstractAsyncContextManager[object]] = nullcontext
    """Held while a model's files are fetched."""
    measurements: Measurements = field(factory=Measurements)
    standbys: Standbys = field(factory=Standbys)
    events: EventFeed = field(factory=lambda: EventFeed(""))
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
        return self.catalog.engine_for(spec).control(spec, record.address.url, self.session_for(record.address))

    def session_for(self, address: Address) -> aiohttp.ClientSession:
        if address.socket and address.socket not in self.socket_sessions:
            connector = aiohttp.UnixConnector(address.socket, limit=0, force_close=True)
            self.socket_sessions[address.socket] = aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout()
            )
        return self.socket_sessions[address.socket] if address.socket else self.session
