"""Twenty times `poold restart` under load, on one host and on a remote worker, with a stream that outlasts them all.

The engines are fake. No client tries a request again.
"""

import asyncio
import sys
import time
from collections import Counter
from subprocess import DEVNULL

from benchmarks.support import harness
from benchmarks.support.harness import progress
from tests.support.pool import Nodes, say
from tests.support.waiting import until

TOKENS = 20
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
KINDS = {
    "stream": ("/v1/chat/completions", {"stream": True}),
    "Anthropic stream": ("/v1/messages", {"stream": True}),
    "tool call": ("/v1/chat/completions", {"stream": True, "tools": TOOLS, "tool_choice": "required"}),
    "unstreamed": ("/v1/chat/completions", {}),
}


class Load:
    def __init__(self, router):
        self.answered, self.failures, self.longest_wait_s, self.stopping = Counter(), [], 0, False
        self._router = router

    async def client(self, kind, token_ms):
        path, fields = KINDS[kind]
        body = {"model": "m", "messages": say("Hi"), "max_tokens": TOKENS, "fake": {"token_ms": token_ms}, **fields}
        while not self.stopping:
            began = time.monotonic()
            try:
                async with self._router.session.post(self._router.url() + path, json=body) as reply:
                    wait_s = time.monotonic() - began - (0 if fields else TOKENS * token_ms / 1000)
                    text = await reply.text()
                assert reply.status == 200 and '"error"' not in text, text
                assert not fields or "[DONE]" in text or "message_stop" in text, text
                self.longest_wait_s = max(self.longest_wait_s, wait_s)
                self.answered[kind] += 1
            except Exception as error:
                self.failures.append(f"{kind}: {error!r}")
            await asyncio.sleep(0.05)


async def restart_under_load(router, restarted, count):
    await router.register("m")
    instance, load = await restarted.instance("m"), Load(router)
    lasting = await router.stream("m", max_tokens=TOKENS, fake={"hold_after": 1})
    command = [sys.executable, "-m", "poold", "restart", f"--config={restarted.config_file}"]
    async with asyncio.TaskGroup() as group:
        for kind in KINDS:
            for token_ms in (2, 20, 200):
                group.create_task(load.client(kind, token_ms))
        for _ in range(count):
            restarting = await asyncio.create_subprocess_exec(*command, stdout=DEVNULL, stderr=DEVNULL)
            assert await restarting.wait() == 0
        load.stopping = True
    await restarted.release(instance)
    if not (await lasting.rest()).done or lasting.errors:
        load.failures.append("The long stream was cut.")
    await until(lambda: not list(restarted.state_dir.glob("draining-*")))
    counted = sum(row["requests"] for row in (await router.get("/admin/usage"))["usage"])
    assert (await restarted.instance("m"))["pid"] == instance["pid"]
    for failure in load.failures:
        progress(failure)
    sent = load.answered.total() + 1
    return sent, len(load.failures), abs(counted - sent), load.longest_wait_s


async def measure(options, folder, report):
    nodes, runs = Nodes(folder), {}
    try:
        progress("one host")
        node = await nodes()
        runs["one host"] = await restart_under_load(node, node, options.restarts)
        progress("a remote worker")
        runs["a remote worker"] = await restart_under_load(*await nodes.cluster(1), options.restarts)
    finally:
        for node in nodes.all:
            await node.close()
    titles = ("Requests", "Failed", "Miscounted in usage", "Longest wait in s")
    report.table("Restarted", {title: {name: run[at] for name, run in runs.items()} for at, title in enumerate(titles)})
    for at, most in ((1, 0), (2, 0), (3, 2)):
        report.target(titles[at], max(run[at] for run in runs.values()), most=most)
    report.target("Tracebacks in the logs", sum(node.log.count("Traceback") for node in nodes.all), most=0)


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=1)
    parser.add_argument("--restarts", type=int, default=20)
    return harness.run("restarts", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
