"""A real manager and two real routers with up to 500 simulated workers and 5,000 instances."""

import asyncio
import statistics
import sys
import time
from contextlib import AsyncExitStack

from benchmarks.support import harness
from benchmarks.support.harness import TOKEN, cpu_s, poold, progress, resident_mb
from benchmarks.support.simulated_workers import RACK_SIZE, SimulatedWorker, SimulatedWorkers
from poold.config.schema import ClusterConfig
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.net.client.peers import Network
from poold.util.tasks import cancel
from poold.wire import operations as ops
from poold.wire.routes import RouteQuery
from tests.support.waiting import until

INSTANCES_A_WORKER, REPLICAS, ROUTERS = 10, 2, 2
HEARTBEAT_S = ClusterConfig().heartbeat_interval_s
# Every instance falls asleep or wakes this often.
CHANGE_EVERY_S = 300
# One that fits beside others, one that must take turns with them, and one for four GPUs.
NEWCOMERS = ({"memory_gib": 5}, {"memory_gib": 70}, {"memory_gib": 70, "tensor_parallel_size": 4})

PLACEMENT, SLOWEST_PLACEMENT = "ms for a placement", "ms for the slowest placement"
ROUTE, CPU, MEMORY = "ms for the slowest route change", "Percent of a core", "MB resident"
WRITES, UPDATES = "Store files written by idle heartbeats", "Route changes from idle heartbeats"


async def fill(manager, workers):
    """Each model is tied to a rack, only so that filling is quick."""
    racks = len(workers.all) // RACK_SIZE
    instances = len(workers.all) * INSTANCES_A_WORKER
    for number in range(instances // REPLICAS):
        fields = {"memory_gib": 20 + number % 17, "min_replicas": REPLICAS, "labels": {"rack": str(number % racks)}}
        await manager.call(ops.REGISTER_MODEL, ModelSpec(alias=f"model-{number}", fake=True, **fields))
    await until(lambda: sum(len(worker.instances) for worker in workers.all) == instances, timeout=600)


async def placement_ms(manager, workers, number):
    """From a registration, through the store and a choice among all workers, to the order's arrival."""
    spec = ModelSpec(alias=f"new-{number}", fake=True, **NEWCOMERS[number % len(NEWCOMERS)])
    began = time.monotonic()
    await manager.call(ops.REGISTER_MODEL, spec)
    return (await until(lambda: workers.placed_at.get(spec.alias)) - began) * 1000


async def route_change_ms(routers, worker, number):
    """From an instance's appearing on a worker until every router knows of it."""
    alias = f"stray-{number}"

    async def known_to(router):
        return (await router.get(f"/v1/models/{alias}")).status == 200

    began = time.monotonic()
    worker.start(Assignment(id=alias, spec=ModelSpec(alias=alias, fake=True)))
    await worker.beat()
    for router in routers:
        await until(lambda router=router: known_to(router), every=0.005)
    return (time.monotonic() - began) * 1000


async def effects_of_idle_heartbeats(node, manager, workers):
    async def state():
        await asyncio.sleep(3)
        files = {(path.name, path.stat().st_mtime_ns) for path in node.state_dir.glob("poold.db*")}
        assert files
        return files, (await manager.call(ops.WATCH_ROUTES, RouteQuery())).version

    files_before, version_before = await state()
    for worker in workers.all:
        await worker.beat()
    files, version = await state()
    return {WRITES: len(files - files_before), UPDATES: version - version_before}


async def figures_for(count, folder, repeats):
    async with AsyncExitStack() as stack:
        node = await stack.enter_async_context(poold(folder, f"manager-{count}", role="manager", measured=True))
        cluster = {"managers": [node.url("manager")]}
        routers = [
            await stack.enter_async_context(
                poold(folder, f"router-{count}-{number}", role="router", measured=False, cluster=cluster)
            )
            for number in range(ROUTERS)
        ]
        network = Network(TOKEN, None)
        stack.push_async_callback(network.close)
        manager, pid = network.managers(cluster["managers"]), node.process.pid
        workers = await stack.enter_async_context(SimulatedWorkers(count, manager))
        beating = asyncio.create_task(workers.in_turn(lambda _: None, HEARTBEAT_S))
        progress(f"filling {count} workers")
        stack.push_async_callback(cancel, beating)
        await fill(manager, workers)
        progress("measuring")
        figures = await effects_of_idle_heartbeats(node, manager, workers)
        await cancel(beating)

        life = (
            (SimulatedWorker.serve_requests, HEARTBEAT_S),
            (SimulatedWorker.sleep_or_wake_one, CHANGE_EVERY_S / INSTANCES_A_WORKER),
        )
        living = [asyncio.create_task(workers.in_turn(*each)) for each in life]
        before_s = cpu_s(pid)
        await asyncio.sleep(HEARTBEAT_S)
        figures[CPU] = (cpu_s(pid) - before_s) / HEARTBEAT_S * 100
        placements, changes = [], []
        for number in range(repeats):
            placements.append(await placement_ms(manager, workers, number))
            changes.append(await route_change_ms(routers, workers.all[number % count], number))
            await asyncio.sleep(0.3)
        for task in living:
            assert not task.done(), task.exception()
            await cancel(task)
        timings = {PLACEMENT: statistics.median(placements), SLOWEST_PLACEMENT: max(placements), ROUTE: max(changes)}
        return timings | figures | {MEMORY: resident_mb(pid)}


async def measure(options, folder, report):
    sizes = (options.workers // 10, options.workers)
    small, large = [await figures_for(count, folder, options.repeats) for count in sizes]
    names = [f"{count} workers, {count * INSTANCES_A_WORKER:,} instances" for count in sizes]
    shown = (PLACEMENT, SLOWEST_PLACEMENT, ROUTE, CPU, MEMORY)
    report.table("The manager", {key: dict(zip(names, (small[key], large[key]), strict=True)) for key in shown})
    for key, most in ((PLACEMENT, 50), (ROUTE, 1000), (CPU, 50), (WRITES, 0), (UPDATES, 0)):
        report.target(key, large[key], most=most)
    for key in (PLACEMENT, CPU):
        report.target(f"{key}, times that of a tenth of the size", large[key] / small[key], most=12)


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=30)
    parser.add_argument("--workers", type=int, default=500, choices=range(100, 1001, 100), metavar="100..1000")
    return harness.run("control", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
