"""The dashboard in Chromium, on a real manager and router with 50 simulated hosts and 500 models in use."""

import asyncio
import itertools
import statistics
import sys
import time
from contextlib import AsyncExitStack

from playwright.async_api import async_playwright

from benchmarks.control import CHANGE_EVERY_S, HEARTBEAT_S, INSTANCES_A_WORKER
from benchmarks.support import harness
from benchmarks.support.harness import TOKEN, cpu_s, poold, progress
from benchmarks.support.simulated_workers import SimulatedWorker, SimulatedWorkers
from poold.models.spec import ModelSpec
from poold.net.client.peers import Network
from poold.util.tasks import cancel
from poold.wire import operations as ops
from tests.support.programs import program
from tests.support.waiting import until

HOSTS, MODELS, KEYS, REQUESTS_A_SECOND = 50, 500, 20, 20
WINDOW_S = 20
# Each page, with something that it shows only once its data has arrived.
PAGES = {
    "overview": ".model a",
    "models/model-7": ".settings dd",
    "timeline": ".lane svg",
    "events": ".events li",
    "usage": ".usage-chart",
    "keys": "td b",
}
PAINTED = """(selector) => new Promise(function look(resolve) {
    const isThere = document.querySelector(selector);
    requestAnimationFrame(() => (isThere ? resolve(performance.now()) : look(resolve)));
})"""
USABLE, COST = "ms until usable", "Percent of a core"


async def send_requests(node):
    """A simulated worker answers any request with its report, which is enough for the router's figures."""
    began = time.monotonic()
    for turn in itertools.count():
        await asyncio.sleep(began + turn / REQUESTS_A_SECOND - time.monotonic())
        await node.chat(f"model-{turn * 7 % MODELS}")


async def opened(browser, node, address):
    """A new page with an empty cache, and the ms from asking for it until its content is painted."""
    page = await browser.new_page()
    await page.add_init_script(f"sessionStorage.setItem('poold.admin-key', '{TOKEN}')")
    await page.goto(f"{node.url()}/#{address}", wait_until="commit")
    return page, await page.evaluate(PAINTED, PAGES[address])


async def share_of_a_core(node):
    before_s = cpu_s(node.process.pid)
    await asyncio.sleep(WINDOW_S)
    return (cpu_s(node.process.pid) - before_s) / WINDOW_S * 100


async def measure(options, folder, report):
    async with AsyncExitStack() as stack:
        node = await stack.enter_async_context(poold(folder, "head", role="router,manager"))
        network = Network(TOKEN, None)
        stack.push_async_callback(network.close)
        manager = network.managers([node.url("manager")])
        workers = await stack.enter_async_context(SimulatedWorkers(HOSTS, manager))
        progress("filling the pool")
        for number in range(MODELS):
            await manager.call(
                ops.REGISTER_MODEL, ModelSpec(alias=f"model-{number}", fake=True, memory_gib=20 + number % 17)
            )
        await until(lambda: sum(len(each.instances) for each in workers.all) == MODELS)
        for number in range(KEYS):
            await node.post("/admin/keys", {"name": f"key-{number}"})
        life = (
            workers.in_turn(SimulatedWorker.serve_requests, HEARTBEAT_S),
            workers.in_turn(SimulatedWorker.sleep_or_wake_one, CHANGE_EVERY_S / INSTANCES_A_WORKER),
            send_requests(node),
        )
        stack.push_async_callback(cancel, *(living := [asyncio.create_task(each) for each in life]))
        playwright = await stack.enter_async_context(async_playwright())
        browser = await playwright.chromium.launch(executable_path=program("chromium", "install Chromium"))
        await share_of_a_core(node)
        unwatched, figures = [await share_of_a_core(node)], {USABLE: {}, COST: {}}
        for address in PAGES:
            progress(address)
            times = []
            for repeat in range(options.repeats):
                page, ms = await opened(browser, node, address)
                times.append(ms)
                if not repeat:
                    watched = await share_of_a_core(node)
                await page.close()
            # The daemon's own load drifts, so each page is compared with the time just before and just after it.
            unwatched.append(await share_of_a_core(node))
            figures[COST][address] = watched - statistics.mean(unwatched[-2:])
            figures[USABLE][address] = statistics.median(times)
        assert not any(task.done() for task in living)
    report.table(f"Page, beside {statistics.mean(unwatched):.1f}% with none open", figures)
    report.target(f"{USABLE}, for the slowest page", max(figures[USABLE].values()), most=1000)
    report.target(f"{COST}, for the costliest page", max(figures[COST].values()), most=2)


def main(argv=None):
    return harness.run("dashboard", measure, harness.parser_for(__doc__, repeats=5).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
