"""A pool with 2,000 people and 10,000 keys beside one with a single person: a request, a sign-in, and the pages."""

import asyncio
import secrets
import statistics
import sys
import time
from contextlib import AsyncExitStack
from datetime import date, timedelta

from playwright.async_api import async_playwright

from benchmarks.dashboard import PAINTED
from benchmarks.support import harness
from benchmarks.support.harness import cpu_s, progress
from poold.domain import codec
from poold.domain.access import Charge, KeyView, hash_key
from poold.domain.quotas import key_id_for, today
from poold.store.reserve import DiskReserve
from poold.store.sqlite.store import SqliteStore
from poold.wire.access.people import Person
from poold.wire.access.roles import AccessRole
from tests.support.pool import Nodes
from tests.support.programs import program
from tests.support.sign_in import own_key, with_sign_in
from tests.support.stand_ins.provider import StandInProvider

PEOPLE, KEYS_EACH, CLIENTS, REQUESTS = 2000, 5, 16, 100
LIMITS = {"member_limits": {"rpm": 10**7, "budget": {"tokens": 10**12, "period": "day"}}}
# Each page, with something that it shows only once its data has arrived.
PAGES = {"account": "[aria-label='Your usage'] td", "people": "td b", "keys": "td b", "usage": ".usage-chart"}


async def store_people(node, count):
    """Each has a session and keys, and has used one key on every day of the last month."""
    rows, days = {}, [str(date.fromisoformat(today()) - timedelta(back)) for back in range(31)]
    for name in (f"person-{number}" for number in range(count)):
        person_id, sessions = secrets.token_hex(8), {hash_key(name): time.time() + 3600}
        rows[f"people/{person_id}"] = Person(
            id=person_id,
            name=name,
            role=AccessRole.MEMBER,
            groups=("staff",),
            signed_in_at=time.time(),
            sessions=sessions,
        )
        for number in range(KEYS_EACH):
            key = KeyView(name=f"{name}/key-{number}", id=key_id_for(person_id, str(number)))
            rows[f"keys/{hash_key(key.name)}"] = key
        for day in days:
            rows[f"usage/{day} {key.name} m"] = Charge(day=day, key=key.name, key_id=key.id, model="m", requests=1)
    node.state_dir.mkdir(parents=True)
    await (store := SqliteStore(node.state_dir / "poold.db", DiskReserve(node.state_dir))).open()
    await store.lead("")
    await store.commit({path: codec.to_json(row) for path, row in rows.items()})
    await store.close()


async def cpu_ms(node, work):
    before = cpu_s(node.process.pid)
    await work
    return (cpu_s(node.process.pid) - before) * 1000


async def load(node, key):
    async def client():
        for _ in range(REQUESTS):
            assert (await node.chat("m", headers=key, max_tokens=1)).text

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def measure(options, folder, report):
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(StandInProvider().running())
        stack.push_async_callback((nodes := Nodes(folder)).close)
        pools = {}
        for count in (0, PEOPLE):
            progress(f"a pool with {count} other people")
            await store_people(node := with_sign_in(nodes.make(), provider.table, oidc=LIMITS), count)
            await node.start()
            await node.register("m")
            session = await provider.sign_in(node, "root", ["platform"])
            pools[node] = await own_key(node, session)
        rounds = [[await cpu_ms(node, load(node, key)) for node, key in pools.items()] for _ in range(options.repeats)]
        ratio = statistics.median(large / small for small, large in rounds)
        sign_in_ms = statistics.median(
            [await cpu_ms(node, provider.sign_in(node, f"new-{n}")) for n in range(options.repeats)]
        )

        playwright = await stack.enter_async_context(async_playwright())
        browser = await playwright.chromium.launch(executable_path=program("chromium", "install Chromium"))
        stack.push_async_callback(browser.close)
        opened = {}
        for address, selector in PAGES.items():
            times = []
            for _ in range(3):
                page = await browser.new_page(extra_http_headers={"Cookie": session["Cookie"]})
                await page.goto(f"{node.url()}/#{address}", wait_until="commit")
                times.append(await page.evaluate(PAINTED, selector))
                await page.close()
            opened[address] = statistics.median(times)
    report.table("Page", {"ms until usable": opened})
    report.table("CPU", {"ms": {"A sign-in": sign_in_ms}}, plot=False)
    report.target("A request's CPU, against the pool of one person", ratio, most=1.05)
    report.target("ms until usable, for the slowest page", max(opened.values()), most=1000)


def main(argv=None):
    return harness.run("features.people", measure, harness.parser_for(__doc__, repeats=9).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
