"""Builds an engine's command and environment, and starts it: in its image, from a standby, or plainly."""

import asyncio
import logging
import shlex
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from socket import getaddrinfo

import psutil
from attrs import evolve
from yarl import URL

from poold.config.catalog import Catalog
from poold.devices import vendors
from poold.domain.failures import EngineFailure, NoStandby, Retry
from poold.domain.gpus import Vendor
from poold.engines.base import Command, Container, Engine, Preload, Rendezvous
from poold.launchers.base import RunningEngine
from poold.launchers.container import ContainerLauncher, ContainerRuntime
from poold.launchers.keys import new_engine_key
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
        assignment = self._record.assignment
        if container := self._engine.container(assignment.spec):
            runtime = await self._container_runtime()
            await runtime.pull(container.image, progress, for_a_spare=assignment.is_unasked_spare)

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

    async def spawn(self) -> tuple[RunningEngine, Address]:
        """The engine runs only after its `release`."""
        spec, allocation = self._record.assignment.pinned_spec, self._record.assignment.allocation
        container = self._engine.container(spec)
        try:
            address = await self._new_address(in_container=container is not None)
            command = await self._command(address)
            await asyncio.to_thread(self._log.mark_launch, spec.hide_secrets(shlex.join(command.argv)))
            if container:
                writes = (str(Path(address.socket).parent),) if address.socket else ()
                running = await self._start_in(evolve(container, writes=writes), command)
            else:
                running = await self._start(command, self._environment(command, spec.env, allocation.gpus))
        except OSError as error:
            if is_shortage(error):
                raise
            if is_disk_full(error):
                raise NotRecorded(f"{error.filename} cannot be made: {error.strerror}.") from None
            raise EngineFailure(f"The engine cannot be launched: {error}.") from None
        return running, address

    async def _new_address(self, *, in_container: bool) -> Address:
        """A private socket or a key keeps the host's other users out."""
        given, config, ports = self._record.assignment, self._context.config(), self._context.ports
        on_socket = self._engine.takes_socket(given.spec, preferred=config.worker.engine_sockets and not given.follows)
        key = new_engine_key() if self._engine.takes_key(given.spec, on_socket=on_socket) else None
        if not on_socket:
            return Address(LOOPBACK, ports.take(given.id, given.allocation.gpus), key=key)
        ports.release(given.id)
        return Address(socket=await asyncio.to_thread(new_socket_path, config.state_dir, alone=in_container), key=key)

    async def _command(self, address: Address) -> Command:
        engine, given, remedies = self._engine, self._record.assignment, self._record.failures.remedies
        spec, allocation = given.pinned_spec, given.allocation
        command = await engine.command(spec, allocation, 0 if address.socket else address.port)
        flags = await engine.flags_for(spec, given.facts, allocation, remedies, _seed_for(self._record))
        command = engine.with_key(command, address.key) if address.key else command
        command = engine.corrected_command(evolve(command, argv=(*command.argv, *flags)), remedies)
        if given.member:
            command = engine.member_command(command, spec, allocation, await in_own_thread(_rendezvous, given.member))
        return engine.on_socket(command, address.socket) if address.socket else command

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
        gpus, runtime = [devices[index] for index in assignment.allocation.gpus], await self._container_runtime()
        of_gpus, flags = vendors.for_container(gpus, is_podman=bool(gpus) and await runtime.is_podman())
        env = {**command.default_env, **assignment.spec.env, **command.env, **of_gpus}
        argv, env = await runtime.run_command(container, command.argv, env, flags)
        await asyncio.to_thread(self._log.note, f"It runs as {assignment.spec.hide_secrets(shlex.join(argv))!r}.")
        return await LAUNCHERS[ContainerLauncher.name].start(argv, env, self._log.path)

    async def _container_runtime(self) -> ContainerRuntime:
        return await ContainerRuntime.find(self._context.config().containers, self._context.catalog.environ)

    async def _standby(self) -> Standby | None:
        assignment, context = self._record.assignment, self._context
        gpus, devices = assignment.allocation.gpus, context.monitor.devices
        preload = await self._engine.preload(assignment.spec, on_gpus=bool(gpus))
        # Nothing shows whether an import has initialised ROCm, which a forked process could then not use.
        if preload is None or any(devices[index].vendor is Vendor.AMD for index in gpus):
            return None
        # Imports choose kernels by the GPU that they see, so each kind of GPU has a standby of its own.
        kinds = {devices[index].name for index in gpus}
        if len(kinds) > 1:
            raise NoStandby("its GPUs are of different kinds")
        alike = [index for index, device in devices.items() if device.name in kinds]
        return context.standbys.get(preload, self._environment(preload, {}, alike), context.logs)

    def _environment(self, base: Command | Preload, own: Mapping[str, str], gpus: Sequence[int]) -> dict[str, str]:
        env = {**base.default_env, **self._context.catalog.environ, **own, **base.env}
        return vendors.process_env(env, [self._context.monitor.devices[index] for index in gpus])


def meeting_of(assignment: Assignment) -> str:
    """The holder of the port at which a group's members meet."""
    return f"{assignment.id}/meeting"


def _seed_for(record: InstanceRecord) -> int:
    """The members of a group must draw the same tokens, and they share its id and its epoch."""
    member = record.assignment.member
    return zlib.crc32(f"{member.group if member else record.assignment.id}/{record.epoch}".encode()) >> 1


def check_meeting_place(member: GroupMember) -> None:
    """The members talk on further ports, which take no key and can be made to run code. This blocks."""
    host = member.worker_of(member.rank)
    try:
        address = address_of(member.url_of(member.rank))
    except OSError as error:
        raise EngineFailure(f"The address of {host} cannot be found: {error}.") from None
    if ip_address(address).is_global:
        problem = f"{host} has the public address {address}, where anyone could reach the parts of a model with hosts"
        fix = "Under [node], set advertise_host to a private address, or insecure = true if a firewall keeps others out"
        raise EngineFailure(f"{problem}. {fix}.", Retry.NEVER)


def address_of(worker_url: str) -> str:
    """The members use the addresses of their workers. This blocks."""
    found = getaddrinfo(URL(worker_url).host, None)
    return min((family, str(address[0])) for family, *_, address in found)[1]


def _rendezvous(member: GroupMember) -> Rendezvous:
    """This blocks."""
    leader, own = address_of(member.url_of(0)), address_of(member.url_of(member.rank))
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
    if argv := catalog.engine_for(spec).stop_command(spec, record.engine.port, record.engine.socket, pid):
        result = await run_program(argv, {**catalog.environ, **spec.env}, timeout_s + _STOP_COMMAND_EXTRA_S)
        await asyncio.to_thread(engine_log.note, "\n".join(["poold has run the stop_command.", *result.lines]))
        if pid and not result.ok:
            log.warning("The stop_command of %s failed: %s.", spec.alias, spec.hide_secrets(result.last_line))
