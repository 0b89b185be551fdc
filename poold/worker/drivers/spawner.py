"""Builds an engine's command and environment, and starts it: in its image, from a standby, or plainly."""

import asyncio
import logging
import shlex
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from socket import getaddrinfo

import psutil
from attrs import evolve
from yarl import URL

from poold.config.catalog import Catalog
from poold.devices import nvidia
from poold.domain.failures import EngineFailure, NoStandby
from poold.domain.gpus import DeviceKind
from poold.engines.base import Command, Container, Engine, Preload, Rendezvous
from poold.launchers.base import RunningEngine
from poold.launchers.container import ContainerLauncher, ContainerRuntime
from poold.launchers.programs import run_program
from poold.launchers.registry import LAUNCHERS
from poold.launchers.sockets import new_socket_path
from poold.launchers.standby import Standby
from poold.models.instance import Assignment, GroupMember
from poold.net.address import LOOPBACK, Address
from poold.util.errors import is_disk_full, is_shortage
from poold.util.threads import in_own_thread
from poold.weights.source import Progress
from poold.worker.drivers.context import DriverContext
from poold.worker.instance.driver import NotRecorded
from poold.worker.instance.logs import EngineLog
from poold.worker.instance.record import InstanceRecord

log = logging.getLogger(__name__)

_DISTRUST_S = 3600
# `docker stop` waits for 10 s before it kills.
_STOP_COMMAND_EXTRA_S = 5


class Spawner:
    def __init__(self, record: InstanceRecord, context: DriverContext, engine: Engine, engine_log: EngineLog) -> None:
        self.how = ""
        """How the last engine was started, in words. It is empty for an engine that has no use for a standby."""
        self.fork_failure: str | None = None
        self._record = record
        self._context = context
        self._engine = engine
        self._log = engine_log
        self._distrust_until = 0.0

    async def pull_image(self, progress: Progress) -> None:
        if container := self._engine.container(self._record.assignment.spec):
            await (await self._container_runtime()).pull(container.image, progress)

    async def standby(self) -> Standby | None:
        """The standby that this instance would be forked from. It is started if it does not run."""
        with suppress(NoStandby, EngineFailure):
            return await self._standby()
        return None

    async def wait_for_standby(self, progress: Progress) -> None:
        """A plain launch does the same imports several times, so the wait is always worth it."""
        if (standby := await self.standby()) and not (standby.was_ready or standby.ending):
            progress("waiting for the standby's imports")
            await standby.until_settled()

    def distrust_standby(self, failure: EngineFailure) -> None:
        self._distrust_until = time.monotonic() + _DISTRUST_S
        spec = self._record.assignment.spec
        self.fork_failure = message = spec.hide_secrets(failure.message)
        log.warning("%s did not start from the standby, and is launched plainly instead. %s", spec.alias, message)

    def with_meeting_port(self, assignment: Assignment) -> Assignment:
        if assignment.member is None or assignment.follows:
            return assignment
        port = self._context.ports.take(meeting_of(assignment), assignment.allocation.gpus)
        return evolve(assignment, member=evolve(assignment.member, port=port))

    def release_ports(self) -> None:
        for holder in (self._record.assignment.id, meeting_of(self._record.assignment)):
            self._context.ports.release(holder)

    async def spawn(self, *, on_socket: bool) -> tuple[RunningEngine, Address]:
        """The engine runs only after its `release`."""
        record, context = self._record, self._context
        spec, allocation = record.assignment.pinned_spec, record.assignment.allocation
        port = 0 if on_socket else context.ports.take(record.assignment.id, allocation.gpus)
        command = await self._engine.command(spec, allocation, port)
        given, seed = record.assignment, _seed_for(record)
        flags = await self._engine.flags_for(spec, given.facts, allocation, record.failures.remedies, seed)
        command = self._engine.corrected_command(
            evolve(command, argv=(*command.argv, *flags)), record.failures.remedies
        )
        try:
            if member := record.assignment.member:
                place = await in_own_thread(_rendezvous, member)
                command = self._engine.member_command(command, spec, allocation, place)
            socket = None if port else await asyncio.to_thread(new_socket_path, context.config().state_dir)
            command = self._engine.on_socket(command, socket) if socket else command
            await asyncio.to_thread(self._log.mark_launch, spec.hide_secrets(shlex.join(command.argv)))
            if container := self._engine.container(spec):
                running = await self._start_in(container, command)
            else:
                running = await self._start(command, self._environment(command, spec.env, str(allocation.gpus)))
        except OSError as error:
            if is_shortage(error):
                raise
            if is_disk_full(error):
                raise NotRecorded(f"{error.filename} cannot be made: {error.strerror}.") from None
            raise EngineFailure(f"The engine cannot be launched: {error}.") from None
        return running, Address(socket=socket) if socket else Address(LOOPBACK, port)

    async def _start(self, command: Command, env: Mapping[str, str]) -> RunningEngine:
        self.how = ""
        try:
            if standby := await self._standby():
                if time.monotonic() < self._distrust_until:
                    raise NoStandby("a start from the standby has failed within the last hour")
                running = await standby.start(command.argv, env, self._log.path)
                self.how = "from the standby"
                return running
        except NoStandby as doubt:
            self.how = f"by a plain launch, since {doubt}"
            await asyncio.to_thread(self._log.note, f"This engine is started {self.how}.")
        return await LAUNCHERS[command.launcher].start(command.argv, env, self._log.path)

    async def _start_in(self, container: Container, command: Command) -> RunningEngine:
        assignment, devices = self._record.assignment, self._context.monitor.devices
        gpus = assignment.allocation.gpus
        real = [index for index in gpus if devices[index].kind is DeviceKind.GPU]
        env = {**command.default_env, **assignment.spec.env, **command.env}
        env |= nvidia.container_env(str(gpus), are_real=bool(real))
        runtime = await self._container_runtime()
        flags = nvidia.container_flags(real, is_podman=bool(real) and await runtime.is_podman())
        argv, env = await runtime.run_command(container, command.argv, env, flags)
        await asyncio.to_thread(self._log.note, f"It runs as {assignment.spec.hide_secrets(shlex.join(argv))!r}.")
        return await LAUNCHERS[ContainerLauncher.name].start(argv, env, self._log.path)

    async def _container_runtime(self) -> ContainerRuntime:
        return await ContainerRuntime.find(self._context.config().containers, self._context.catalog.environ)

    async def _standby(self) -> Standby | None:
        assignment, context = self._record.assignment, self._context
        gpus, devices = assignment.allocation.gpus, context.monitor.devices
        preload = await self._engine.preload(assignment.spec, on_gpus=bool(gpus))
        if preload is None:
            return None
        # Imports choose kernels by the GPU that they see, so each kind of GPU has a standby of its own.
        kinds = {devices[index].name for index in gpus}
        if len(kinds) > 1:
            raise NoStandby("its GPUs are of different kinds")
        alike = ",".join(str(index) for index, device in devices.items() if device.name in kinds)
        return context.standbys.get(preload, self._environment(preload, {}, alike), context.logs)

    def _environment(self, base: Command | Preload, own: Mapping[str, str], gpus: str) -> dict[str, str]:
        return {**base.default_env, **self._context.catalog.environ, **own, **base.env, **nvidia.process_env(gpus)}


def meeting_of(assignment: Assignment) -> str:
    """The holder of the port at which a group's members meet."""
    return f"{assignment.id}/meeting"


def _seed_for(record: InstanceRecord) -> int:
    """The members of a group must draw the same tokens, and they share its id and its epoch."""
    member = record.assignment.member
    return zlib.crc32(f"{member.group if member else record.assignment.id}/{record.epoch}".encode()) >> 1


def _rendezvous(member: GroupMember) -> Rendezvous:
    """The members use the addresses of their workers. This blocks."""
    leader, own = (
        min((family, str(address[0])) for family, *_, address in getaddrinfo(URL(member.url_of(rank)).host, None))[1]
        for rank in (0, member.rank)
    )
    interfaces = [name for name, found in psutil.net_if_addrs().items() if any(each.address == own for each in found)]
    interface = next(iter(interfaces), "lo" if own.startswith("127.") else None)
    return Rendezvous(rank=member.rank, leader=leader, port=member.port, own_address=own, interface=interface)


async def run_stop_command(
    record: InstanceRecord, catalog: Catalog, engine_log: EngineLog, timeout_s: float, running: RunningEngine | None
) -> None:
    """Signals follow it in any case, so its failure is only logged."""
    spec = record.assignment.spec
    if not spec.stop_command:
        return
    pid = running.handle.pid if running and await running.is_running() else None
    if argv := catalog.engine_for(spec).stop_command(spec, record.engine.port, pid):
        result = await run_program(argv, {**catalog.environ, **spec.env}, timeout_s + _STOP_COMMAND_EXTRA_S)
        await asyncio.to_thread(engine_log.note, "\n".join(["poold has run the stop_command.", *result.lines]))
        if pid and not result.ok:
            log.warning("The stop_command of %s failed: %s.", spec.alias, spec.hide_secrets(result.last_line))
