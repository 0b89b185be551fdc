"""Batches on fake engines: their throughput, what they add to clients' waits, and what a large file costs."""

import asyncio
import statistics
import sys
import time
from itertools import pairwise

import aiohttp

from benchmarks.support import harness
from benchmarks.support.harness import poold, progress, resident_mb
from tests.support.stand_ins.batch_files import CHAT, Batch, line, lines

CAPACITY = 32
WORK = {"max_tokens": 10, "fake": {"token_ms": 20}}
LINES = 2000
LARGE = {"fake": True, "memory_gib": 16, "capacity": CAPACITY}


async def first_token_ms(node, model):
    began = time.monotonic()
    stream = await (await node.stream(model, max_tokens=2)).read(1)
    took_s = time.monotonic() - began
    await stream.rest()
    return 1000 * took_s


async def cancel(batch):
    await batch.node.post(f"/v1/batches/{batch.id}/cancel")
    await batch.ended()


async def throughput(node):
    async def client():
        for _ in range(LINES // CAPACITY):
            await node.chat("m", **WORK)

    began = time.monotonic()
    await (await Batch.submit(node, lines(LINES, **WORK))).ended()
    batch_rate, began = LINES / (time.monotonic() - began), time.monotonic()
    await asyncio.gather(*(client() for _ in range(CAPACITY)))
    return batch_rate, LINES // CAPACITY * CAPACITY / (time.monotonic() - began)


async def slowest_percent_ms(node):
    async def client():
        waits = []
        for _ in range(150):
            waits.append(await first_token_ms(node, "m"))
            await asyncio.sleep(0.03)
        return waits

    waits = [wait for each in await asyncio.gather(*(client() for _ in range(4))) for wait in each]
    return statistics.quantiles(waits, n=100)[-1]


async def swap_ms(node, *, under_lines):
    """The wait for `other`, while `m` is awake and either idle or running lines that take a minute."""
    await node.admin("m", "wake")
    if under_lines:
        batch = await Batch.submit(node, lines(CAPACITY, max_tokens=60, fake={"token_ms": 1000}))
        await node.instance_when("m", batch_requests=lambda count: count > CAPACITY / 2)
    waited_ms = await first_token_ms(node, "other")
    if under_lines:
        await cancel(batch)
    return waited_ms


async def large_file(folder, count):
    """The seconds from the upload to the results, the added memory, and the longest gap in a stream beside it."""
    path = folder / f"{count}.jsonl"
    with path.open("w") as file:
        file.writelines(line(number, text="x" * 3900) for number in range(count))
    async with poold(folder, f"large-{count}", models={"m": {"fake": True}, "beside": {"fake": True}}) as node:
        await node.running("m")
        stream, ticks = await node.stream("beside", max_tokens=100_000, fake={"token_ms": 10}), []

        async def read():
            while await stream.next():
                ticks.append(time.monotonic())

        before, began, reading = resident_mb(node.process.pid), time.monotonic(), asyncio.create_task(read())
        with path.open("rb") as content:
            file = await node.post("/v1/files", data=aiohttp.FormData({"purpose": "batch", "file": content}))
        batch = Batch(node, await node.post("/v1/batches", {"input_file_id": file["id"], "endpoint": CHAT}), None)
        ended = await batch.ended(timeout=900)
        assert ended["request_counts"]["completed"] == count, ended
        async with node.session.get(
            f"{node.url()}/v1/files/{ended['output_file_id']}/content", headers=harness.AUTHORIZATION
        ) as reply:
            assert sum([piece.count(b"\n") async for piece in reply.content.iter_any()]) == count
        seconds = time.monotonic() - began
        reading.cancel()
        stream.close()
        stall_ms = 1000 * max(later - earlier for earlier, later in pairwise(ticks)) - 10
        return seconds, resident_mb(node.process.pid, peak=True) - before, stall_ms


async def measure(options, folder, report):
    tables = {"worker": {"simulated_gpus": [24]}, "sleep": {"min_awake_s": 0}, "models": {"m": LARGE, "other": LARGE}}
    # With no quiet time, a batch takes as many slots beside clients as it ever does.
    async with poold(folder, "pool", batch={"quiet_s": 0}, **tables) as node:
        for model in ("other", "m"):
            await node.chat(model)
        progress("throughput")
        rates = [await throughput(node) for _ in range(options.repeats)]
        progress("clients beside a batch")
        alone = await slowest_percent_ms(node)
        batch = await Batch.submit(node, lines(20_000, **WORK))
        await batch.has_done(1)
        beside = await slowest_percent_ms(node)
        await cancel(batch)
        swaps = [[await swap_ms(node, under_lines=each) for _ in range(options.repeats)] for each in (False, True)]
    progress("a large file")
    (small_s, _, _), (large_s, added_mb, stall_ms) = [await large_file(folder, count) for count in (5000, 50_000)]
    batch_rates, client_rates = zip(*rates, strict=True)
    figures = {
        "Lines a second": statistics.median(batch_rates),
        "Requests a second of a client that keeps every slot full": statistics.median(client_rates),
        "99th percentile of ms to the first token, alone": alone,
        "The same, beside a batch": beside,
        "ms for a swap from an idle model": statistics.median(swaps[0]),
        "The same, from one that runs lines of a minute": statistics.median(swaps[1]),
        "Seconds for 5,000 lines": small_s,
        "Seconds for 50,000 lines and 200 MB": large_s,
    }
    report.table("Fake engines", {"Figure": figures}, plot=False)
    report.target(
        "A batch's throughput, times the client's", harness.median_ratio(batch_rates, client_rates), least=0.9
    )
    report.target("ms that a batch adds to the 99th percentile", beside - alone, most=50)
    report.target("MB that the large file adds", added_mb, most=100)
    report.target("ms of the longest stall of a stream beside it", stall_ms, most=100)
    report.target("Time for ten times the lines", large_s / small_s, most=12)


def main(argv=None):
    return harness.run("batches", measure, harness.parser_for(__doc__, repeats=3).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
