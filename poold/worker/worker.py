"""The worker role: creates instances, adopts them after a restart, and reports on the host."""

import asyncio
import secrets
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

from attrs import evolve

import poold
from poold.config.catalog import Catalog
from poold.config.schema import Config
from poold.devices.cpu import ram
from poold.devices.faults import Faults
from poold.devices.monitor import Claim, DeviceMonitor
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.failures import EngineFailure
from poold.domain.gpus import GpuSet
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.launchers.base import RunningEngine
from poold.launchers.ports import Ports
from poold.models.host import HostReport, SpareRoom
from poold.models.instance import Assignment, new_instance_id
from poold.models.spec import ModelSpec
from poold.net.client.peers import Network
from poold.sizing.fitting import fit, spaces_of
from poold.store.files import StateFiles
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks, within
from poold.util.threads import in_own_thread
from poold.util.units import GIB
from poold.weights.files import cached_models
from poold.weights.source import hub_cache
from poold.weights.store import WeightsStore, WeightsUser
from poold.wire.daemons import Orders
from poold.wire.messages import Nothing
from poold.wire.operations import GET_REFERENCES, Peer
from poold.wire.protocol import FEATURES_OF_0_1, PROTOCOL
from poold.wire.term import Term
from poold.worker.copies.offers import WeightsOffers
from poold.worker.copies.pace import CopyPace
from poold.worker.copies.receiver import WeightsReceiver
from poold.worker.copies.supply import WeightsSupply
from poold.worker.drivers.adoption import adopt, on_present_devices
from poold.worker.drivers.context import DriverContext
from poold.worker.drivers.engine import EngineDriver, driver_of
from poold.worker.drivers.headless import HeadlessDriver
from poold.worker.drivers.remote import RemoteDriver
from poold.worker.drivers.spawner import address_of, meeting_of
from poold.worker.group.follower import GroupFollower
from poold.worker.housekeeping import Housekeeping
from poold.worker.instance.instance import Instance
from poold.worker.instance.record import EngineRecord, InstanceRecord
from poold.worker.instance.record_file import read_records
from poold.worker.supervisor import Supervisor

_HOUSEKEEPING_EVERY_S = 5
_QUICK_INSPECTION_S = 3


class Worker:
    def __init__(
        self,
        config: Config,
        environ: Mapping[str, str],
        files: StateFiles,
        url: str,
        network: Network,
        manager: Peer,
    ) -> None:
        self.url = url
        self.events = EventFeed(config.node.id)
        self.changed = asyncio.Event()
        """Set when its report may have changed."""
        self.term: Term | None = None
        self.orders_taken = 0
        faults = Faults(files, config.state_dir / "gpu-faults.json")
        self.monitor = DeviceMonitor(
            self._claims, faults, lambda: self.supervisor.scheduler.kick(), self._devices_changed
        )
        self.supervisor = Supervisor(config, self.monitor, self.events, self.changed.set, network.worker, time.time())
        self._environ = environ
        self._tasks = Tasks()
        catalog = Catalog(config, environ)
        ask_references = partial(manager.call, GET_REFERENCES, Nothing())
        self.weights = WeightsStore(
            node=config.node.id,
            file=config.state_dir / "weights.json",
            limit_gib=lambda: self.config.worker.weights_limit_gib,
            engine_for=catalog.engine_for,
            environ=catalog.environ,
            files=files,
            emit=self.events.emit,
            users=self._weights_users,
            references=ask_references,
            tasks=self._tasks,
        )
        pace = CopyPace(lambda: self.config.worker.copy_mb_per_s, self._is_serving)
        self.offers = WeightsOffers(self.weights.caches, ask_references, pace, self._tasks)
        self.supply = WeightsSupply(
            node=config.node.id,
            store=self.weights,
            catalog=catalog,
            manager=manager,
            receiver=WeightsReceiver(network, pace),
            tasks=self._tasks,
        )
        self._context = DriverContext(
            config=lambda: self.config,
            catalog=catalog,
            weights=self.supply,
            monitor=self.monitor,
            events=self.events,
            ports=Ports(config.worker),
            files=files,
            resize=self._resize,
        )
        self._base = HostReport(worker_id=config.node.id)
        self._sequence = 0
        self._is_public = False
        self._changing_instances = asyncio.Lock()
        self._released = False

    @property
    def config(self) -> Config:
        return self.supervisor.config

    async def start(self) -> None:
        config, files = self.config, self._context.files
        housekeeping = Housekeeping(self.supervisor, self._context)
        await self._context.measurements.open(files, config.state_dir / "measurements.json")
        await self.weights.open()
        records = await read_records(self._context.records, files)
        _, engines = await asyncio.gather(housekeeping.find_gpus(self._environ), self._context.catalog.installed())
        self._base = HostReport(
            worker_id=config.node.id,
            worker_url=self.url,
            engines=engines,
            version=poold.__version__,
            protocol=PROTOCOL,
            features=FEATURES_OF_0_1,
            run=secrets.token_hex(8),
        )
        self._tasks.spawn(self._find_address())
        await self._restore(records)
        await housekeeping.do_round()
        await asyncio.wait([self._tasks.spawn(self._look_at_disk_and_ram())], timeout=_QUICK_INSPECTION_S)
        # This has a loop of its own, since the cache may be on a mount that hangs.
        self._tasks.every(_HOUSEKEEPING_EVERY_S, self._look_at_disk_and_ram)
        self._tasks.every(_HOUSEKEEPING_EVERY_S, housekeeping.do_round)
        self._tasks.every(_HOUSEKEEPING_EVERY_S, housekeeping.keep_standbys)
        self._tasks.every(_HOUSEKEEPING_EVERY_S, self.weights.keep_up)

    def reconfigure(self, config: Config) -> None:
        """Running engines keep the program and the port that they were started with."""
        self.supervisor.config = config
        self._context.catalog.reconfigure(config)
        self._context.ports.config = config.worker
        self.supervisor.scheduler.kick()
        self.changed.set()
        self._tasks.spawn(self._find_engines())

    async def _find_address(self) -> None:
        with suppress(OSError, ValueError):
            self._is_public = ip_address(await in_own_thread(address_of, self.url)).is_global

    async def _find_engines(self) -> None:
        engines = await self._context.catalog.installed()
        self._base = evolve(self._base, engines=engines)
        self.changed.set()

    @property
    def followers(self) -> list[GroupFollower]:
        """The parts of instances that another host leads."""
        return [each.span for each in self.supervisor.instances.values() if isinstance(each.span, GroupFollower)]

    def take_no_work(self) -> None:
        self._base = evolve(self._base, problem=f"{self.config.node.id} is stopping.")

    async def halt(self) -> None:
        async with self._changing_instances:
            self._base = evolve(self._base, leaving=True)
        await self.supervisor.halt()

    async def release(self) -> None:
        """Leave the engines and their records to the next poold. Requests to awake engines are still relayed."""
        if self._released:
            return
        self._released = True
        await self._tasks.close()
        await self.supervisor.close()
        await self._context.standbys.close()
        for instance in self.supervisor.instances.values():
            await instance.driver.save()
            driver_of(instance).unwatch()

    async def close(self) -> None:
        await self.release()
        for instance in self.supervisor.instances.values():
            driver_of(instance).detach()
        await self._context.sessions.close()

    def report(self) -> HostReport:
        self._sequence += 1
        faults = self.monitor.gpu_faults
        no_gpu_left = "" if self.monitor.in_service else " ".join(faults.values())
        return evolve(
            self._base,
            gpu_info=self.monitor.in_service,
            problem=self.monitor.problem or self._base.problem or no_gpu_left or None,
            is_exposed=self._is_public and not self.config.node.insecure,
            gpu_faults=faults,
            unobtainable=self.supply.unobtainable,
            instances=self.supervisor.reports(),
            labels=self.config.worker.labels,
            runtimes=self._context.catalog.runtimes(),
            reserve_bytes=int(self.config.worker.reserve_gib * GIB),
            standby_bytes=self._context.standbys.resident_bytes,
            sequence=self._sequence,
        )

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        return self._context.measurements.add_to(await self._context.catalog.engine_for(spec).inspect(spec), spec)

    async def start_instance(self, spec: ModelSpec) -> Instance:
        """Start a model that no manager owns."""
        if spec.hosts > 1:
            raise PoolError(Code.INVALID_REQUEST, "A model over several hosts needs a manager. Register it there.")
        try:
            facts = await within(self.inspect(spec), _QUICK_INSPECTION_S)
        except (EngineFailure, TimeoutError):
            # The instance reads the files again, and then reports the error.
            facts = ModelFacts()
        return await self._tasks.run_shielded(self._start_instance(spec, facts))

    async def add_temporary(self, assignment: Assignment) -> Instance:
        """Start an instance that does not outlive this poold."""
        async with self._changing_instances:
            self._check_devices(assignment)
            return await self._add(assignment, temporary=True)

    async def take_orders(self, orders: Orders) -> HostReport:
        if self.term and self.term.store_id == orders.term.store_id and orders.term.number < self.term.number:
            raise PoolError(Code.FORBIDDEN, "Another manager has taken the lead since this order was given.")
        self.term = orders.term
        if any(orders.spec_hashes.get(each.id) not in (None, each.spec.spec_hash()) for each in orders.assign):
            raise PoolError(Code.INVALID_REQUEST, "Its poold is too old for a field of this spec. Upgrade it.")
        await self._tasks.run_shielded(self._apply_orders(orders))
        self.orders_taken += 1
        return self.report()

    async def _start_instance(self, spec: ModelSpec, facts: ModelFacts) -> Instance:
        async with self._changing_instances:
            host = self.report()
            if (other := host.instances.get(spec.alias)) and not other.leaving:
                message = f"{host.worker_id} already has an instance {spec.alias!r}. Stop it first."
                raise PoolError(Code.ALIAS_EXISTS, message, param="alias")
            if host.problem:
                raise PoolError(Code.RESOURCE_INSUFFICIENT, host.problem)
            allocation = fit(spec, facts, spaces_of(host), host.worker_id).allocation
            return await self._add(Assignment(id=new_instance_id(), spec=spec, facts=facts, allocation=allocation))

    async def _apply_orders(self, orders: Orders) -> None:
        async with self._changing_instances:
            instances = self.supervisor.instances
            for instance in filter(None, map(instances.get, orders.stop)):
                instance.retire(orders.reasons.get(instance.id, ""))
                await instance.driver.save()
            for assignment in orders.assign:
                if existing := instances.get(assignment.id):
                    existing.update(assignment)
                    await existing.driver.save()
                else:
                    self._check_devices(assignment)
                    await self._add(assignment)
            for instance in filter(None, map(instances.get, orders.load)):
                instance.load()

    def _check_devices(self, assignment: Assignment) -> None:
        """The manager chose from an older report, and an instance may have been started here directly since then."""
        for other in self.supervisor.instances.values():
            if (assignment.spec.exclusive or other.spec.exclusive) and not other.record.leaving:
                for index in set(assignment.allocation.devices) & set(other.record.assignment.allocation.devices):
                    raise PoolError(Code.GPU_CONFLICT, f"GPU {index} has been taken meanwhile.")
        if not set(assignment.allocation.devices) <= self.monitor.devices.keys() - self.monitor.out_of_service.keys():
            raise PoolError(Code.RESOURCE_INSUFFICIENT, "The devices of this host have changed meanwhile.")

    async def _add(self, assignment: Assignment, *, temporary: bool = False) -> Instance:
        if self._base.leaving:
            raise PoolError(Code.WORKER_UNAVAILABLE, f"{self.config.node.id} is shutting down.")
        uuids = tuple(self.monitor.devices[index].uuid for index in assignment.allocation.devices)
        needs_no_port = self.config.worker.engine_sockets or assignment.spec.rules.is_remote
        port = None if needs_no_port else self._context.ports.take(assignment.id, assignment.allocation.gpus)
        record = InstanceRecord(
            assignment=assignment,
            created_at=time.time(),
            gpu_uuids=uuids,
            unified_memory=not self.monitor.unified.isdisjoint(assignment.allocation.devices),
            temporary=temporary,
            wanted=assignment.warm,
            engine=EngineRecord(port=port),
        )
        driver = self._new_driver(record)
        try:
            await driver.file.create(record)
        except OSError as error:
            driver.give_up_port()
            message = f"{self._context.records} cannot be written: {error.strerror or 'the disk does not answer'}."
            raise PoolError(Code.RESOURCE_INSUFFICIENT, message) from None
        return self.supervisor.add(record, driver)

    def _new_driver(self, record: InstanceRecord, running: RunningEngine | None = None) -> EngineDriver:
        kind = RemoteDriver if record.assignment.spec.rules.is_remote else EngineDriver
        return (HeadlessDriver if record.assignment.follows else kind)(record, self._context, running)

    def _is_serving(self) -> bool:
        return any(each.slots.inflight for each in self.supervisor.instances.values())

    def _weights_users(self) -> list[WeightsUser]:
        records = [each.record for each in self.supervisor.instances.values()]
        used = [(each.assignment, each.last_used or each.created_at) for each in records]
        return [WeightsUser(each.spec.files, each.commit, each.facts.weights_bytes, at) for each, at in used]

    def _resize(self, assignment: Assignment) -> Allocation:
        allocation, spec = assignment.allocation, assignment.spec
        spaces = [each for each in spaces_of(self.report(), {assignment.id}) if each.device.index in allocation.devices]
        if allocation.gpus:
            spec = evolve(spec, gpu_id=GpuSet(allocation.gpus))
        return fit(spec, assignment.facts, spaces, self.config.node.id).allocation

    async def _restore(self, records: list[InstanceRecord]) -> None:
        for record in records:
            if record.engine.port:
                self._context.ports.keep(record.assignment.id, record.engine.port)
            if (member := record.assignment.member) and not member.rank:
                self._context.ports.keep(meeting_of(record.assignment), member.port)
        for adoption in await asyncio.gather(*(adopt(each, self._context) for each in records)):
            record = on_present_devices(adoption, self.monitor)
            self.supervisor.add(record, self._new_driver(record, adoption.running))
            if adoption.continues and record.engine.process:
                name = record.assignment.spec.alias
                message = f"adopted {name} on {self.config.node.id} (pid {record.engine.process.pid}, {record.phase})"
                self.events.emit(EventKind.ADOPTED, message, model=name)

    def _claims(self) -> list[Claim]:
        ledger = self.supervisor.scheduler.ledger()
        return [
            Claim(
                session,
                occupant.held_at(occupant.level),
                tuple(occupant.shares) if occupant.moving else (),
            )
            for occupant in ledger
            if (session := driver_of(self.supervisor.instances[occupant.id]).session)
        ]

    def _devices_changed(self, what: str) -> None:
        self.events.emit(EventKind.DEVICE_CHANGED, f"{self.config.node.id} {what}")
        self.changed.set()

    async def _look_at_disk_and_ram(self) -> None:
        scheduler = self.supervisor.scheduler
        total, available = await in_own_thread(ram)
        # Engines on simulated GPUs take next to no RAM.
        free = sys.maxsize if self.config.worker.simulated_gpus else available - total // 10
        if scheduler.is_ram_short != (free < 0):
            scheduler.is_ram_short = free < 0
            scheduler.kick()
        cached = await in_own_thread(cached_models, self._environ)
        disk = await self.weights.room_for_spares(hub_cache(self._environ))
        budget, free, disk = (each // GIB * GIB for each in (scheduler.ram_budget, free, disk))
        room = SpareRoom(ram_bytes=budget, free_ram_bytes=free, disk_bytes=disk)
        self._base = evolve(self._base, cached_models=cached, spare_room=room)
