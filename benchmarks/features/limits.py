"""What a request costs a router if its key has both rates and a budget, and its team has a budget too.

With --before, another checkout of poold takes turns with this one.
"""

import statistics
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
from attrs import evolve

from benchmarks.relay import REQUEST, Load
from benchmarks.support import harness, proxies
from benchmarks.support.harness import TOKEN, median_ratio, progress

AS_ADMIN = {"Authorization": f"Bearer {TOKEN}"}
PLENTY = 10**12
BUDGET = {"tokens": PLENTY, "period": "month"}
UNLIMITED, LIMITED, BEFORE = "no limits", "rpm, tpm and two budgets", "the same key before"


async def keys_of(proxy, session):
    """The proxy with an unlimited key, and with a limited one."""

    async def admin(method, path, body):
        async with session.request(method, f"{proxy.url}/admin/{path}", json=body, headers=AS_ADMIN) as reply:
            reply.raise_for_status()
            return await reply.json()

    await admin("PUT", "teams/t", {"budget": BUDGET})
    limits = {"rpm": PLENTY, "tpm": PLENTY, "budget": BUDGET, "team": "t"}
    keys = [await admin("POST", "keys", each) for each in ({"name": "free"}, {"name": "limited", **limits})]
    return [evolve(proxy, key=each["key"]) for each in keys]


async def measure(options, folder, report):
    runs = defaultdict(list)
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        own = await stack.enter_async_context(proxies.one_host(folder))
        contenders = dict(zip((UNLIMITED, LIMITED), await keys_of(own, session), strict=True))
        if options.before:
            env = {"PYTHONPATH": str(options.before.resolve()), "PYTHONSAFEPATH": "1"}
            earlier = await stack.enter_async_context(proxies.one_host(folder, "before", env=env))
            contenders[BEFORE] = (await keys_of(earlier, session))[1]
        load = Load(folder, session, 1)
        for repeat in range(options.repeats):
            progress(f"repeat {repeat + 1} of {options.repeats}")
            for name, proxy in list(contenders.items())[:: -1 if repeat % 2 else 1]:
                runs[name].append(await load.request_us(proxy))
    report.table("Key", {REQUEST: {name: statistics.median(figures) for name, figures in runs.items()}})
    if options.before:
        report.target(
            "CPU for a limited key's request, times before", median_ratio(runs[LIMITED], runs[BEFORE]), most=1.1
        )


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=11)
    parser.add_argument("--before", type=Path, metavar="FOLDER", help="a checkout of an earlier poold")
    return harness.run("features.limits", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
