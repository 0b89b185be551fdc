"""Steady load on a pool of several hosts, and ways to look at one."""

import asyncio
import os
import random
import signal
from contextlib import suppress

import aiohttp

from tests.support.pool import Nodes, merged
from tests.support.waiting import until

QUICK = {
    "cluster": {"token": Nodes.TOKEN, "heartbeat_interval_s": 0.5, "heartbeat_timeout_s": 3},
    "router": {"probe_timeout_s": 2},
}
"""Failures are noticed in seconds."""


def quick(**tables):
    return merged(QUICK, tables)


def hosts_of(model):
    return sorted(each["worker_id"] for each in model["instances"])


def pids_of(model):
    return {each["id"]: each["pid"] for each in model["instances"]}


def named(nodes, name):
    return next(node for node in nodes if node.name == name)


async def running_on(node, alias, *hosts):
    def there(model):
        return hosts_of(model) == sorted(hosts) and all(each["status"] == "RUNNING" for each in model["instances"])

    return await node.model_when(alias, there)


async def workers_when(node, **statuses):
    async def holds():
        workers = {each["worker_id"]: each for each in (await node.get("/admin/workers")).json.get("workers", ())}
        return all(workers.get(name, {}).get("status") == status for name, status in statuses.items()) and workers

    return await until(holds)


async def held_on(worker):
    """The instances that a worker itself says it has."""
    return list((await worker.get("/info", role="worker"))["instances"].values())


async def power_off(node):
    """End a daemon and its engines with no chance to say goodbye."""
    node.process.send_signal(signal.SIGSTOP)
    node.kill_engines()
    await node.exit(signal.SIGKILL)


def signal_engine(instance, number):
    with suppress(ProcessLookupError):
        os.killpg(instance["pid"], number)


class Load:
    """Clients that stream without a pause. Leaving the `async with` fails if any got an error or another text."""

    def __init__(self, routers, model, *, clients=4, seed=0, tokens=16, token_ms=25, headers=None):
        self.finished = 0
        self.failures = []
        self._routers = routers
        self._model = model
        self._clients = clients
        self._random = random.Random(seed)
        self._tokens = tokens
        self._token_ms = token_ms
        self._headers = headers
        self._expected = {}
        self._done = [0] * clients
        self._stopping = False

    async def __aenter__(self):
        for path in ("/v1/chat/completions", "/v1/completions"):
            for prompt in ("Hello", "A story", "The weather"):
                self._expected[path, prompt] = await self._ask(self._routers[0], path, prompt, 0)
        self._tasks = [asyncio.create_task(self._client(number)) for number in range(self._clients)]
        await self.carries_on()
        return self

    async def __aexit__(self, failure, *_):
        self._stopping = True
        for task in self._tasks if failure else ():
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        assert not self.failures

    async def carries_on(self):
        """Wait until every client has finished the stream that it is in, and a whole new one."""
        before = list(self._done)
        await until(lambda: self.failures or all(now > then + 1 for now, then in zip(self._done, before, strict=True)))
        assert not self.failures

    async def _client(self, number):
        router = self._routers[number % len(self._routers)]
        while not self._stopping and not self.failures:
            path, prompt = self._random.choice(list(self._expected))
            try:
                assert await self._ask(router, path, prompt, self._token_ms) == self._expected[path, prompt]
            except Exception as error:
                self.failures.append(f"{router.name} {path}: {error!r}")
            self._done[number] += 1
            self.finished += 1

    async def _ask(self, router, path, prompt, token_ms):
        options = {"max_tokens": self._tokens, "stream_options": {"include_usage": True}, "headers": self._headers}
        stream = await router.stream(self._model, prompt, path=path, fake={"token_ms": token_ms}, **options)
        await stream.rest()
        assert stream.done and not stream.errors, stream.errors
        assert len({event["id"] for event in stream.events}) == 1
        return stream.text, stream.events[-1]["usage"]


async def leader_among(managers):
    """The one manager that answers calls itself."""

    async def leads(manager):
        with suppress(aiohttp.ClientError, TimeoutError):
            return (await asyncio.wait_for(manager.get("/leader/workers", role="manager"), 2)).status == 200

    async def leaders():
        answers = await asyncio.gather(*map(leads, managers))
        return [manager for manager, leading in zip(managers, answers, strict=True) if leading]

    [leader] = await until(leaders, every=0.1)
    return leader


class Edits:
    """Registers and deletes models that need no engine, and remembers what was acknowledged."""

    def __init__(self):
        self.present = set()
        self.absent = set()
        self._count = 0

    async def add(self, router):
        self._count += 1
        alias = f"edit-{self._count}"
        reply = await router.post("/admin/models/register", {"alias": alias, "fake": True, "min_replicas": 0})
        return self._note(reply, alias, self.present)

    async def remove(self, router, alias):
        self.present.remove(alias)
        return self._note(await router.call("DELETE", f"/admin/models/{alias}"), alias, self.absent)

    async def check(self, router):
        async def listed():
            return (await router.get("/admin/models")).json.get("models")

        aliases = {model["alias"] for model in await until(listed)}
        assert self.present <= aliases
        assert not self.absent & aliases

    def _note(self, reply, alias, acknowledged):
        if reply.status < 300:
            acknowledged.add(alias)
        else:
            assert reply.error == (503, "manager_unavailable"), reply
        return reply.status < 300
