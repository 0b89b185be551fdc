"""What a search and a report cost with ten million requests stored. The requests of 30 days are made with SQL."""

import asyncio
import sqlite3
import sys
import time

from benchmarks.support import harness
from benchmarks.support.harness import progress
from poold.store.archive import REQUESTS_FILE
from poold.store.history import totals
from poold.store.history.requests import SCHEMA
from poold.util.units import DAY_S
from tests.support.pool import Node

MODELS, TEAMS, KEYS, HOSTS, GPUS = 20, 10, 100, 4, 8
AT_ONCE = 100_000
# Each model has each team in each hour. One request in 23 waits, and one in 101 fails.
FILL = f"""
    WITH RECURSIVE numbers(n) AS (SELECT :first UNION ALL SELECT n + 1 FROM numbers WHERE n < :last)
    INSERT INTO requests (
        devices, ended, id, key, team, model, worker_id, instance, status, prompt_tokens, completion_tokens, cost,
        is_background, queue_s, wake_s, pause_s, first_token_s, generation_s, cause, held_by, is_split
    )
    SELECT '[' || (n % {GPUS}) || ']', :began + n * :gap_s, printf('%024x', n), 'key-' || (n / {MODELS} % {KEYS}),
        'team-' || (n / {MODELS} % {TEAMS}), 'model-' || (n % {MODELS}), 'host-' || (n / {GPUS} % {HOSTS}),
        printf('%012x', n % {MODELS}), iif(n % 101, 200, 502), n % 4000, n % 700, n % 50 / 1e4,
        0, 0.0, iif(n % 23, 0.0, 2.5), 0.0, 0.21, n % 997 / 100.0,
        iif(n % 23, NULL, 'eviction'), iif(n % 23, NULL, 'model-' || ((n + 1) % {MODELS})), 0
    FROM numbers
"""
GPU_HOURS = """
    INSERT INTO hours
    SELECT hour, kinds.value, iif(models.value, 'model-' || detail, ''), name, detail, 0, 0, 1800, 0, 0, 0
    FROM hours, json_each('["awake", "busy"]') AS kinds, json_each('[0, 1]') AS models WHERE kind = 'served'
"""


def fill(path, count, now):
    path.parent.mkdir(parents=True, mode=0o700, exist_ok=True)
    db, length_s = sqlite3.connect(path), 29.9 * DAY_S
    db.executescript(f"PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; {SCHEMA}")
    for first in range(1, count + 1, AT_ONCE):
        last = min(first + AT_ONCE - 1, count)
        db.execute(FILL, {"first": first, "last": last, "began": now - length_s, "gap_s": length_s / count})
        totals.add_requests(db, first, last)
    db.execute(GPU_HOURS)
    db.commit()
    db.close()


async def timed(folder, count):
    node, now = Node(folder / f"with-{count}"), time.time()
    path = node.state_dir / REQUESTS_FILE
    if count:
        await asyncio.to_thread(fill, path, count, now)
    day = f"requests?since={now - 9 * DAY_S}&until={now - 8 * DAY_S}"
    searches = {
        "A day's search that matches nothing": f"{day}&min_duration_s=600",
        "A day's search by key and status": f"{day}&key=key-7&status=502&limit=1000",
        "A day's search by model": f"{day}&model=model-3&min_duration_s=12&limit=1000",
        "A search of all by id": f"requests?id={count // 3:024x}",
        "A day's report": f"report?since={now - DAY_S}",
        "A month's report": f"report?since={now - 30 * DAY_S}",
    }
    try:
        await node.start()
        took_s = {}
        for title, address in searches.items():
            began = time.monotonic()
            reply = await node.get(f"/admin/{address}")
            took_s[title] = time.monotonic() - began
            assert reply.status == 200, reply
        assert sum(each["requests"] for each in reply["models"]) == count
        return took_s, harness.resident_mb(node.process.pid, peak=True), path.stat().st_size / 1e6
    finally:
        await node.close()


async def measure(options, folder, report):
    _, empty_mb, _ = await timed(folder, 0)
    progress(f"{options.requests:,} requests")
    took_s, full_mb, file_mb = await timed(folder, options.requests)
    report.table(f"With {options.requests:,} requests, in {file_mb:,.0f} MB", {"Seconds": took_s})
    report.target("Seconds for the slowest search or report", max(took_s.values()), most=2)
    report.target("MB that the daemon needs more", full_mb - empty_mb, most=50)


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=1)
    parser.add_argument("--requests", type=int, default=10_000_000)
    return harness.run("features.past", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
