"""How often prompts hit the engines' prefix caches behind poold, round robin and vllm-router.

    python -m benchmarks.affinity TRACE.jsonl[.gz] --vllm-router PATH

The trace has the format of Mooncake's (github.com/kvcache-ai/Mooncake, Apache-2.0): equal `hash_ids` are equal
blocks of 512 tokens. All contenders use the same four fake replicas, whose caches are emptied before each run.
"""

import argparse
import asyncio
import gzip
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from tests.support.pool import Node
from tests.support.programs import TOOLS
from tests.support.waiting import free_ports, until

MODEL = "bench"
REPLICAS = 4
# Lengths are scaled down, so that two cores can play four engines.
WORDS_A_BLOCK = 32
TRACE_TOKENS_A_TOKEN = 50
TOKEN_MS = 25
LEAST_GAIN = 1.5
MOST_LOAD = 1.3
COUNTERS = ("prefix_cache_hits_total", "prefix_cache_queries_total")
RESULTS = Path(__file__).with_name("results") / "affinity.json"


def read_trace(path, limit):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        return [json.loads(line) for line in lines if line.strip()][:limit]


def requests_of(trace, run):
    """Each run has its own words, so that no router gains from remembering an earlier one."""
    blocks = {}
    for entry in trace:
        for block in set(entry["hash_ids"]) - blocks.keys():
            blocks[block] = " " + random.Random(f"{run} {block}").randbytes(3 * WORDS_A_BLOCK).hex(" ", 3)
    return [
        {
            "model": MODEL,
            "prompt": "".join(blocks[block] for block in entry["hash_ids"]),
            "max_tokens": entry["output_length"] // TRACE_TOKENS_A_TOKEN + 1,
        }
        for entry in trace
    ]


async def replay(session, urls, requests, concurrency):
    """In the trace's order. Several URLs get the requests in turn."""
    pending = enumerate(requests)

    async def client():
        for number, body in pending:
            async with session.post(urls[number % len(urls)] + "/v1/completions", json=body) as reply:
                reply.raise_for_status()
                await reply.read()

    await asyncio.gather(*(client() for _ in range(concurrency)))


async def totals(session, engine):
    """An engine's cached tokens, prompt tokens and requests so far."""
    async with session.get(engine + "/metrics") as metrics, session.get(engine + "/fake/state") as state:
        text = await metrics.text()
        tokens = [float(re.search(rf"^vllm:{name}\S* (\S+)$", text, re.MULTILINE)[1]) for name in COUNTERS]
        return [*tokens, (await state.json())["requests"]]


async def measure(session, engines, urls, requests, concurrency):
    for engine in engines:
        async with session.post(engine + "/reset_prefix_cache") as reply:
            reply.raise_for_status()
    before = [await totals(session, engine) for engine in engines]
    await replay(session, urls, requests, concurrency)
    after = [await totals(session, engine) for engine in engines]
    hits, tokens, counts = ([new[i] - old[i] for old, new in zip(before, after, strict=True)] for i in range(3))
    return {
        "hit_rate": sum(hits) / sum(tokens),
        "most_requests": max(counts) / statistics.mean(counts),
        "most_tokens": max(tokens) / statistics.mean(tokens),
    }


@asynccontextmanager
async def vllm_router(program, session, engines):
    port, metrics_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    listening = ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1"]
    command = [program, "--policy=cache_aware", *listening, f"--prometheus-port={metrics_port}", "--log-level=error"]
    process = subprocess.Popen([*command, "--worker-urls", *engines], stdout=subprocess.DEVNULL)

    async def ready():
        if process.poll() is not None:
            sys.exit(f"{program} exited with code {process.returncode}.")
        with suppress(aiohttp.ClientError):
            async with session.get(url + "/health") as reply:
                return reply.status == 200

    try:
        await until(ready, every=0.2)
        yield url
    finally:
        process.kill()
        process.wait()


async def compare(options, folder):
    trace = read_trace(options.trace, options.requests)
    flags = {"prefix-cache-blocks": options.cache_blocks, "block-tokens": WORDS_A_BLOCK, "token-ms": TOKEN_MS}
    node = Node(folder)
    runs = {}
    try:
        await node.start()
        args = ["--fake-open", *(f"--fake-{name}={value}" for name, value in flags.items())]
        model = await node.register(MODEL, min_replicas=REPLICAS, args=args)
        engines = [f"http://127.0.0.1:{instance['port']}" for instance in model["instances"]]

        async def play(name, urls, requests):
            figures = await measure(node.session, engines, urls, requests, options.concurrency)
            runs.setdefault(name, []).append(figures)

        for run in range(options.runs):
            requests = requests_of(trace, run)
            await play("round robin", engines, requests)
            await play("poold", [node.url()], requests)
            if options.vllm_router:
                async with vllm_router(options.vllm_router, node.session, engines) as url:
                    await play("vllm-router", [url], requests)
    finally:
        await node.close()
    return len(trace), {name: summary(each) for name, each in runs.items()}


def summary(runs):
    """The median hit rate, and the worst balance."""
    rates = [round(run["hit_rate"], 4) for run in runs]
    loads = {key: round(max(run[key] for run in runs), 3) for key in ("most_requests", "most_tokens")}
    return {"hit_rate": statistics.median(rates), "hit_rates": rates, **loads}


def verdicts(results):
    """None for a target that was not measured."""
    ours, peer = results["poold"], results.get("vllm-router")
    return {
        f"at least {LEAST_GAIN} times round robin": ours["hit_rate"] >= LEAST_GAIN * results["round robin"]["hit_rate"],
        "no lower than vllm-router": peer and ours["hit_rate"] >= peer["hit_rate"],
        f"no replica above {MOST_LOAD} times the mean": max(ours["most_requests"], ours["most_tokens"]) <= MOST_LOAD,
    }


def main(argv=None):
    installed = shutil.which("vllm-router") or shutil.which(TOOLS / "peers/vllm-router/bin/vllm-router")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--vllm-router", default=installed, metavar="PATH", help="its program; left out if not found")
    parser.add_argument("--cache-blocks", type=int, default=4000, help="each replica's cache, in the trace's blocks")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--requests", type=int, help="replay only the first so many")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args(argv)
    if not options.trace.is_file():
        parser.error(f"{options.trace} is not a file")
    with tempfile.TemporaryDirectory() as folder:
        requests, results = asyncio.run(compare(options, folder))
    targets = verdicts(results)
    settings = {"trace": options.trace.name, "requests": requests, "replicas": REPLICAS}
    settings |= {"cache_blocks": options.cache_blocks, "concurrency": options.concurrency}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(settings | {"results": results, "targets": targets}, indent=2) + "\n")
    print(f"{'':12} {'hit rate':>9} {'most requests':>14} {'most tokens':>12}")
    for name, row in results.items():
        print(f"{name:12} {row['hit_rate']:9.1%} {row['most_requests']:14.2f} {row['most_tokens']:12.2f}")
    for target, met in targets.items():
        print(f"{target}: { {True: 'met', False: 'MISSED', None: 'not measured'}[met] }")
    return int(False in targets.values())


if __name__ == "__main__":
    sys.exit(main())
