"""Workers that speak the real protocol over HTTP, each on its own port, and run no engines."""

import asyncio
import random
import socket
import time

from aiohttp import web
from attrs import evolve

from poold.domain import codec
from poold.domain.gpus import Device
from poold.domain.models.level import Level
from poold.models.host import HostReport
from poold.models.instance import InstanceReport, Status
from poold.net.server.api import json_reply
from poold.util.units import GIB
from poold.wire import operations as ops
from poold.wire.daemons import Orders

GPUS, GPU_BYTES = 8, 80 * GIB
RACK_SIZE = 10


class SimulatedWorker:
    def __init__(self, number, manager):
        self.id = f"worker-{number}"
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        self.instances = {}
        self._manager = manager
        self._sequence = 0
        self._host = HostReport(
            worker_id=self.id,
            worker_url=f"http://127.0.0.1:{self.port}",
            gpu_info=tuple(Device(index=index, name="simulated", total_bytes=GPU_BYTES) for index in range(GPUS)),
            labels={"rack": str(number // RACK_SIZE)},
            run="1",
        )

    def report(self):
        self._sequence += 1
        return evolve(self._host, instances=dict(self.instances), sequence=self._sequence)

    async def join(self):
        await self._manager.call(ops.REGISTER_WORKER, self.report())

    async def beat(self):
        await self._manager.call(ops.HEARTBEAT, self.report())

    def start(self, assignment):
        instance = InstanceReport.expected(assignment, self.id)
        self.instances[instance.id] = evolve(instance, status=Status.RUNNING, pid=1, created_at=time.time())
        self._set_level(instance.id, Level.ACTIVE)

    def serve_requests(self):
        """Move the figures that every request moves."""
        for key, each in self.instances.items():
            if each.awake:
                figures = {"busy_share": round(random.random(), 3), "inflight_requests": random.randrange(8)}
                self.instances[key] = evolve(each, last_used=time.time(), ttft_last=random.random(), **figures)

    def sleep_or_wake_one(self):
        instance = random.choice(list(self.instances.values()))
        self._set_level(instance.id, Level.SLEEP_1 if instance.awake else Level.ACTIVE)

    def _set_level(self, key, level):
        instance = self.instances[key]
        held = int(instance.allocation.fraction * GPU_BYTES) if level is Level.ACTIVE else GIB
        changes = {"sleep_level": level, "level_name": level.name, "held_bytes": held, "inflight_requests": 0}
        self.instances[key] = evolve(instance, **changes)


class SimulatedWorkers:
    def __init__(self, count, manager):
        self.all = [SimulatedWorker(number, manager) for number in range(count)]
        self.placed_at = {}
        """By model: when the order for its first instance arrived."""
        self._by_port = {worker.port: worker for worker in self.all}
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None))

    async def __aenter__(self):
        await self._runner.setup()
        for worker in self.all:
            await web.SockSite(self._runner, worker.socket).start()
            await worker.join()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def in_turn(self, act, each_within_s):
        """For ever: act on each worker, evenly spread, and have it report."""
        began = time.monotonic()
        for turn in range(1 << 62):
            await asyncio.sleep(began + turn * each_within_s / len(self.all) - time.monotonic())
            worker = self.all[turn % len(self.all)]
            act(worker)
            await worker.beat()

    async def _handle(self, request):
        worker = self._by_port[request.get_extra_info("sockname")[1]]
        if request.path == ops.GIVE_ORDERS.path:
            orders = codec.from_json(await request.read(), Orders)
            for key in orders.stop:
                worker.instances.pop(key, None)
            for assignment in orders.assign:
                self.placed_at.setdefault(assignment.spec.alias, time.monotonic())
                worker.start(assignment)
        return json_reply(worker.report())
