"""A well-behaved key beside every kind of greedy client, under ulimit -n 1024 and a cap on memory.

The engines are fake. The greedy clients run in a process of their own, at the lowest CPU priority, and each pauses for
a second after a refusal, as Retry-After asks.
"""

import asyncio
import gzip
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import uvloop

from benchmarks.history import write_usage
from benchmarks.support import harness
from benchmarks.support.harness import TOKEN, progress
from tests.support.pool import Node, Stream, say

MB = 1 << 20
BUDGET_MB = 100
LIMITS = "ulimit -n 1024 -d 1000000"
HEALTHY = {
    "chat": {"fake": True},
    "crowded": {"fake": True, "capacity": 1000},
    "narrow": {"fake": True, "capacity": 1},
    "wordy": {"fake": True, "fake_response": "w" * 100_000},
}
KEYS = {
    "modest": {},
    "streams": {},
    "bodies": {"priority": -5},
    "spent": {"rpm": 1},
    "tokens": {"tpm": 1000},
    "misc": {},
}


class Greedy:
    def __init__(self, url, keys):
        self.outcomes = Counter()
        self._url, self._keys = url, keys

    async def run(self, seconds):
        large = {model: _body(model, padding="x" * 30 * MB) for model in ("narrow", "unknown")}
        packed, gzipped = gzip.compress(large["narrow"], 1), {"Content-Encoding": "gzip"}
        slow_stream = _body("crowded", stream=True, max_tokens=10, fake={"token_ms": 2000})
        clients = [
            (1, "holder", "misc", _body("narrow", stream=True, fake={"hold_after": 1}), {}),
            (1, "refused bodies", "bodies", large["unknown"], {}),
            (1, "refused bodies", "spent", large["unknown"].replace(b"unknown", b"crowded"), {}),
            (40, "large bodies", "bodies", large["narrow"], {"patience_s": 10}),
            (5, "bodies that inflate", "bodies", packed, {"headers": gzipped, "patience_s": 10}),
            (5, "unread large replies", "misc", _body("wordy", n=100, max_tokens=1), {"reads_after_s": 10}),
            (800, "streams", "streams", slow_stream, {}),
            (40, "tokens", "tokens", _body("crowded", max_tokens=2000, fake={"token_ms": 5}), {"patience_s": 3}),
            (1, "crashing prompt", "misc", _body("fragile", prompt="poison"), {}),
        ]
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._session:
            tasks = [self._repeat(*client, **options) for count, *client, options in clients for _ in range(count)]
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*tasks, self._list_usage()), seconds)

    async def _repeat(self, kind, key, data, headers=None, patience_s=None, reads_after_s=0):
        headers = {"Authorization": f"Bearer {self._keys[key]}", "Content-Length": str(len(data)), **(headers or {})}
        while True:
            try:
                async with (
                    asyncio.timeout(patience_s),
                    self._session.post(f"{self._url}/v1/completions", data=_pieces(data), headers=headers) as reply,
                ):
                    await asyncio.sleep(reads_after_s)
                    await reply.read()
                    outcome = str(reply.status)
            except TimeoutError:
                outcome = "hung up"
            except aiohttp.ClientError:
                outcome = "cut off"
            self.outcomes[f"{kind}: {outcome}"] += 1
            await asyncio.sleep(outcome != "200")

    async def _list_usage(self):
        while True:
            async with self._session.get(f"{self._url}/admin/usage", headers={"x-api-key": TOKEN}) as reply:
                async for _ in reply.content.iter_any():
                    pass
                self.outcomes[f"a year's usage: {reply.status}"] += 1
            await asyncio.sleep(10)


def _body(model, prompt="Hi", **fields):
    return json.dumps({"model": model, "prompt": prompt, **fields}).encode()


async def _pieces(data):
    for at in range(0, len(data), MB):
        yield memoryview(data)[at : at + MB]


def be_greedy(url, keys, seconds, results):
    os.nice(19)
    uvloop.run((greedy := Greedy(url, keys)).run(seconds))
    results.send(greedy.outcomes)


async def be_modest(node, key, seconds):
    """Twenty streams a second, every other one on a new connection. Returns their waits in ms, and the failures."""
    waits, failures = {True: [], False: []}, []

    async def ask(session, is_new):
        began, body = time.monotonic(), {"model": "chat", "messages": say("Hi"), "stream": True}
        try:
            response = await session.post(f"{node.url()}/v1/chat/completions", json=body, headers={"x-api-key": key})
            assert response.status == 200, await response.text()
            stream = await Stream(response).read(1)
            waits[is_new].append((time.monotonic() - began) * 1000)
            assert (await stream.rest()).done and not stream.errors
        except (AssertionError, aiohttp.ClientError) as error:
            failures.append(error)

    fresh = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
    async with fresh, asyncio.TaskGroup() as group:
        for number in range(20 * seconds):
            group.create_task(ask(fresh, True) if number % 2 else ask(node.session, False))
            await asyncio.sleep(0.05)
    return waits, failures


async def measure(options, folder, report):
    node = Node(
        folder,
        command=["bash", "-c", f'{LIMITS} && exec "$@"', "-", sys.executable, "-m", "poold"],
        router={"admin_key": TOKEN, "max_queued_mb": BUDGET_MB},
        models=HEALTHY | {"fragile": {"fake": True, "args": ["--fake-crash-on", "poison"]}},
    )
    await write_usage(node)
    try:
        await node.start()
        keys = {name: (await node.post("/admin/keys", {"name": name, **KEYS[name]}))["key"] for name in KEYS}
        pids = {alias: (await node.running(alias))["instances"][0]["pid"] for alias in HEALTHY}
        progress("quiet")
        quiet, _ = await be_modest(node, keys["modest"], options.seconds // 4)
        progress("under pressure")
        context = multiprocessing.get_context("spawn")
        results, theirs = context.Pipe()
        greedy = context.Process(target=be_greedy, args=(node.url(), keys, options.seconds, theirs), daemon=True)
        greedy.start()
        pressed, failures = await be_modest(node, keys["modest"], options.seconds)
        theirs.close()
        outcomes = await asyncio.to_thread(results.recv)
        restarted = [alias for alias in HEALTHY if (await node.instance(alias))["pid"] != pids[alias]]
        peak_mb = harness.resident_mb(node.process.pid, peak=True)
    finally:
        await node.close()

    runs = {
        "quiet": quiet[False] + quiet[True],
        "under pressure": pressed[False] + pressed[True],
        "of these, by a client that keeps its connections": pressed[False],
        "of these, each on a new connection": pressed[True],
    }
    p99 = {name: statistics.quantiles(waits, n=100)[-1] for name, waits in runs.items()}
    medians = {name: statistics.median(waits) for name, waits in runs.items()}
    report.table("The well-behaved key", {"ms to the first token, median": medians, "99th percentile": p99})
    report.table("Greedy clients", {"Requests": dict(sorted(outcomes.items()))}, plot=False)
    for failure in failures[:5]:
        progress(repr(failure))
    report.target(f"Requests that the well-behaved key lost, of {20 * options.seconds}", len(failures), most=0)
    report.target("ms that its 99th percentile rose", p99["under pressure"] - p99["quiet"], most=100)
    report.target("Peak memory in MB", peak_mb, most=2 * BUDGET_MB + 200)
    report.target("Healthy engines that were restarted", len(restarted), most=0)
    report.target("Tracebacks in the log", node.log.count("Traceback"), most=0)


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=1)
    parser.add_argument("--seconds", type=int, default=120)
    return harness.run("pressure", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
