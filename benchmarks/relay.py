"""What relaying costs in poold, nginx, vllm-router and smg.

Each proxy has one core, the same cheap backends, and wrk as its load. They take turns within each repeat.
"""

import asyncio
import json
import statistics
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import pairwise
from pathlib import Path

import aiohttp

from benchmarks.support import backend, harness, proxies
from benchmarks.support.harness import cpu_s, median_ratio, pinned, progress
from benchmarks.support.proxies import CHAT, Proxy, chat, pace
from tests.support.waiting import until

ONE, TWO = "poold", "poold, through a second host"
ROUND_ROBIN, CACHE_AWARE = "vllm-router, round_robin", "vllm-router, cache_aware"
REQUEST, LONE, TOKEN = "µs of CPU for a request", "µs for a lone request", "µs of CPU for a streamed token"
PROMPT_SIZES = {"1 KB": 1000, "10 KB": 10_000, "100 KB": 100_000, "1 MB": 1_000_000}
CONNECTIONS = 32
STREAMS = 64


class Load:
    def __init__(self, folder, session, seconds):
        self._folder = folder
        self._session = session
        self._seconds = seconds

    async def request_us(self, proxy, size=1000):
        counts, spent_s = await self._wrk(proxy, self._bodies(size), CONNECTIONS, self._seconds)
        return spent_s / counts["requests"] * 1e6

    async def lone_us(self, proxy):
        counts, _ = await self._wrk(proxy, self._bodies(1000), 1, 1)
        return counts["median_us"]

    async def token_us(self, proxy):
        return (await self.streams(proxy, STREAMS, 2 * self._seconds))[0]

    async def streams(self, proxy, count, seconds):
        """The µs of CPU for a token, and the tokens a second that have reached the clients."""

        async def sent_once_quiet():
            sent, streams = await pace(self._session, proxy.engines)
            return not streams and [sent]

        (before,) = await until(sent_once_quiet)
        counts, spent_s = await self._wrk(proxy, self._bodies(1000, stream=True), count, seconds)
        sent = (await pace(self._session, proxy.engines))[0] - before
        # A proxy that has fallen behind leaves tokens in the kernel's buffers, which have cost it nothing.
        tokens = min(sent, counts["bytes"] / backend.EVENT_BYTES)
        return spent_s / tokens * 1e6, tokens / seconds

    def _bodies(self, size, **fields):
        path = self._folder / "-".join(["bodies", str(size), *fields])
        if not path.exists():
            count = min(1000, 20_000_000 // size)
            path.write_text("\n".join(json.dumps(chat(size, seed, **fields)) for seed in range(count)))
        return path

    async def _wrk(self, proxy, bodies, connections, seconds):
        command = [proxies.find("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"]
        command += ["-H", f"Authorization: Bearer {proxy.key}", "-H", "Content-Type: application/json"]
        command += ["-s", Path(proxies.__file__).with_name("load.lua"), proxy.url + CHAT, "--", bodies]
        before_s = cpu_s(*proxy.pids)
        wrk = await asyncio.create_subprocess_exec(*pinned(command, measured=False), stdout=asyncio.subprocess.PIPE)
        output, _ = await wrk.communicate()
        counts = json.loads(output.splitlines()[-1])
        if counts["errors"] or not counts["bytes"]:
            sys.exit(f"Requests to {proxy.url} failed:\n{output.decode()}")
        return counts, cpu_s(*proxy.pids) - before_s


async def start_all(stack, folder, session):
    one = await stack.enter_async_context(proxies.one_host(folder))
    where = (folder, session, one.engines)
    others = {
        TWO: proxies.two_hosts(folder),
        ROUND_ROBIN: proxies.rust_router("vllm-router", "round_robin", *where),
        CACHE_AWARE: proxies.rust_router("vllm-router", "cache_aware", *where),
        "smg, cache_aware": proxies.rust_router("smg", "cache_aware", *where),
        "nginx": proxies.nginx(*where),
    }
    return {ONE: one} | {name: await stack.enter_async_context(each) for name, each in others.items()}


async def measure(options, folder, report):
    runs = defaultdict(lambda: defaultdict(list))
    by_size = defaultdict(list)
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        contenders = await start_all(stack, folder, session)
        one, load = contenders[ONE], Load(folder, session, options.seconds)
        for proxy in contenders.values():
            await load.lone_us(proxy)
        for repeat in range(options.repeats):
            progress(f"repeat {repeat + 1} of {options.repeats}")
            for figure, take in ((REQUEST, load.request_us), (LONE, load.lone_us), (TOKEN, load.token_us)):
                for name, proxy in list(contenders.items())[:: -1 if repeat % 2 else 1]:
                    runs[figure][name].append(await take(proxy))
            for label, size in PROMPT_SIZES.items():
                by_size[label].append(runs[REQUEST][ONE][-1] if size == 1000 else await load.request_us(one, size))
        direct_us = await load.lone_us(Proxy(one.engines[0], (), ()))

    medians = {figure: _medians(by_name) for figure, by_name in runs.items()}
    medians[LONE]["no proxy"] = direct_us
    report.table("Proxy", {figure: medians[figure] for figure in (LONE, REQUEST, TOKEN)})
    report.table("Prompt", {"µs of poold's CPU for a request": _medians(by_size)})
    for figure, peer, most in ((REQUEST, ROUND_ROBIN, 1.5), (LONE, CACHE_AWARE, 1), (TOKEN, ROUND_ROBIN, 1)):
        report.target(f"{figure}, times {peer}", median_ratio(runs[figure][ONE], runs[figure][peer]), most=most)
    for figure, by_name in runs.items():
        report.target(f"{figure} through a second host, times one", median_ratio(by_name[TWO], by_name[ONE]), most=2)
    growth = max(median_ratio(larger, smaller) for smaller, larger in pairwise(by_size.values()))
    report.target("CPU for a prompt ten times as long, at the steepest", growth, most=10)


def _medians(runs):
    return {name: statistics.median(figures) for name, figures in runs.items()}


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=5)
    parser.add_argument("--seconds", type=int, default=2, help="of load for each figure")
    return harness.run("relay", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
