"""What a year of usage and pending models cost a daemon. The engines and the GPU are simulated."""

import asyncio
import json
import sys
import time
from datetime import date, timedelta

from benchmarks.support import harness
from benchmarks.support.harness import progress
from poold.daemon.state import STORE_FILE
from poold.store.sqlite.store import SqliteStore
from tests.support.pool import Node
from tests.support.waiting import until

DAYS, KEYS, MODELS = 365, 100, 10


async def write_usage(node):
    store = SqliteStore(node.state_dir / STORE_FILE)
    await store.lead("")
    counts = {"requests": 12, "prompt_tokens": 34_567, "completion_tokens": 8_901}
    days = [str(date(2020, 1, 1) + timedelta(days=number)) for number in range(DAYS)]
    names = [(day, f"key-{key}", f"model-{model}") for day in days for key in range(KEYS) for model in range(MODELS)]
    rows = ({"day": day, "key": key, "model": model, **counts} for day, key, model in names)
    await store.commit({"usage/{day} {key} {model}".format(**row): json.dumps(row).encode() for row in rows})
    await store.close()


async def with_usage(folder, *, filled):
    node = Node(folder / f"usage-{filled}", models={"m": {"fake": True}})
    if filled:
        await write_usage(node)
    try:
        began = time.monotonic()
        await node.start()
        start_s = time.monotonic() - began
        stream = await (await node.stream("m", max_tokens=100_000, fake={"token_ms": 5})).read(1)
        listing, longest_gap_s = asyncio.create_task(node.get("/admin/usage")), 0
        while not listing.done():
            before = time.monotonic()
            await stream.next()
            longest_gap_s = max(longest_gap_s, time.monotonic() - before)
        assert len(listing.result()["usage"]) == filled * DAYS * KEYS * MODELS
        return start_s, harness.resident_mb(node.process.pid, peak=True), longest_gap_s * 1000
    finally:
        await node.close()


async def idle_percent(folder, pending):
    models = {f"pending-{number}": {"fake": True, "memory_gib": 99} for number in range(pending)}
    node = Node(folder / f"pending-{pending}", worker={"simulated_gpus": [24]}, models=models)
    try:
        await node.start()
        await until(lambda: node.log.count("is pending") >= pending)
        await asyncio.sleep(5)
        before = harness.cpu_s(node.process.pid)
        await asyncio.sleep(10)
        return (harness.cpu_s(node.process.pid) - before) * 10
    finally:
        await node.close()


async def measure(options, folder, report):
    progress("usage")
    usage = {"none": await with_usage(folder, filled=False), "365,000": await with_usage(folder, filled=True)}
    titles = ("s to start", "Peak MB, with a listing", "Longest gap in a stream during the listing, in ms")
    report.table(
        "Usage rows", {title: {name: row[at] for name, row in usage.items()} for at, title in enumerate(titles)}
    )
    progress("idling")
    idle = {str(count): await idle_percent(folder, count) for count in (0, 2000)}
    report.table("Pending models", {"% of a core when idle": idle})
    report.target("MB that a year of usage adds", usage["365,000"][1] - usage["none"][1], most=20)
    report.target("% of a core that 2,000 pending models add", idle["2000"] - idle["0"], most=1)


def main(argv=None):
    return harness.run("history", measure, harness.parser_for(__doc__, repeats=1).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
