"""The worker role: takes instances on, brings them back after a restart, and accounts for the host."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import cast

import aiohttp
from attrs import evolve, frozen

import poold
from poold.config.schema import Config
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.fitting import fit, spaces_of
from poold.domain.gpus import Device, DeviceKind, GpuSet
from poold.domain.host import HostReport
from poold.domain.instance import Assignment, new_instance_id
from poold.domain.messages import Orders
from poold.domain.sizing import Allocation, ModelFacts
from poold.domain.spec import ModelSpec
from poold.domain.tasks import Tasks, within
from poold.domain.term import Term
from poold.domain.units import GIB, MIB
from poold.engines.base import Failure
from poold.engines.catalog import Catalog
from poold.engines.model_files import cached_models
from poold.store.files import StateFiles
from poold.telemetry.events import EventFeed
from poold.worker.devices import Claim, DeviceMonitor
from poold.worker.instance import Instance
from poold.worker.logs import remove_old_logs
from poold.worker.ports import Ports
from poold.worker.process_driver import Host, ProcessDriver
from poold.worker.record import Record
from poold.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

_HOUSEKEEPING_EVERY_S = 5
_QUICK_INSPECTION_S = 3


@frozen
class _History:
    gpus: tuple[Device, ...] = ()


class Worker:
    def __init__(self, config: Config, environ: Mapping[str, str], files: StateFiles, url: str) -> None:
        self.url = url
        self.events = EventFeed(config.node.id)
        self.on_change: Callable[[], None] = lambda: None
        self.term: Term | None = None
        self.orders_taken = 0
        self.monitor = DeviceMonitor(self._claims, lambda: self.supervisor.scheduler.kick())
        self.supervisor = Supervisor(config, self.monitor, self.events, lambda: self.on_change(), time.time())
        self._environ = environ
        self._host = Host(
            config=lambda: self.config,
            catalog=Catalog(config, environ),
            monitor=self.monitor,
            ports=Ports(config.worker),
            files=files,
            # A kept connection could be closed by the engine just as a sleep or wake is sent on it.
            session=aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=aiohttp.ClientTimeout()
            ),
            resize=self._resize,
        )
        self._base = HostReport(worker_id=config.node.id)
        self._sequence = 0
        self._admission = asyncio.Lock()
        self._tasks = Tasks()

    @property
    def config(self) -> Config:
        return self.supervisor.config

    async def start(self) -> None:
        config, files = self.config, self._host.files
        path = config.state_dir / "worker.json"
        known = await files.read(path, _History) or _History()
        records = await self._read_records()
        problem, engines = await asyncio.gather(
            self.monitor.discover(config, self._environ, known=known.gpus),
            self._host.catalog.installed(),
        )
        if problem:
            log.error("%s To use its CPU from now on, remove %s.", problem, path)
        gpus = tuple(each for each in self.monitor.devices.values() if each.kind is DeviceKind.GPU)
        if gpus and gpus != known.gpus:
            with suppress(OSError):
                await files.write(path, _History(gpus))
        self._base = HostReport(
            worker_id=config.node.id,
            worker_url=self.url,
            engines=engines,
            problem=problem,
            version=poold.__version__,
            run=secrets.token_hex(8),
        )
        await self._restore(records)
        await self._keep_house()
        self._tasks.every(_HOUSEKEEPING_EVERY_S, self._keep_house)

    def reconfigure(self, config: Config) -> None:
        """Engines that run keep the program and the port that they were started with."""
        self.supervisor.config = config
        self._host.catalog.reconfigure(config)
        self._host.ports.config = config.worker
        self.supervisor.scheduler.kick()
        self.on_change()
        self._tasks.spawn(self._find_engines())

    async def _find_engines(self) -> None:
        engines = await self._host.catalog.installed()
        self._base = evolve(self._base, engines=engines)
        self.on_change()

    async def halt(self) -> None:
        async with self._admission:
            self._base = evolve(self._base, leaving=True)
        await self.supervisor.halt()

    async def close(self) -> None:
        await self._tasks.close()
        await self.supervisor.close()
        for instance in self.supervisor.instances.values():
            await instance.driver.save()
            self.driver_of(instance).let_go()
        await self._host.session.close()

    def report(self) -> HostReport:
        self._sequence += 1
        return evolve(
            self._base,
            gpu_info=tuple(self.monitor.devices.values()),
            instances=self.supervisor.reports(),
            labels=self.config.worker.labels,
            runtimes=tuple(self.config.vllm.runtimes),
            reserve_bytes=int(self.config.worker.reserve_gib * GIB),
            sequence=self._sequence,
        )

    def driver_of(self, instance: Instance) -> ProcessDriver:
        return cast(ProcessDriver, instance.driver)

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        return await self._host.catalog.engine_for(spec).inspect(spec)

    async def start_instance(self, spec: ModelSpec) -> Instance:
        """Start a model that no manager owns."""
        try:
            facts = await within(self.inspect(spec), _QUICK_INSPECTION_S)
        except (Failure, TimeoutError):
            # The instance will read the files again, and say what is wrong with them.
            facts = ModelFacts()
        return await self._tasks.to_the_end(self._start_instance(spec, facts))

    async def take_orders(self, orders: Orders) -> HostReport:
        if self.term and self.term.store_id == orders.term.store_id and orders.term.number < self.term.number:
            raise PoolError(Code.FORBIDDEN, "Another manager has taken the lead since this order was given.")
        self.term = orders.term
        if any(orders.spec_hashes.get(each.id) not in (None, each.spec.spec_hash()) for each in orders.assign):
            raise PoolError(Code.INVALID_REQUEST, "Its poold is too old for a field of this spec. Upgrade it.")
        await self._tasks.to_the_end(self._obey(orders))
        self.orders_taken += 1
        return self.report()

    async def _start_instance(self, spec: ModelSpec, facts: ModelFacts) -> Instance:
        async with self._admission:
            host = self.report()
            if (other := host.instances.get(spec.alias)) and not other.leaving:
                message = f"{host.worker_id} already has an instance {spec.alias!r}. Stop it first."
                raise PoolError(Code.ALIAS_EXISTS, message, param="alias")
            if host.problem:
                raise PoolError(Code.RESOURCE_INSUFFICIENT, host.problem)
            allocation = fit(spec, facts, spaces_of(host), host.worker_id).allocation
            return await self._add(Assignment(id=new_instance_id(), spec=spec, facts=facts, allocation=allocation))

    async def _obey(self, orders: Orders) -> None:
        async with self._admission:
            instances = self.supervisor.instances
            for instance in filter(None, map(instances.get, orders.stop)):
                instance.retire()
                await instance.driver.save()
            for assignment in orders.assign:
                if existing := instances.get(assignment.id):
                    held = existing.record.assignment
                    existing.record.assignment = evolve(
                        held, spec=assignment.spec, level2_failed=assignment.level2_failed
                    )
                    existing.reconsider()
                    await existing.driver.save()
                else:
                    self._check_devices(assignment)
                    await self._add(assignment)
            for instance in filter(None, map(instances.get, orders.load)):
                instance.load()

    def _check_devices(self, assignment: Assignment) -> None:
        """The manager chose from a report, and an instance may have been started here directly since."""
        for space in spaces_of(self.report()):
            if space.device.index in assignment.allocation.devices and space.holders_against(assignment.spec):
                raise PoolError(Code.GPU_CONFLICT, f"GPU {space.device.index} has been taken meanwhile.")
        if not set(assignment.allocation.devices) <= self.monitor.devices.keys():
            raise PoolError(Code.RESOURCE_INSUFFICIENT, "The devices of this host have changed meanwhile.")

    async def _add(self, assignment: Assignment) -> Instance:
        if self._base.leaving:
            raise PoolError(Code.WORKER_UNAVAILABLE, f"{self.config.node.id} is shutting down.")
        uuids = tuple(self.monitor.devices[index].uuid for index in assignment.allocation.devices)
        record = Record(assignment=assignment, created_at=time.time(), gpu_uuids=uuids, wanted=assignment.warm)
        driver = ProcessDriver(record, self._host)
        try:
            await driver.create()
        except OSError as error:
            driver.give_up_port()
            message = f"{self._host.records} cannot be written: {error.strerror or 'the disk does not answer'}."
            raise PoolError(Code.RESOURCE_INSUFFICIENT, message) from None
        return self.supervisor.add(record, driver)

    def _resize(self, assignment: Assignment) -> Allocation:
        allocation, spec = assignment.allocation, assignment.spec
        spaces = [each for each in spaces_of(self.report(), {assignment.id}) if each.device.index in allocation.devices]
        if allocation.gpus:
            spec = evolve(spec, gpu_id=GpuSet(allocation.gpus))
        return fit(spec, assignment.facts, spaces, self.config.node.id).allocation

    async def _read_records(self) -> list[Record]:
        paths = await asyncio.to_thread(lambda: list(self._host.records.glob("*.json")))
        records = [record for path in paths if (record := await self._host.files.read(path, Record))]
        return sorted(records, key=lambda record: record.created_at)

    async def _restore(self, records: list[Record]) -> None:
        drivers = [ProcessDriver(record, self._host) for record in records]
        adopted = await asyncio.gather(*(driver.adopt() for driver in drivers))
        index_of = {device.uuid: index for index, device in self.monitor.devices.items()}
        for record, driver, carries_on in zip(records, drivers, adopted, strict=True):
            assignment, name = record.assignment, record.assignment.spec.alias
            devices = tuple(sorted(index_of[uuid] for uuid in record.gpu_uuids if uuid in index_of))
            if assignment.spec.gpu_id and record.process is None:
                devices = tuple(index for index in assignment.spec.gpu_id if index in self.monitor.devices)
            if len(devices) != len(assignment.allocation.devices) or (
                devices and self._base.problem and not carries_on
            ):
                log.warning("%s is removed from this host, since its GPUs are gone.", name)
                record.leaving = True
            record.assignment = evolve(assignment, allocation=evolve(assignment.allocation, devices=devices))
            record.gpu_uuids = tuple(self.monitor.devices[index].uuid for index in devices)
            self.supervisor.add(record, driver)
            if carries_on and record.process:
                story = f"adopted {name} on {self.config.node.id} (pid {record.process.pid}, {record.phase})"
                self.events.tell(EventKind.ADOPTED, story, model=name)

    def _claims(self) -> list[Claim]:
        ledger = self.supervisor.scheduler.ledger()
        return [
            Claim(
                process.pid,
                occupant.held_at(occupant.level),
                tuple(occupant.shares) if occupant.moving else (),
            )
            for occupant in ledger
            if (process := self.supervisor.instances[occupant.id].record.process)
        ]

    async def _keep_house(self) -> None:
        await self.monitor.refresh()
        for instance in list(self.supervisor.instances.values()):
            # For the time of its last use, and for what a full disk kept from being written.
            await instance.driver.save()
        logs = [self.driver_of(instance).log for instance in self.supervisor.instances.values()]

        def on_disk() -> tuple[str, ...]:
            for each in logs:
                each.limit(int(self.config.worker.max_log_mb * MIB))
            remove_old_logs(self._host.logs, {each.path for each in logs})
            return cached_models(self._environ)

        cached = await asyncio.to_thread(on_disk)
        self._base = evolve(self._base, cached_models=cached)
