"""Replays a scenario through real daemons and fake engines, to check the simulator against them."""

import asyncio
import statistics
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager

from attrs import asdict, evolve

from poold.simulation.outcome import REFUSED, Goal, Run, RunSummary
from poold.simulation.pool import simulate
from tests.support.pool import Nodes
from tests.support.waiting import until


@asynccontextmanager
async def warm_pool(scenario, gpus, speed):
    """A router and manager, and one worker, on which every time is `speed` times shorter."""
    seconds = {name: value / speed for name, value in asdict(scenario.timings).items()}
    steps = {
        "start": seconds["start_s"],
        "sleep": seconds["sleep_s"],
        "wake": seconds["wake1_s"],
        "reload": seconds["wake2_s"] - seconds["wake1_s"],
    }
    with tempfile.TemporaryDirectory() as folder:
        nodes = Nodes(folder)
        try:
            head, worker = await nodes.cluster(
                1,
                engine_ports=8 * gpus + 8,
                sleep={name: value / speed for name, value in asdict(scenario.config.sleep).items() if value},
                worker={"simulated_gpus": [scenario.gpu_gib] * gpus, "sleep_ram_gib": scenario.sleep_ram_gib},
            )
            for spec in scenario.models.values():
                await head.register(
                    spec.alias,
                    wait=False,
                    gpu_memory_utilization=spec.gpu_memory_utilization,
                    max_replicas=spec.max_replicas,
                    args=[f"--fake-{step}-s={value}" for step, value in steps.items()],
                    fake_delay_ms=seconds["request_s"] * 1000,
                )

            async def warm():
                return all(model["status"] == "RUNNING" for model in (await head.get("/admin/models"))["models"])

            await until(warm, 60 + len(scenario.models) * (steps["start"] + steps["sleep"]), every=0.5)
            yield head
            assert not worker.violations(), worker.violations()
        finally:
            for node in nodes.all:
                await node.close()


async def replay(scenario, gpus, speed):
    """The run, and the times that its steps really took, both scaled back to life.

    A wait is what the client measures, less the time that the engine was told to take.
    """
    async with warm_pool(scenario, gpus, speed) as head:
        began = time.time()

        async def ask(arrival):
            await asyncio.sleep(began + arrival.at / speed - time.time())
            sent = time.monotonic()
            if (await head.chat(arrival.model, max_tokens=1)).status != 200:
                return REFUSED
            return max((time.monotonic() - sent) * speed - scenario.timings.request_s, 0)

        waits = await asyncio.gather(*map(ask, scenario.arrivals))
        starts, wakes = await head.events("started"), await head.events("woke")
        sleeps = [event for event in await head.events("slept", "evicted") if event["level"]]
        spares = [event["model"] for event in await head.events("placed") if ": a spare" in event["message"]]

    def moments(events):
        return [(event["time"] - event["duration_s"] - began) * speed for event in events]

    def mean_s(events):
        return round(statistics.fmean(event["duration_s"] for event in events) * speed, 2)

    timings = evolve(scenario.timings, start_s=mean_s(starts), sleep_s=mean_s(sleeps), wake1_s=mean_s(wakes))
    return Run(waits, moments(starts), moments(wakes), spares=spares), timings


async def compare(scenario, gpus, speed):
    """The simulator is given the steps' real times, since even a fake engine takes longer than it is told to.

    A fake engine has no weights to prefetch.
    """
    real, timings = await replay(scenario, gpus, speed)
    simulated = await asyncio.to_thread(simulate, evolve(scenario, timings=timings, prefetches=False), gpus)

    def figures(run):
        outcome = asdict(RunSummary.of(gpus, scenario.arrivals, run, Goal()))
        kept = ("on_time_percent", "median_s", "p95_s", "refused", "cold_starts", "wakes")
        spares = {"spares": dict(sorted(Counter(run.spares).items()))}
        return {"mean_s": statistics.fmean(run.waits)} | {key: outcome[key] for key in kept} | spares

    close = sum(abs(one - other) <= 1 for one, other in zip(real.waits, simulated.waits, strict=True))
    return {
        "gpus": gpus,
        "models": len(scenario.models),
        "requests": len(scenario.arrivals),
        "timings": asdict(timings),
        "real": figures(real),
        "simulated": figures(simulated),
        "same_spares": (Counter(real.spares) & Counter(simulated.spares)).total(),
        "same_wait_within_1_s_percent": 100 * close / len(scenario.arrivals),
    }
