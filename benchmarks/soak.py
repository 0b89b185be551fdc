"""Mixed load on two daemons for a long while, with swaps, disconnects, reloads, engine kills and restarts of poold.

The load has chains of stored responses, long requests that get paused, batches, a key with a budget, adapters that
change, a command, a model that starts from a standby and one that spans both hosts.

It fails on any wrong, lost or miscounted answer, and if a daemon's memory, descriptors, tasks, processes or disk use
grow. The daemons restart only in the first and last fifth, so that the growth is that of long-running processes.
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
from asyncio.subprocess import PIPE, STDOUT
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path

import aiohttp
import openai
import psutil

from tests.support.pool import Nodes, processes_in
from tests.support.real import write_adapter
from tests.support.stand_ins import any_server
from tests.support.stand_ins.batch_files import ENDED, Batch, line
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, QWEN_SMALL_BYTES, model_folder
from tests.support.stand_ins.small_vllm import SmallVllm
from tests.support.turns import PATHS, agent_request, turn_in
from tests.support.waiting import until

MODELS = {f"m{number}": size for number, size in enumerate([4, 8, 12, 14, 16, 18, 18, 18])}
FAKE = {"fake_delay_ms": 60, "capacity": 6}
# The most asked for come first. "steady" is an adapter of "tuned".
ASKED = ["m0", "m1", "m2", "m3", "steady", "forked", "m4", "m5", "m6", "m7", "wide", "command"]
PROMPTS = [f"Question {number}: " + "some words " * 40 * number for number in range(12)]
CLIENTS, AGENTS = 16, 3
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
    "router": {"api_keys": ["key-of-the-soak"], "open_metrics": True},
    "worker": {"simulated_gpus": [24, 24], "crash_limit": 1000, "max_log_mb": 0.05},
    "sleep": {"level1_after_s": 2, "level2_after_s": 4, "unload_after_s": 8, "min_awake_s": 0.3, "pause_after_s": 0.3},
    "batch": {"quiet_s": 0.5},
    "audit": {"max_mb": 0.1, "keep": 2},
}


class Soak:
    def __init__(self, nodes, minutes, seed):
        self.nodes, self.seconds, self.chance = nodes, minutes * 60, random.Random(seed)
        self.counts, self.failures, self.samples = Counter(), [], []
        self.restarting = None
        self.head_is_up = asyncio.Lock()
        self.budgeted_tokens = 0

    @property
    def progress(self):
        return (time.monotonic() - self.began) / self.seconds

    async def set_up(self):
        folder = self.nodes.folder
        settings = SETTINGS | {"vllm": {"python": SmallVllm(folder / "vllm").python}}
        self.head = head = await self.nodes("head", **settings)
        joining = settings | {"cluster": SETTINGS["cluster"] | {"managers": [head.url("manager")]}}
        self.pool = [head, await self.nodes("second", role="router,worker", **joining)]
        for alias, size in MODELS.items():
            await head.register(alias, memory_gib=size, max_replicas=2, **FAKE)
        base = model_folder(folder / "base", QWEN_SMALL, QWEN_SMALL_BYTES)
        self.adapters = [str(write_adapter(folder / f"lora-{n}", width=896, layers=1, seed=n)) for n in range(3)]
        await head.register("tuned", model_path=base, memory_gib=8, loras={"steady": self.adapters[0]}, **FAKE)
        await head.register("forked", fake=False, model_path=base, memory_gib=8)
        await head.register("agent", memory_gib=4, max_replicas=2, args=["--fake-reasoning"], **FAKE)
        await head.register("wide", hosts=2, memory_gib=8, **FAKE)
        command = [sys.executable, any_server.__file__, "{port}"]
        await head.register("command", fake=False, engine="command", command=command, memory_gib=8)
        self.expected = {
            (alias, prompt): (await head.chat(alias, prompt)).text for alias in ASKED for prompt in PROMPTS
        }
        self.turns = {kind: await self.turn(head, *kind) for kind in product(PATHS, PROMPTS[:3], (False, True))}
        await head.call("PUT", "/admin/teams/team", {"budget": {"tokens": 10**12, "period": "month"}})
        self.budgeted = await self.make_key("budgeted", team="team")
        self.spent = await self.make_key("spent", budget={"tokens": 0, "period": "month"})

    async def make_key(self, name, **fields):
        made = await self.head.post("/admin/keys", {"name": name, **fields})
        return {"Authorization": f"Bearer {made['key']}"}

    async def run(self):
        await self.set_up()
        self.began = time.monotonic()
        ways = [*[self.ask_anything] * CLIENTS, self.ask_for_long, self.ask_on_a_budget, self.run_batch]
        ways += [self.ask_as_an_agent] * AGENTS
        ways += [self.hold_a_conversation] * 2
        await asyncio.gather(*map(self.client, ways), self.disturb(), self.sample())
        await self.check_the_counts()
        # Before the shutdown, which stops all engines at once since no start can follow.
        self.failures += [f"{node.name}: engines saw: {seen}" for node in self.pool if (seen := node.violations())]
        self.check_the_end([await node.exit(signal.SIGTERM) for node in reversed(self.pool)])

    async def client(self, way):
        while self.progress < 1:
            # As behind a load balancer, a router that is being stopped gets no new requests.
            node = self.chance.choice([each for each in self.pool if each is not self.restarting])
            try:
                async with asyncio.timeout(300 if way == self.run_batch else 120):
                    counted = await way(node, self.chance.choice(PROMPTS))
                self.counts[counted] += 1
            except (AssertionError, aiohttp.ClientError, openai.APIError, TimeoutError) as error:
                self.failures.append(f"{time.strftime('%T')} {way.__name__} at {node.name}: {error!r}"[:500])
            await asyncio.sleep(self.chance.uniform(0, 0.3))

    async def ask_anything(self, node, prompt):
        [alias] = self.chance.choices(ASKED, [1 / rank**1.5 for rank in range(1, len(ASKED) + 1)])
        [way] = self.chance.choices(["plain", "stream", "leave"], [4, 5, 1])
        if way == "leave":
            with suppress(TimeoutError):
                async with asyncio.timeout(self.chance.uniform(0, 0.08)):
                    await node.chat(alias, prompt, stream=self.chance.random() < 0.5)
        elif way == "stream" and alias != "command":
            await self.stream(node, alias, prompt)
        else:
            reply = await node.chat(alias, prompt)
            assert reply.text == self.expected[alias, prompt], reply
            assert alias == "command" or reply["model"] == alias, reply
        return way

    async def stream(self, node, alias, prompt, **fields):
        stream = await (await node.stream(alias, prompt, **fields)).rest()
        whole = self.expected[alias, prompt], [], True
        assert (stream.text, stream.errors, stream.done) == whole, (alias, stream.events[-2:])
        assert {event["model"] for event in stream.events} == {alias}

    async def ask_for_long(self, node, prompt):
        """It outlasts its model's turn, and so is paused."""
        await self.stream(node, self.chance.choice(["m5", "m6", "m7"]), prompt, fake={"token_ms": 100})
        return "long stream"

    async def ask_as_an_agent(self, node, _):
        """It thinks, and then writes text or calls a tool, slowly enough for kills to find it."""
        kind = self.chance.choice(list(self.turns))
        # poold takes equal bodies for one request, which it refuses once two crashes in a row have met it.
        fields = {"fake": {"token_ms": 100}, "metadata": {"user_id": str(self.chance.random())}}
        assert await self.turn(node, *kind, **fields) == self.turns[kind], kind
        return "agent's turn"

    async def turn(self, node, path, prompt, tools, **fields):
        request = agent_request(path, prompt, limit=20, tools=tools) | fields
        return turn_in(path, (await (await node.stream("agent", path=path, **request)).rest()).events)

    async def ask_on_a_budget(self, node, prompt):
        assert (await node.chat("m0", prompt, headers=self.spent)).status == 429
        reply = await node.chat("m0", prompt, headers=self.budgeted)
        assert reply.text == self.expected["m0", prompt], reply
        self.budgeted_tokens += reply["usage"]["total_tokens"]
        return "budgeted"

    async def hold_a_conversation(self, _, prompt):
        """Each turn goes to any router, in one of three ways, and must have had the whole history."""
        alias, items, ids = self.chance.choice(["m0", "m1", "m4"]), [], []
        for number in range(6):
            items.append({"role": "user", "content": f"{number}. {prompt[:200]}"})
            asked = {"model": alias, "input": items[-1:], "previous_response_id": ids[-1] if ids else None}
            async with self.agents_client() as client:
                response = await respond(client, self.chance.choice(["whole", "stream", "background"]), asked)
            async with self.agents_client() as client:
                expected = await client.responses.create(model=alias, input=items, store=False)
            assert (response.output_text, response.store) == (expected.output_text, True), response
            items, ids = items + [each.to_dict() for each in response.output], [*ids, response.id]
        for each in ids:
            async with self.agents_client() as client:
                assert await client.responses.delete(each) is None
        return "chain"

    def agents_client(self):
        """Like any agent's, it tries again after a 503, which it gets while the chain's only host restarts."""
        node = self.chance.choice([each for each in self.pool if each is not self.restarting])
        return node.openai().with_options(max_retries=2)

    async def run_batch(self, _, prompt):
        aliases = dict(enumerate(self.chance.choices(["m0", "m1", "m2"], k=20)))
        lines = "".join(line(number, alias, prompt, max_tokens=None) for number, alias in aliases.items())
        async with self.head_is_up:
            batch = await Batch.submit(self.head, lines)
        while not await self.has_ended(batch):
            await asyncio.sleep(1)
        async with self.head_is_up:
            output, errors = await batch.results()
            for file in ("input_file_id", "output_file_id"):
                await self.head.call("DELETE", f"/v1/files/{(await batch.get())[file]}")
        texts = {int(key): each["response"]["body"]["choices"][0]["message"]["content"] for key, each in output.items()}
        assert texts == {number: self.expected[alias, prompt] for number, alias in aliases.items()}, errors
        await asyncio.sleep(5)
        return "batch"

    async def has_ended(self, batch):
        async with self.head_is_up:
            return (await batch.get()).get("status") in ENDED

    async def disturb(self):
        while self.progress < 1:
            await asyncio.sleep(6)
            node = self.chance.choice(self.pool)
            ways = [self.kill_engine, self.kill_agents_engine, self.reload, self.sleep_model, self.change_adapter]
            way = self.chance.choice(ways if 0.2 < self.progress < 0.8 else [*ways, self.restart, self.hand_over])
            await way(node)
            self.counts[way.__name__] += 1

    async def kill_engine(self, node):
        if processes := [pid for session in node.recorded_pids() for pid in processes_in(session)]:
            with suppress(ProcessLookupError):
                os.kill(self.chance.choice(processes), signal.SIGKILL)

    async def kill_agents_engine(self, node):
        for instance in (await node.model("agent"))["instances"][:1]:
            with suppress(ProcessLookupError):
                if instance["pid"]:
                    os.kill(instance["pid"], signal.SIGKILL)

    async def reload(self, node):
        node.config["models"] = {f"{node.name}-{self.counts['reload']}": {"fake": True}}
        node.write_config(sleep={"min_awake_s": self.chance.uniform(0.2, 0.5)})
        os.kill(node.daemon_pid(), signal.SIGHUP)

    async def sleep_model(self, node):
        await node.admin(self.chance.choice(list(MODELS)), "sleep", {"level": self.chance.randint(1, 3)})

    async def restart(self, node):
        self.restarting = node
        await asyncio.sleep(0.2)
        async with self.head_is_up:
            await node.restart(signal.SIGUSR2)
        self.restarting = None

    async def hand_over(self, node):
        command = [sys.executable, "-m", "poold", "restart", f"--config={node.config_file}"]
        process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=STDOUT)
        output, _ = await process.communicate()
        if process.returncode:
            self.failures.append(f"poold restart at {node.name}: {output.decode()}")

    async def change_adapter(self, node):
        loras = {"steady": self.adapters[0], "changing": self.chance.choice(self.adapters[1:])}
        if (reply := await node.call("PATCH", "/admin/models/tuned", {"loras": loras})).status >= 300:
            self.failures.append(f"changing an adapter at {node.name}: {reply}")

    async def check_the_counts(self):
        async def charged():
            rows = (await self.head.get("/admin/usage", params={"key": "budgeted"}))["usage"]
            return sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)

        async def is_right():
            return await charged() == self.budgeted_tokens

        try:
            await until(is_right, 15)
        except AssertionError:
            self.failures.append(f"The key used {self.budgeted_tokens} tokens, and was charged {await charged()}.")
        for what, sign in (("pauses", " paused)"), ("starts from the standby", "from the standby")):
            self.counts[what] = self.head.log.count(sign)
            if not self.counts[what]:
                self.failures.append(f"The soak had no {what}.")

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


async def respond(client, way, asked):
    if way == "whole":
        return await client.responses.create(**asked)
    events = [each async for each in await client.responses.create(**asked, stream=True, background=way != "stream")]
    return events[-1].response


def writes_to(pid, folder):
    with suppress(OSError):
        return Path(f"/proc/{pid}/fd/1").readlink().is_relative_to(folder)
    return False


async def figures_of(node):
    process, metrics = psutil.Process(node.daemon_pid()), (await node.get("/metrics")).body.decode()
    sizes = []
    for path in node.state_dir.rglob("*"):
        with suppress(OSError):
            # These grow by design, up to bounds that tests of their own check.
            sizes.append(
                0
                if path.name.startswith(("history.db", "requests.db")) or path.parent.name == "responses"
                else path.stat().st_size
            )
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
