"""Real vLLM's tokens per second, through poold and straight to the same engine."""

import asyncio
import statistics
import sys
import time

from benchmarks.support import harness
from benchmarks.support.harness import AUTHORIZATION, median_ratio, poold
from tests.support.pool import Stream, say
from tests.support.programs import vllm_python
from tests.support.real import START_TIMEOUT_S, real_spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, TOKENS = 8, 32
DIRECT, THROUGH = "direct", "through poold"


async def tokens_a_second(session, url, key):
    async def stream(number):
        request = {"model": MODEL, "messages": say(f"Tell story number {number}."), "temperature": 0}
        request |= {"max_tokens": TOKENS, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        async with session.post(url + "/v1/chat/completions", json=request, headers=key) as reply:
            reply.raise_for_status()
            return (await Stream(reply).rest()).events[-1]["usage"]["completion_tokens"]

    began = time.monotonic()
    return sum(await asyncio.gather(*map(stream, range(STREAMS)))) / (time.monotonic() - began)


async def measure(options, folder, report):
    runs = {THROUGH: [], DIRECT: []}
    models = {MODEL: real_spec(MODEL, max_model_len=1024)}
    async with poold(folder, "real", vllm={"python": vllm_python()}, models=models) as node:
        port = (await node.running(MODEL, timeout=START_TIMEOUT_S))["vllm_port"]
        urls = [(THROUGH, node.url(), AUTHORIZATION), (DIRECT, f"http://127.0.0.1:{port}", node.engine_key(port))]
        for _, url, key in urls:
            await tokens_a_second(node.session, url, key)
        for repeat in range(options.repeats):
            for name, url, key in urls[:: -1 if repeat % 2 else 1]:
                runs[name].append(await tokens_a_second(node.session, url, key))
    kinds = {"Tokens a second": statistics.median, "Slowest repeat": min, "Fastest repeat": max}
    columns = {title: {name: of(rates) for name, rates in runs.items()} for title, of in kinds.items()}
    report.table(f"{MODEL}, {STREAMS} streams", columns, plot=False)
    report.target("Tokens a second through poold, times direct", median_ratio(runs[THROUGH], runs[DIRECT]), least=0.98)


def main(argv=None):
    return harness.run("throughput", measure, harness.parser_for(__doc__, repeats=15).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
