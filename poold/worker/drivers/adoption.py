"""Checks a stored record against what really runs, after a restart of poold."""

import asyncio
import logging
from contextlib import suppress

from attrs import evolve, frozen

from poold import __version__
from poold.devices.monitor import DeviceMonitor
from poold.domain.failures import EngineFailure, Retry
from poold.engines.control import SleepControl
from poold.launchers.base import RunningEngine
from poold.launchers.registry import LAUNCHERS
from poold.launchers.sockets import remove_socket
from poold.util.tasks import within
from poold.worker.drivers.context import DriverContext
from poold.worker.drivers.spawner import run_stop_command
from poold.worker.instance.health import HEALTH_TIMEOUT_S
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord

log = logging.getLogger(__name__)

_CAN_CONTINUE = (Phase.LAUNCHING, Phase.ACTIVE, Phase.FALLING_ASLEEP, Phase.ASLEEP, Phase.WAKING)


@frozen
class Adoption:
    record: InstanceRecord
    """A corrected copy of the stored record."""
    running: RunningEngine | None

    @property
    def continues(self) -> bool:
        return self.running is not None and self.record.phase is not Phase.EXITING


async def adopt(record: InstanceRecord, context: DriverContext) -> Adoption:
    handle, engine_log = record.engine.process, context.log_of(record.assignment)
    running = await LAUNCHERS[handle.launcher].adopt(handle, engine_log.path) if handle else None
    if running is None:
        if handle:
            await run_stop_command(record, context.catalog, engine_log, context.config().worker.stop_timeout_s, None)
        if record.engine.socket:
            await asyncio.to_thread(remove_socket, record.engine.socket)
        return Adoption(_without_engine(record), None)
    if record.phase is Phase.EXITING:
        return Adoption(record, running)
    if await running.is_running() and await _is_as_recorded(record, context):
        await running.note_ready()
        return Adoption(record, running)
    return Adoption(evolve(record, phase=Phase.EXITING, wanted=True), running)


def _without_engine(record: InstanceRecord) -> InstanceRecord:
    wanted = record.wanted or record.engine.process is not None or record.engine.serving
    record, last = evolve(record, wanted=wanted).forget_process(), record.failures.last
    if record.phase is Phase.FAILED and last and last.retry is Retry.SOON and last.version == __version__:
        return record
    # Any cause of a failed start but a crash loop may have been fixed while poold was down, and any by an upgrade.
    return evolve(record, phase=Phase.UNLOADED, failures=evolve(record.failures, last=None))


async def _is_as_recorded(record: InstanceRecord, context: DriverContext) -> bool:
    """A record can be stale if the disk was full. If the engine does not answer in time, the record is trusted."""
    can_be_asked = record.phase in (Phase.ACTIVE, Phase.ASLEEP) and not record.assignment.follows
    control = context.control_of(record.assignment.spec, record.engine.address) if can_be_asked else None
    if isinstance(control, SleepControl):
        with suppress(TimeoutError, EngineFailure):
            return await within(control.is_sleeping(), HEALTH_TIMEOUT_S) == (record.phase is Phase.ASLEEP)
    return record.phase in _CAN_CONTINUE


def on_present_devices(adoption: Adoption, monitor: DeviceMonitor) -> InstanceRecord:
    """GPU indices can change over a reboot, and GPUs can be gone."""
    record, assignment, present = adoption.record, adoption.record.assignment, monitor.devices
    devices = tuple(sorted(index for index, device in present.items() if device.uuid in record.gpu_uuids))
    if assignment.spec.gpu_id and record.engine.process is None:
        devices = tuple(index for index in assignment.spec.gpu_id if index in present)
    unusable = bool(devices and monitor.problem and not adoption.continues)
    if gone := unusable or len(devices) != len(assignment.allocation.devices):
        log.warning("%s is removed from this host, since its GPUs are gone.", assignment.spec.alias)
    return evolve(
        record,
        assignment=evolve(assignment, allocation=evolve(assignment.allocation, devices=devices)),
        gpu_uuids=tuple(present[index].uuid for index in devices),
        unified_memory=not monitor.unified.isdisjoint(devices),
        leaving=record.leaving or gone or record.temporary,
    )
