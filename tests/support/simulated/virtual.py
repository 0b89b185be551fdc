"""The real worker core on a virtual clock, with in-memory engines that judge how they are treated."""

import asyncio
import time

from attrs import evolve

from poold.config.schema import Config, NodeConfig, SleepConfig, WorkerConfig
from poold.domain.endpoints import CHAT
from poold.domain.failures import EngineFailure
from poold.domain.gpus import Device, GpuSet
from poold.domain.inference import Answer, Call, NotDelivered, UpstreamFailed
from poold.domain.models.allocation import Allocation
from poold.domain.models.level import Level
from poold.engines.control import Probe
from poold.launchers.base import Handle
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.net.address import Address
from poold.simulation.loop import VirtualLoop
from poold.sizing.sizer import ASSUMED_RESIDUE, ModelFacts
from poold.telemetry.events import EventFeed
from poold.util.tasks import ChangeSignal
from poold.util.units import GIB
from poold.worker.instance.driver import Slept, Started
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord
from poold.worker.reporter import Reporter
from poold.worker.supervisor import Supervisor
from poold.worker.views import footprint_of, occupant_of

START_S, SLEEP_S, WAKE_S, STOP_S = 40, 3, 1, 2


class Engine:
    """A `Driver`."""

    can_sleep = can_pause = True
    fails_to_start = False

    def __init__(self, host, record):
        self.host, self.record = host, record
        self.name = record.assignment.spec.alias
        self.devices = record.assignment.allocation.devices
        self.share = host.devices[self.devices[0]].share(record.assignment.allocation.fraction)
        self.level = Level.UNLOADED
        self.holds = 0
        self.pins_ram = False
        self.pinned = int(record.assignment.facts.weights_bytes * host.pinned_per_weight)
        self.exited = False
        self.measured = {}
        self.requests = set()
        self.changes = ChangeSignal()
        self.measuring = self.woke_from_level2 = False
        self.on_exit = None
        self.awake_at = self.served_since_waking = 0

    def crash(self):
        if self.level is not Level.UNLOADED or self.holds:
            self.exited = True
            self._break_requests()
            self.on_exit()

    def watch(self, on_exit):
        self.on_exit = on_exit

    async def save(self):
        pass

    async def prepare(self, progress):
        await asyncio.sleep(0.5)
        assignment = self.record.assignment
        return evolve(assignment, allocation=evolve(assignment.allocation, cache_bytes=self.record.has_run * GIB))

    async def launch(self, spawned, is_waited_for):
        await spawned(Handle(1, 1, ""), Address(port=8001))
        self.woke_from_level2 = False
        await self._transition("start", START_S, self.share)
        if self.fails_to_start:
            raise EngineFailure("broken")
        self._woke()
        return Started(None, Probe(path="", text="the same"))

    async def sleep(self, level):
        self.host.check(self.level is Level.ACTIVE, f"{self.name} was told to sleep while not awake")
        self._leave_gpu("slept", may_keep_requests=self.record.sleep.paused and self.can_pause)
        unproven = level is Level.SLEEP_2 and not self.woke_from_level2
        self.host.check(not (self.requests and unproven), f"{self.name} paused at a level that it has never woken from")
        self.level = level
        self.changes.announce()
        self.pins_ram |= level is Level.SLEEP_1
        await self._transition("sleep", SLEEP_S, self.holds)
        self.holds, self.measured = min(self.share, ASSUMED_RESIDUE), {}
        return Slept({}, self.pinned if level is Level.SLEEP_1 else None)

    def prefetch(self):
        pass

    async def wake(self, level):
        self.host.check(self.level is level, f"{self.name} was woken from {level} while at {self.level}")
        await self._transition("wake", WAKE_S, self.share)
        self.woke_from_level2 |= level is Level.SLEEP_2
        self._woke()

    async def check_health(self):
        if self.exited:
            raise EngineFailure("dead")

    async def check_progress(self):
        await asyncio.sleep(0.1)

    async def terminate(self, failure):
        if failure is None and not self.exited and self.level is not Level.UNLOADED:
            self._leave_gpu("stopped")
            self.level = Level.UNLOADED
            await self._transition("stop", STOP_S, self.holds)
        elif self.holds:
            self.level = Level.UNLOADED
            await asyncio.sleep(STOP_S)
        self._break_requests()
        self.holds, self.pins_ram, self.exited = 0, False, False
        return failure

    def give_up_port(self):
        pass

    async def forget(self):
        pass

    async def relay(self, call, sink):
        if self.exited:
            raise NotDelivered("dead")
        self.host.check(self.level is Level.ACTIVE, f"a request reached {self.name} at {self.level.name}")
        self.host.check(len(self.requests) < self.record.assignment.spec.capacity, f"{self.name} is over capacity")
        self.served_since_waking += 1
        left_s = float(call.body)
        self.requests.add(request := object())
        try:
            while request in self.requests:
                began, runs = self.host.now(), self.level is Level.ACTIVE
                if not await self.changes.next(left_s if runs else None):
                    return Answer(200, b"", b"", time.monotonic())
                left_s -= (self.host.now() - began) * runs
        finally:
            self.requests.discard(request)
        raise UpstreamFailed("crashed")

    def _woke(self):
        self.level, self.awake_at, self.served_since_waking = Level.ACTIVE, self.host.now(), 0
        self.changes.announce()

    def _leave_gpu(self, verb, may_keep_requests=False):
        self.host.check(may_keep_requests or not self.requests, f"{self.name} {verb} with a request in flight")
        spec = self.record.assignment.spec
        self.host.check(not spec.always_on or self.record.leaving, f"always_on {self.name} {verb}")

    def _break_requests(self):
        self.requests.clear()
        self.changes.announce()

    async def _transition(self, what, seconds, holds):
        host = self.host
        self.measuring = what == "start" and not self.record.assignment.allocation.cache_bytes
        overlapping = [other for other in host.moving if set(other.devices) & set(self.devices)]
        spoilt = [other.name for other in overlapping if self.measuring or other.measuring]
        host.check(not spoilt, f"{what} of {self.name} overlaps a transition of {spoilt}, and one measures the GPU")
        opposite = {"sleep": ("start", "wake"), "start": ("sleep",), "wake": ("sleep",)}.get(what, ())
        clashing = [other.name for other in overlapping if other.doing in opposite]
        host.check(not clashing, f"{what} of {self.name} overlaps a move of {clashing}, so vLLM would fail the sleep")
        alone = {at for at in self.devices if host.devices[at].single_process}
        present = [each.name for each in host.engines.values() if each.holds and alone & set(each.devices)]
        host.check(set(present) <= {self.name}, f"{self.name} shares a GPU that admits one process with {present}")
        self.doing = what
        host.history.append((host.now(), what, self.name))
        self.holds = holds
        host.check_memory()
        host.moving.add(self)
        try:
            await asyncio.sleep(seconds)
        finally:
            host.moving.discard(self)


class Ignored:
    def queued(self):
        pass

    def admitted(self, queue_s, wake_s):
        pass


class VirtualHost:
    """Its methods are synchronous: each runs the loop as far as it needs to."""

    pinned_per_weight = 1

    def __init__(self, gpus_gib=(24,), *, sleep=None, loop=None, connect=None, single_process=(), **worker):
        self.loop = loop or VirtualLoop()
        self.devices = {
            at: Device(index=at, total_bytes=size * GIB, single_process=at in single_process)
            for at, size in enumerate(gpus_gib)
        }
        self.ram_bytes = 1 << 60
        self.config = Config(
            node=NodeConfig(id="host"), worker=WorkerConfig(**worker), sleep=SleepConfig(**(sleep or {}))
        )
        self.engines = {}
        self.moving = set()
        self.history = []
        self.violations = []
        self.events = EventFeed()
        self.supervisor = self.do(lambda: Supervisor(self.config, self, self.events, lambda: None, connect, epoch=1e6))
        self.now = self.loop.time

    def do(self, action):
        async def inside():
            return action()

        return self.loop.run_until_complete(inside())

    def advance(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        self.check_views()

    def finish(self, *tasks):
        self.loop.run_until_complete(asyncio.wait(tasks))
        return [task.exception() or task.result() for task in tasks]

    def add(self, alias, gib, gpus=(0,), *, weights_gib=None, spare=None, **fields):
        spec = ModelSpec(alias=alias, fake=True, gpu_id=GpuSet(gpus), memory_gib=gib, **fields)
        allocation = Allocation(devices=tuple(gpus), fraction=gib * GIB / self.devices[gpus[0]].total_bytes)
        facts = ModelFacts(weights_bytes=int((weights_gib or gib / 2) * GIB))
        record = InstanceRecord(
            assignment=Assignment(id=alias, spec=spec, facts=facts, allocation=allocation, spare=spare), created_at=0
        )
        record.wanted = True
        self.engines[alias] = engine = Engine(self, record)
        return self.do(lambda: self.supervisor.add(record, engine))

    def request(self, alias, takes_s=1, *, patience_s=3600, key="", priority=0):
        """A task whose result is how long the request waited."""

        async def ask():
            began = self.now()
            await self.supervisor.infer(alias, Call(CHAT, b"%f" % takes_s, b"", key, priority, patience_s), Ignored())
            return round(self.now() - began - takes_s, 3)

        task = self.loop.create_task(ask())
        self.advance(0)
        return task

    def use(self, *aliases):
        return [self.finish(self.request(alias))[0] for alias in aliases]

    def set_foreign(self, index, gib):
        self.devices[index] = evolve(self.devices[index], foreign_bytes=int(gib * GIB))
        self.do(self.supervisor.scheduler.kick)

    def levels(self):
        return {name: report.level_name for name, report in self.do(self.supervisor.reports).items()}

    def check(self, holds, complaint):
        if not holds:
            self.violations.append(f"at {self.now():.1f} s: {complaint}")

    def check_views(self):
        """What a worker keeps about an instance at rest must be what it would see afresh."""
        supervisor = self.supervisor
        ledger, afresh = supervisor.scheduler.ledger(), Reporter("host", {}, supervisor.scheduler, supervisor.now)
        for name, instance in supervisor.instances.items():
            fresh = occupant_of(instance, footprint_of(instance, self.devices, supervisor.config.sleep))
            if name not in ledger.occupants:
                self.check(instance.phase is Phase.UNLOADED and instance.is_left_alone, f"{name} is overlooked")
            elif supervisor.scheduler.is_at_rest(instance):
                self.check(ledger.occupants[name] == fresh, f"the scheduler's view of {name} is stale")
                reports = (each.on(instance, name, ledger) for each in (supervisor.reporter, afresh))
                kept, made = (evolve(each, busy_share=0, collisions=0, turn_waits_s=0) for each in reports)
                self.check(kept == made, f"the report on {name} is stale")

    def check_memory(self):
        settings = self.config.worker
        for index, device in self.devices.items():
            used = sum(engine.holds for engine in self.engines.values() if index in engine.devices)
            self.check(used <= device.total_bytes - settings.reserve_gib * GIB, f"GPU {index} is overcommitted")
        if settings.sleep_ram_gib is not None:
            pinned = sum(each.pinned for each in self.engines.values() if each.pins_ram)
            self.check(pinned <= settings.sleep_ram_gib * GIB, "host RAM is overcommitted")

    def close(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.run_until_complete(self.supervisor.close())
        self.advance(0)
        self.loop.close()
