"""Mixed load on two daemons for a long while, with swaps, disconnects, reloads, engine kills and restarts of poold.

It fails on any wrong or lost answer, and if a daemon's memory, descriptors, tasks, processes or disk use grow. The
daemons restart only in the first and last fifth, so that the growth is that of processes which have run for long.
"""

import argparse
import asyncio
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from tests.support.pool import Nodes, processes_in

MODELS = {f"m{number}": size for number, size in enumerate([4, 8, 12, 14, 16, 18, 18, 18])}
PROMPTS = [f"Question {number}: " + "some words " * 40 * number for number in range(12)]
CLIENTS = 16
# How far the late median may lie above the early one: a share, plus an amount.
SLACK = {
    "memory_mb": (0.05, 2),
    "descriptors": (0.1, 10),
    "tasks": (0.1, 10),
    "processes": (0, 4),
    "disk_kb": (0.1, 512),
}
SETTINGS = {
    "cluster": {"token": Nodes.TOKEN},
    "worker": {"simulated_gpus": [24, 24], "crash_limit": 1000, "max_log_mb": 0.05},
    "sleep": {"level1_after_s": 2, "level2_after_s": 4, "unload_after_s": 8, "min_awake_s": 0.3},
    "audit": {"max_mb": 0.1, "keep": 2},
}


class Soak:
    def __init__(self, nodes, minutes, seed):
        self.nodes, self.seconds, self.chance = nodes, minutes * 60, random.Random(seed)
        self.counts, self.failures, self.samples = Counter(), [], []
        self.restarting = None

    @property
    def progress(self):
        return (time.monotonic() - self.began) / self.seconds

    async def run(self):
        head = await self.nodes("head", **SETTINGS)
        joining = SETTINGS | {"cluster": SETTINGS["cluster"] | {"managers": [head.url("manager")]}}
        self.pool = [head, await self.nodes("second", role="router,worker", **joining)]
        for alias, size in MODELS.items():
            await head.register(alias, memory_gib=size, fake_delay_ms=60, capacity=6, max_replicas=2)
        self.expected = {prompt: (await head.chat("m0", prompt)).text for prompt in PROMPTS}
        self.began = time.monotonic()
        await asyncio.gather(*(self.client() for _ in range(CLIENTS)), self.disturb(), self.sample())
        # Before the shutdown, which stops all engines at once since no start can follow.
        self.failures += [f"{node.name}: engines saw: {seen}" for node in self.pool if (seen := node.violations())]
        self.check_the_end([await node.exit(signal.SIGTERM) for node in reversed(self.pool)])

    async def client(self):
        while self.progress < 1:
            # As behind a load balancer, a router that is being restarted gets no new requests.
            node = self.chance.choice([each for each in self.pool if each is not self.restarting])
            [alias] = self.chance.choices(list(MODELS), [1 / rank**1.5 for rank in range(1, len(MODELS) + 1)])
            prompt, way = self.chance.choice(PROMPTS), self.chance.choices(["plain", "stream", "leave"], [4, 5, 1])[0]
            try:
                async with asyncio.timeout(120):
                    await self.ask(node, alias, prompt, way)
                self.counts[way] += 1
            except (AssertionError, aiohttp.ClientError, TimeoutError) as error:
                self.failures.append(f"{way} request for {alias} at {node.name}: {error!r}"[:500])
            await asyncio.sleep(self.chance.uniform(0, 0.3))

    async def ask(self, node, alias, prompt, way):
        if way == "plain":
            reply = await node.chat(alias, prompt)
            assert (reply.text, reply["model"]) == (self.expected[prompt], alias), reply
        elif way == "stream":
            stream = await (await node.stream(alias, prompt)).rest()
            assert (stream.text, stream.errors, stream.done) == (self.expected[prompt], [], True), stream.events[-2:]
            assert {event["model"] for event in stream.events} == {alias}
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.chance.uniform(0, 0.08)):
                    await node.chat(alias, prompt, stream=self.chance.random() < 0.5)

    async def disturb(self):
        while self.progress < 1:
            await asyncio.sleep(6)
            node = self.chance.choice(self.pool)
            ways = [self.kill_engine, self.reload, self.sleep_model]
            way = self.chance.choice(ways if 0.2 < self.progress < 0.8 else [*ways, self.restart])
            await way(node)
            self.counts[way.__name__] += 1

    async def kill_engine(self, node):
        if processes := [pid for session in node.recorded_pids() for pid in processes_in(session)]:
            with suppress(ProcessLookupError):
                os.kill(self.chance.choice(processes), signal.SIGKILL)

    async def reload(self, node):
        node.config["models"] = {f"{node.name}-{self.counts['reload']}": {"fake": True}}
        node.write_config(sleep={"min_awake_s": self.chance.uniform(0.2, 0.5)})
        node.process.send_signal(signal.SIGHUP)

    async def sleep_model(self, node):
        await node.admin(self.chance.choice(list(MODELS)), "sleep", {"level": self.chance.randint(1, 3)})

    async def restart(self, node):
        self.restarting = node
        await asyncio.sleep(0.2)
        await node.restart(signal.SIGUSR2)
        self.restarting = None

    async def sample(self):
        while self.progress < 0.78:
            await asyncio.sleep(min(5, self.seconds / 100))
            if self.progress > 0.3:
                self.samples.append({node.name: await figures_of(node) for node in self.pool})

    def check_the_end(self, exit_codes):
        for node, code in zip(reversed(self.pool), exit_codes, strict=True):
            left = [each.pid for each in psutil.process_iter() if writes_to(each.pid, node.state_dir)]
            troubles = {"exit code": code, "left behind": left}
            troubles["logged"] = node.log[node.log.find("Traceback") :][:3000] if "Traceback" in node.log else ""
            self.failures += [f"{node.name}: {what}: {value}" for what, value in troubles.items() if value]

    def report(self):
        third = len(self.samples) // 3
        print(", ".join(f"{count} {what}" for what, count in sorted(self.counts.items())))
        print("\n| Daemon | Figure | Early | Late |\n|---|---|---|---|")
        for node in self.pool:
            for figure, (share, amount) in SLACK.items():
                values = [sample[node.name][figure] for sample in self.samples]
                early, late = statistics.median(values[:third]), statistics.median(values[-third:])
                print(f"| {node.name} | {figure} | {early:.0f} | {late:.0f} |")
                if late > early * (1 + share) + amount:
                    self.failures.append(f"{node.name}: {figure} grew from {early:.0f} to {late:.0f}")
        print("", *self.failures[:30], f"{len(self.failures)} failures", sep="\n")


def writes_to(pid, folder):
    with suppress(OSError):
        return Path(f"/proc/{pid}/fd/1").readlink().is_relative_to(folder)
    return False


async def figures_of(node):
    process, metrics = psutil.Process(node.process.pid), (await node.get("/metrics")).body.decode()
    sizes = []
    for path in node.state_dir.rglob("*"):
        with suppress(OSError):
            sizes.append(path.stat().st_size)
    return {
        "memory_mb": process.memory_info().rss / 2**20,
        "descriptors": process.num_fds(),
        "tasks": float(re.search(r"(?m)^poold_tasks (\S+)", metrics)[1]),
        "processes": sum(writes_to(pid, node.state_dir) for pid in psutil.pids()),
        "disk_kb": sum(sizes) / 1024,
    }


async def run(minutes, seed, folder):
    nodes = Nodes(folder)
    soak = Soak(nodes, minutes, seed)
    try:
        await soak.run()
    finally:
        for node in nodes.all:
            await node.close()
    soak.report()
    return bool(soak.failures)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", metavar="FOLDER", help="leave the daemons' logs and state there")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(run(options.minutes, options.seed, Path(options.keep or folder).resolve()))


if __name__ == "__main__":
    sys.exit(main())
