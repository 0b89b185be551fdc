"""A worker's periodic chores: its GPUs, its instances' records and logs, and its standbys."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

from attrs import evolve, frozen

from poold.domain.gpus import Device, DeviceKind, label
from poold.util.units import MIB
from poold.worker.drivers.context import DriverContext
from poold.worker.drivers.engine import driver_of
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.logs import remove_old_logs
from poold.worker.supervisor import Supervisor

log = logging.getLogger(__name__)


@frozen
class _KnownGpus:
    gpus: tuple[Device, ...] = ()


class Housekeeping:
    def __init__(self, supervisor: Supervisor, context: DriverContext) -> None:
        self._supervisor = supervisor
        self._context = context
        self._monitor = context.monitor
        self._gpus_file = context.config().state_dir / "worker.json"
        self._known_uuids: list[str] = []

    async def find_gpus(self, environ: Mapping[str, str]) -> None:
        """A host that has had GPUs must not take their loss for a wish to use its CPU."""
        known = await self._context.files.read_or_set_aside(self._gpus_file, _KnownGpus) or _KnownGpus()
        self._known_uuids = [each.uuid for each in known.gpus]
        problem = await self._monitor.discover(self._context.config(), environ, known=known.gpus)
        if problem and known.gpus:
            log.error("%s To use its CPU from now on, remove %s.", problem, self._gpus_file)

    async def do_round(self) -> None:
        await self._check_gpus()
        for instance in list(self._supervisor.instances.values()):
            # This stores the time of last use, and retries writes that failed on a full disk.
            await instance.driver.save()
        logs = [driver_of(instance).log for instance in self._supervisor.instances.values()]

        def trim_logs() -> None:
            for each in logs:
                each.limit(int(self._context.config().worker.max_log_mb * MIB))
            remove_old_logs(self._context.logs, {each.path for each in logs})

        await asyncio.to_thread(trim_logs)

    async def keep_standbys(self) -> None:
        standbys, scheduler = self._context.standbys, self._supervisor.scheduler
        users = {
            (each.spec.rules, each.spec.runtime, each.record.assignment.allocation.devices): driver_of(each)
            for each in self._supervisor.instances.values()
        }
        await standbys.keep_only({standby for each in users.values() if (standby := await each.spawner.standby())})
        scheduler.standby_bytes = standbys.resident_bytes

    async def _check_gpus(self) -> None:
        await self._monitor.look_for_gpus()
        await self._monitor.refresh()
        for instance in self._supervisor.instances.values():
            out = self._monitor.out_of_service.keys() & instance.record.assignment.allocation.devices
            # An engine may go on serving while its GPU only fails to answer. The manager places the others anew.
            may_stay = instance.phase is Phase.ACTIVE and not any(map(self._monitor.is_faulty, out))
            if out and not (may_stay or instance.record.leaving):
                instance.retire(f"{label(out)} is out of service")
        gpus = tuple(each for each in self._monitor.devices.values() if each.kind is DeviceKind.GPU)
        if gpus and (uuids := [each.uuid for each in gpus]) != self._known_uuids:
            with suppress(OSError):
                await self._context.files.write(
                    self._gpus_file, _KnownGpus(tuple(evolve(each, foreign_bytes=0, utilization=0) for each in gpus))
                )
                self._known_uuids = uuids
