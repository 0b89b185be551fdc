"""What a token costs, and how late it is, when hundreds of fast streams pass one core of poold or of vllm-router.

wrk holds the streams. Beside them, short requests keep arriving whose tokens hold the time at which they were written.
"""

import asyncio
import re
import statistics
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import aiohttp

from benchmarks.relay import ONE, ROUND_ROBIN, Load
from benchmarks.support import harness, proxies
from benchmarks.support.harness import median_ratio, progress
from benchmarks.support.proxies import CHAT, chat, pace

TOKENS_PER_S = 200
CPU, RATE = "µs of CPU for a token", "Tokens a second"
LATE, FIRST = "ms that a token is late, 99th percentile", "ms to a first token, 99th percentile"
SUSTAINED = 0.9
PROBE_EVERY_S = 0.025
PROBE_TOKENS = 20
# wrk opens all its streams at once, which is no steady load.
SETTLE_S = 1
_STAMP = re.compile(rb'"@(\d+\.\d+)"')


async def probe(session, proxy, seed):
    """The seconds to the first token, and those by which each token is late."""
    body, began = chat(1000, seed, stream=True, max_tokens=PROBE_TOKENS), time.monotonic()
    first_s, late_s = None, []
    async with session.post(proxy.url + CHAT, json=body, headers={"Authorization": f"Bearer {proxy.key}"}) as reply:
        async for line in reply.content:
            if stamp := _STAMP.search(line):
                first_s = first_s or time.monotonic() - began
                late_s.append(time.monotonic() - float(stamp[1]))
    if len(late_s) != PROBE_TOKENS:
        sys.exit(f"{proxy.url} answered {reply.status}, with {len(late_s)} of {PROBE_TOKENS} tokens.")
    return first_s, late_s


async def figures_of(load, session, proxy, streams, seconds):
    loading, probes = asyncio.create_task(load.streams(proxy, streams, seconds)), []
    await asyncio.sleep(SETTLE_S)
    for seed in range(int((seconds - 1.5 * SETTLE_S) / PROBE_EVERY_S)):
        if not loading.done():
            probes.append(asyncio.create_task(probe(session, proxy, seed)))
            await asyncio.sleep(PROBE_EVERY_S)
    (token_us, rate), (first_s, late_s) = await loading, zip(*await asyncio.gather(*probes), strict=True)
    return {CPU: token_us, RATE: rate, LATE: _p99_ms([s for each in late_s for s in each]), FIRST: _p99_ms(first_s)}


def _p99_ms(seconds):
    return statistics.quantiles(seconds, n=100, method="inclusive")[-1] * 1000


async def measure(options, folder, report):
    runs = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        one = await stack.enter_async_context(proxies.one_host(folder))
        peer = proxies.rust_router("vllm-router", "round_robin", folder, session, one.engines)
        contenders, load = {ONE: one, ROUND_ROBIN: await stack.enter_async_context(peer)}, Load(folder, session, 0)
        await pace(session, one.engines, step_s=1 / TOKENS_PER_S, tokens=10**6)
        for repeat in range(options.repeats):
            progress(f"repeat {repeat + 1} of {options.repeats}")
            for streams in options.streams:
                for name, proxy in list(contenders.items())[:: -1 if repeat % 2 else 1]:
                    for figure, value in (await figures_of(load, session, proxy, streams, options.seconds)).items():
                        runs[figure][streams, name].append(value)

    median = {figure: {row: statistics.median(each) for row, each in rows.items()} for figure, rows in runs.items()}
    columns = {figure: {f"{n}, {name}": each for (n, name), each in rows.items()} for figure, rows in median.items()}
    report.table("Streams and proxy", columns)
    most = max(options.streams)
    ratio = median_ratio(runs[CPU][most, ONE], runs[CPU][most, ROUND_ROBIN])
    report.target(f"{CPU} with {most} streams, times {ROUND_ROBIN}", ratio, most=0.6)
    lowest_rate = {n: min(median[RATE][n, name] for name in contenders) for n in options.streams}
    both = max((n for n, rate in lowest_rate.items() if rate >= SUSTAINED * n * TOKENS_PER_S), default=0)
    report.target("The most streams that both sustain", both, least=min(options.streams))
    for figure in (LATE, FIRST) if both else ():
        report.target(
            f"{figure}, more than there", median[figure][both, ONE] - median[figure][both, ROUND_ROBIN], most=50
        )


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=3)
    parser.add_argument("--streams", type=int, nargs="+", default=[10, 100, 200, 300, 400, 500])
    parser.add_argument("--seconds", type=int, default=10, help="of load for each figure")
    return harness.run("features.full_host", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
