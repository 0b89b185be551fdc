"""Replays a scenario through real daemons and fake engines, to check the simulator against them."""

import asyncio
import statistics
import tempfile
import time
from collections import Counter

from attrs import asdict

from poold.simulation.outcome import REFUSED, Goal, Outcome, Run
from poold.simulation.pool import simulate
from poold.simulation.scenario import Scenario
from tests.support.pool import Nodes
from tests.support.waiting import until


async def replay(scenario: Scenario, gpus: int) -> Run:
    """A router and manager, and one worker. A wait is what the client measures, less the engine's own time."""
    timings = scenario.timings
    flags = [f"--fake-start-s={timings.start_s}", f"--fake-sleep-s={timings.sleep_s}"]
    flags += [f"--fake-wake-s={timings.wake1_s}", f"--fake-reload-s={timings.wake2_s - timings.wake1_s}"]
    with tempfile.TemporaryDirectory() as folder:
        nodes = Nodes(folder)
        try:
            head, worker = await nodes.cluster(
                1,
                engine_ports=8 * gpus + 8,
                sleep=asdict(scenario.config.sleep),
                worker={"simulated_gpus": [scenario.gpu_gib] * gpus, "sleep_ram_gib": 1e6},
            )
            for spec in scenario.models.values():
                fields = {"gpu_memory_utilization": spec.gpu_memory_utilization, "max_replicas": spec.max_replicas}
                await head.register(spec.alias, wait=False, args=flags, fake_delay_ms=timings.request_s * 1e3, **fields)

            async def warm():
                return all(model["status"] == "RUNNING" for model in (await head.get("/admin/models"))["models"])

            await until(warm, 60 + len(scenario.models) * (timings.start_s + timings.sleep_s), every=0.5)
            began = time.time()

            async def ask(arrival):
                await asyncio.sleep(began + arrival.at - time.time())
                sent = time.monotonic()
                reply = await head.chat(arrival.model, max_tokens=1)
                return max(time.monotonic() - sent - timings.request_s, 0) if reply.status == 200 else REFUSED

            waits = await asyncio.gather(*map(ask, scenario.arrivals))
            assert not worker.violations(), worker.violations()
            starts, wakes = [
                [event["time"] - event["duration_s"] - began for event in await head.events(kind)]
                for kind in ("started", "woke")
            ]
            return Run(waits, starts, wakes)
        finally:
            for node in nodes.all:
                await node.close()


async def compare(scenario: Scenario, gpus: int, speed: float) -> dict:
    """Both run the same scenario, which is `speed` times quicker than life. The figures are scaled back."""
    runs = {"real": await replay(scenario, gpus)}
    runs["simulated"] = await asyncio.to_thread(simulate, scenario, gpus)
    figures = {"gpus": gpus, "models": len(scenario.models), "requests": len(scenario.arrivals)}
    for name, run in runs.items():
        run.waits = [wait * speed for wait in run.waits]
        outcome = asdict(Outcome.of(gpus, scenario.arrivals, run, Goal()))
        kept = ("on_time_percent", "p95_s", "goal_percentile_s", "refused", "cold_starts", "wakes")
        figures[name] = {"mean_s": statistics.fmean(run.waits)} | {key: outcome[key] for key in kept}
    close = Counter(
        abs(real - simulated) <= 1 for real, simulated in zip(*(run.waits for run in runs.values()), strict=True)
    )
    return figures | {"same_wait_within_1_s_percent": 100 * close[True] / close.total()}
