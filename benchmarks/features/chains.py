"""What stored responses cost: the time that poold adds to a late turn of a chain, and the CPU for a stream.

The engine costs next to nothing. With --before, another checkout of poold relays the same streams.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp

from benchmarks.support import backend, harness, proxies
from benchmarks.support.harness import cpu_s, median_ratio, progress

PATH = "/v1/responses"
TURN, TURN_BYTES, SAMPLES = 200, 1000, 21
STREAMS, TOKENS = 32, 500
STORED, UNSTORED, BEFORE = "poold, stored", "poold, store: false", "before"


async def post(session, url, key, **body):
    """The reply, and the milliseconds that it took."""
    data, began = json.dumps({"model": backend.MODEL, **body}).encode(), time.perf_counter()
    async with session.post(url + PATH, data=data, headers={"Authorization": f"Bearer {key}"}) as reply:
        reply.raise_for_status()
        return await reply.read(), (time.perf_counter() - began) * 1000


async def added_ms(session, proxy):
    """The late turn through poold, less the same whole conversation sent straight to the engine. Also its CPU."""
    items, parent = [], None
    for number in range(TURN):
        items.append({"role": "user", "content": random.Random(number).randbytes(TURN_BYTES // 2).hex()})
        asked = {"input": items[-1:], "previous_response_id": parent}
        if number < TURN - 1:
            response = json.loads((await post(session, proxy.url, proxy.key, **asked))[0])
            items, parent = items + response["output"], response["id"]
    added, before_s = [], cpu_s(*proxy.pids)
    for _ in range(SAMPLES):
        reply, through_ms = await post(session, proxy.url, proxy.key, **asked)
        _, direct_ms = await post(session, proxy.engines[0], "", input=items)
        response = json.loads(reply)
        if not response["store"] or response["usage"]["input_tokens"] < TURN * TURN_BYTES / 4:
            sys.exit("The turn was not stored, or the engine did not get its history.")
        added.append(through_ms - direct_ms)
    return statistics.median(added), (cpu_s(*proxy.pids) - before_s) / SAMPLES * 1000


async def stream_us(session, proxy, **fields):
    """For each token, with all that the request costs."""
    before_s, asked = cpu_s(*proxy.pids), {"input": "x" * TURN_BYTES, "stream": True, **fields}
    replies = await asyncio.gather(*(post(session, proxy.url, proxy.key, **asked) for _ in range(STREAMS)))
    if any(reply.count(b"event: response.output_text.delta") != TOKENS for reply, _ in replies):
        sys.exit("A stream was not whole.")
    return (cpu_s(*proxy.pids) - before_s) / (STREAMS * TOKENS) * 1e6


async def measure(options, folder, report):
    runs = defaultdict(list)
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        one, two = [await stack.enter_async_context(each(folder)) for each in (proxies.one_host, proxies.two_hosts)]
        turns = {"poold": await added_ms(session, one), "poold, through a second host": await added_ms(session, two)}
        contenders = {STORED: (one, {}), UNSTORED: (one, {"store": False})}
        if options.before:
            env = {"PYTHONPATH": str(options.before.resolve()), "PYTHONSAFEPATH": "1"}
            contenders[BEFORE] = await stack.enter_async_context(proxies.one_host(folder, "before", env=env)), {}
        for proxy, _ in contenders.values():
            await proxies.pace(session, proxy.engines, tokens=TOKENS)
        for repeat in range(options.repeats):
            progress(f"repeat {repeat + 1} of {options.repeats}")
            for name, (proxy, fields) in list(contenders.items())[:: -1 if repeat % 2 else 1]:
                runs[name].append(await stream_us(session, proxy, **fields))

    medians, spent = ({name: figures[at] for name, figures in turns.items()} for at in range(2))
    report.table(f"Turn {TURN}", {"ms added": medians, "ms of CPU": spent}, plot=False)
    costs = {name: statistics.median(figures) for name, figures in runs.items()}
    report.table(f"Streams of {TOKENS} tokens", {"µs of CPU for a token": costs}, plot=False)
    report.target(f"ms added to turn {TURN}", max(medians.values()), most=20)
    for name in sorted(runs.keys() - {STORED}):
        report.target(f"CPU for a stored stream, times {name}", median_ratio(runs[STORED], runs[name]), most=1.1)


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=11)
    parser.add_argument("--before", type=Path, metavar="FOLDER", help="a checkout of an earlier poold")
    return harness.run("features.chains", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
