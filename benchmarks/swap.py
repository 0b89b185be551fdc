"""What poold adds to an engine's own sleep and wake calls when two models swap on one GPU.

Two fake engines share a simulated GPU that holds one of them. A round times a request through poold for the one
that sleeps. It then times the same calls made to the engines directly: sleep the one, wake the other, ask it.

It also measures poold's CPU for a swap beside many unloaded instances, in one daemon and with the worker in another.
"""

import asyncio
import statistics
import sys
import time

from benchmarks.support import harness
from tests.support.pool import Nodes, say
from tests.support.simulated.unloaded import add_unloaded

ENGINE_ARGS = ["--fake-sleep-s=0.2", "--fake-wake-s=0.1", "--fake-reload-s=0.1"]
UNLOADED = (0, 40, 400)
WAKE_CALLS = {
    1: [("/wake_up", None)],
    2: [
        ("/wake_up?tags=weights", None),
        ("/collective_rpc", {"method": "reload_weights"}),
        ("/wake_up?tags=kv_cache", None),
        ("/reset_prefix_cache", None),
    ],
}


async def timed(work):
    began = time.perf_counter()
    await work
    return (time.perf_counter() - began) * 1000


async def swap(nodes, level, rounds):
    # With no RAM for level 1, every victim goes to level 2.
    node = await nodes(worker={"simulated_gpus": [24]} | ({"sleep_ram_gib": 0} if level == 2 else {}))
    ports = {alias: (await node.register(alias, memory_gib=20, args=ENGINE_ARGS))["vllm_port"] for alias in "ab"}

    def question(alias):
        return {"model": alias, "messages": say("Hi"), "max_tokens": 1}

    async def through_poold(alias):
        reply = await node.post("/v1/chat/completions", question(alias))
        assert reply.status == 200, reply

    async def directly(awake, asleep):
        waking = [*WAKE_CALLS[level], ("/v1/chat/completions", question(asleep))]
        for alias, (path, body) in [(awake, (f"/sleep?level={level}", None)), *((asleep, call) for call in waking)]:
            async with node.direct("POST", ports[alias], path, json=body) as reply:
                reply.raise_for_status()
                await reply.read()

    pooled, direct = [], []
    for _ in range(rounds):
        # Two swaps each way, so that the engines end up as poold believes them to be.
        pooled += [await timed(through_poold(alias)) for alias in "ab"]
        direct += [await timed(directly(*pair)) for pair in ("ba", "ab")]
    own_ms = statistics.median(direct)
    return own_ms, statistics.median(pooled) - own_ms, max(pooled) - own_ms


async def cpu_of_a_swap(nodes, rounds, *, apart):
    """In ms, by the number of unloaded instances: the median, less what the daemons use when idle for as long.

    The median leaves out what they do once or twice a minute, however often models swap.
    """
    tables = {"worker": {"simulated_gpus": [24], "engine_sockets": True}, "sleep": {"min_awake_s": 0}}
    daemons = await nodes.cluster(1, **tables) if apart else [await nodes(**tables)]
    head, pids, figures = daemons[0], [each.daemon_pid() for each in daemons], {}
    for alias in "ab":
        await head.register(alias, memory_gib=20, args=ENGINE_ARGS)

    async def back_and_forth():
        for alias in "ab":
            assert (await head.chat(alias)).text

    async def cpu_ms(work):
        before = harness.cpu_s(*pids)
        await work
        return (harness.cpu_s(*pids) - before) * 1000

    for count in UNLOADED:
        await add_unloaded(daemons[-1], count)
        await back_and_forth()
        took_s = await timed(back_and_forth()) / 1000
        busy = statistics.median([await cpu_ms(back_and_forth()) for _ in range(rounds)])
        idle = statistics.median([await cpu_ms(asyncio.sleep(took_s)) for _ in range(rounds)])
        figures[str(count)] = (busy - idle) / 2
    return figures


async def measure(options, folder, report):
    nodes = Nodes(folder)
    try:
        rows = {f"Level {level}": await swap(nodes, level, options.repeats) for level in WAKE_CALLS}
        costs = {
            "ms of CPU for a swap, in one daemon": await cpu_of_a_swap(nodes, options.repeats, apart=False),
            "In two daemons": await cpu_of_a_swap(nodes, options.repeats, apart=True),
        }
    finally:
        for node in nodes.all:
            await node.close()
    titles = ("The engines' own calls, ms", "poold adds, median ms", "poold adds, at worst ms")
    report.table("Swap", {title: {row: rows[row][at] for row in rows} for at, title in enumerate(titles)})
    for row, (_, added_ms, _) in rows.items():
        report.target(f"{row}: ms that poold adds", added_ms, most=50)
    report.table("Unloaded instances", costs)
    for title, cost in costs.items():
        report.target(f"{title}: with 400, times that with none", cost["400"] / cost["0"], most=1.5)


def main(argv=None):
    return harness.run("swap", measure, harness.parser_for(__doc__, repeats=10).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
