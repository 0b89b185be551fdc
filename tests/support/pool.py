"""Real poold processes, and a client for them."""

import asyncio
import json
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import aiohttp
import openai
import tomli_w

from poold.daemon.control import running_pid
from poold.engines.llamacpp.engine import LlamaCpp
from tests.support.quick import forks
from tests.support.waiting import alive, free_ports, until

ROOT = Path(__file__).parents[2]


def merged(base, changes):
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


def say(text):
    return [{"role": "user", "content": text}]


class Reply:
    def __init__(self, status, headers, body):
        self.status, self.headers, self.body = status, headers, body

    def __repr__(self):
        return f"<{self.status} {self.body[:600]!r}>"

    def __getitem__(self, key):
        return self.json[key]

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """The status and code of an error, whose shape is checked on the way."""
        assert set(self.json["error"]) == {"message", "type", "param", "code"}, self
        return self.status, self.json["error"]["code"]

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def text(self):
        assert self.status == 200, self
        choice = self["choices"][0]
        return choice["message"]["content"] if "message" in choice else choice["text"]


class Stream:
    """A streamed reply that is read event by event."""

    def __init__(self, response):
        self.response = response
        self.events = []
        self.done = False
        self.keep_alives = 0
        self._buffer = b""

    async def next(self):
        """The next event's JSON, or None at the end."""
        while b"\n\n" not in self._buffer:
            if not (data := await self.response.content.readany()):
                assert not self._buffer, "the stream ended inside an event"
                return None
            self._buffer += data
        event, _, self._buffer = self._buffer.partition(b"\n\n")
        if event.startswith((b":", b"event: ping")):
            self.keep_alives += 1
            return await self.next()
        data = event.rpartition(b"data: ")[2] if not event.startswith(b"data: ") else event[6:]
        if data == b"[DONE]":
            self.done = True
            return await self.next()
        self.events.append(json.loads(data))
        return self.events[-1]

    async def read(self, count):
        for _ in range(count):
            assert await self.next() is not None
        return self

    async def rest(self):
        while await self.next() is not None:
            pass
        return self

    def close(self):
        self.response.close()

    @property
    def instance(self):
        return self.response.headers["X-Poold-Instance"]

    @property
    def errors(self):
        return [event["error"] for event in self.events if event.get("error")]

    @property
    def text(self):
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        return "".join((each["delta"].get("content") if "delta" in each else each["text"]) or "" for each in choices)


class Node:
    """One daemon with a folder and ports of its own. Keyword arguments are the tables of its config file."""

    def __init__(self, folder, name="node", *, role="all", env=None, command=None, engine_ports=24, **tables):
        self.folder = Path(folder)
        self.name = name
        self.role = role
        self.env = env or {}
        self.command = command or [sys.executable, "-m", "poold"]
        ports = free_ports(4 + engine_ports)
        self.state_dir = self.folder / "state"
        self.config = merged(
            {
                "node": {"id": name, "state_dir": str(self.state_dir)},
                "router": {"port": ports[0]},
                "manager": {"port": ports[1]},
                "worker": {"port": ports[2], "engine_ports": [ports[4], ports[-1]], "restart_backoff_s": 0.05},
            },
            tables,
        )
        self.config_file = self.folder / "poold.toml"
        self.log_file = self.folder / "poold.log"
        self.pass_fds = ()
        self.process = None
        self.session = None
        self.ssl = True
        self._engines = set()

    # The process.

    def write_config(self, **changes):
        self.config = merged(self.config, changes)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config_file.write_text(tomli_w.dumps(self.config))

    def launch(self, *args):
        self.write_config()
        # Without cached bytecode, each daemon and engine takes twice as long to start.
        unwanted = ("POOLD_", "PYTHONDONTWRITEBYTECODE")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self.process = forks.start(
                [*self.command, f"--role={self.role}", f"--config={self.config_file}", *args],
                log=log,
                root=ROOT,
                cwd=self.folder,
                pass_fds=self.pass_fds,
                env=inherited | {"PYTHONPATH": str(ROOT)} | self.env,
            )

    async def start(self, *args):
        self.launch(*args)
        return await self.up()

    def connect(self):
        self.session = self.session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self.ssl), timeout=aiohttp.ClientTimeout()
        )

    async def up(self):
        self.connect()

        def is_up():
            assert self.process.poll() is None, self.log
            return b"poold is up" in self.log_file.read_bytes()[self._log_start :]

        await until(is_up)
        return self

    @asynccontextmanager
    async def visit(self, aliases, timeout=60):
        """For a node that outlives one test, and so its event loop: a client, and these models running."""
        await self.up()
        try:
            for alias in aliases:
                await self.running(alias, timeout=timeout)
            yield self
        finally:
            await self.session.close()
            self.session = None

    async def exit(self, number=None):
        """Send a signal, if one is given, and return the exit code."""
        self._engines |= set(self.recorded_pids())
        if number:
            self.process.send_signal(number)
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    async def restart(self, number=signal.SIGKILL):
        await self.exit(number)
        return await self.start()

    def kill_engines(self):
        for pid in self._engines | set(self.recorded_pids()):
            if processes_in(pid) and self._wrote_to_my_logs(pid):
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)

    async def close(self):
        if self.session:
            await self.session.close()
        if self.process and self.process.poll() is None:
            # A daemon that ran on would replace the engines.
            for pid in {self.process.pid, self.daemon_pid() or self.process.pid}:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            await self.exit(signal.SIGKILL)
        self.kill_engines()

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def records(self):
        found = []
        for path in (self.state_dir / "instances").glob("*.json"):
            with suppress(OSError, ValueError):
                found.append(json.loads(path.read_bytes())["data"])
        return found

    def daemon_pid(self):
        """After a restart, `process` only stands in for the daemon."""
        return running_pid(self.state_dir)

    def recorded_pids(self):
        return [record["process"]["pid"] for record in self.records() if record["process"]]

    def violations(self):
        """What the fake engines saw go wrong on the simulated GPUs."""
        path = self.state_dir / "simulated-gpus/violations"
        return path.read_text() if path.exists() else ""

    def _wrote_to_my_logs(self, session):
        for pid in processes_in(session):
            with suppress(OSError):
                if Path(f"/proc/{pid}/fd/1").readlink().is_relative_to(self.state_dir.resolve()):
                    return True
        return False

    # Its routes.

    def url(self, role="router"):
        host = self.config[role].get("host") or self.config["node"].get("host", "127.0.0.1")
        scheme = "https" if self.config.get("tls", {}).get("cert") else "http"
        return f"{scheme}://{'127.0.0.1' if host == '0.0.0.0' else host}:{self.config[role]['port']}"

    def headers(self, path, role="router"):
        router = self.config["router"]
        if role != "router":
            key = self.config.get("cluster", {}).get("token") or router.get("admin_key")
        else:
            is_admins = path.startswith(("/admin", "/metrics"))
            key = router.get("admin_key") if is_admins else next(iter(router.get("api_keys", ())), None)
        return {"Authorization": f"Bearer {key}"} if key else {}

    async def call(self, method, path, body=None, *, role="router", headers=None, **options):
        """Sends the right key, unless `headers` are given."""
        headers = self.headers(path, role) if headers is None else headers
        async with self.session.request(method, self.url(role) + path, json=body, headers=headers, **options) as reply:
            return Reply(reply.status, reply.headers, await reply.read())

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.call("POST", path, body, **options)

    def openai(self, key=None):
        key = key or next(iter(self.config["router"].get("api_keys", ())), "none")
        # If it is left open, the client's own pool closes itself on whatever loop runs when it is collected.
        pool = openai.DefaultAsyncHttpxClient()
        return openai.AsyncOpenAI(
            base_url=f"{self.url()}/v1", api_key=key, max_retries=0, timeout=600, http_client=pool
        )

    async def chat(self, model, text="Hello", *, headers=None, **fields):
        return await self.post(
            "/v1/chat/completions", {"model": model, "messages": say(text), **fields}, headers=headers
        )

    async def stream(self, model, text="Hello", *, path="/v1/chat/completions", headers=None, **fields):
        prompts = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
        body = {"model": model, "stream": True, **prompts.get(path, {"messages": say(text)}), **fields}
        headers = self.headers(path) if headers is None else headers
        response = await self.session.post(self.url() + path, json=body, headers=headers)
        assert response.status == 200, await response.read()
        return Stream(response)

    async def register(self, alias, *, fake=True, wait=True, **fields):
        reply = await self.post("/admin/models/register", {"alias": alias, "fake": fake, **fields})
        assert reply.status == 202, reply
        return await self.running(alias, fields.get("min_replicas", 1)) if wait else reply.json

    async def model(self, alias):
        return (await self.get(f"/admin/models/{quote(alias, safe='')}")).json

    async def admin(self, alias, action, body=None):
        return await self.post(f"/admin/models/{quote(alias, safe='')}/{action}", body)

    async def model_when(self, alias, condition, timeout=60):
        last = None

        async def holds():
            nonlocal last
            last = await self.model(alias)
            return "status" in last and condition(last) and last

        try:
            return await until(holds, timeout)
        except AssertionError:
            raise AssertionError(f"{alias} stayed {json.dumps(last, indent=1)}") from None

    async def running(self, alias, replicas=1, timeout=60):
        """The model, once exactly that many instances exist and all are RUNNING."""
        return await self.model_when(
            alias, lambda model: [each["status"] for each in model["instances"]] == ["RUNNING"] * replicas, timeout
        )

    async def instance(self, alias):
        """Fresh from this node's worker."""
        return (await self.get(f"/instances/{quote(alias, safe='')}/status", role="worker")).json

    async def instance_when(self, alias, timeout=60, **wanted):
        """Each wanted value is compared with the field, or called with it."""
        last = None

        async def holds():
            nonlocal last
            last = await self.instance(alias)
            fits = (
                key in last and (want(last[key]) if callable(want) else last[key] == want)
                for key, want in wanted.items()
            )
            return all(fits) and last

        try:
            return await until(holds, timeout)
        except AssertionError:
            raise AssertionError(f"{alias} stayed {json.dumps(last, indent=1)}") from None

    async def events(self, *kinds):
        events = (await self.get("/admin/events?limit=2000"))["events"]
        return [event for event in events if not kinds or event["kind"] in kinds]

    def engine_key(self, port):
        """The header for a direct call to one of this node's engines, or none if another server has that port."""
        keys = [record["key"] for record in self.records() if record["port"] == port and record.get("key")]
        return {"Authorization": f"Bearer {keys[0]}"} if keys else {}

    def direct(self, method, port, path, headers=None, **options):
        """A request to an engine, as poold would send it."""
        headers = self.engine_key(port) | (headers or {})
        if any(
            record["port"] == port and record["assignment"]["spec"].get("engine") == "llamacpp"
            for record in self.records()
        ):
            path = LlamaCpp(None, {}).path_prefix(headers["Authorization"].removeprefix("Bearer ")) + path
        return self.session.request(method, f"http://127.0.0.1:{port}{path}", headers=headers, **options)

    # The fake engine behind an instance, given as its report or its name on this node.

    async def engine(self, instance):
        async with self.session.get(await self._engine_url(instance) + "/fake/state") as reply:
            return await reply.json()

    async def engine_when(self, instance, **wanted):
        async def holds():
            state = await self.engine(instance)
            return all(state[key] == value for key, value in wanted.items()) and state

        return await until(holds)

    async def release(self, instance):
        async with self.session.post(await self._engine_url(instance) + "/fake/release") as reply:
            assert reply.status == 200

    async def _engine_url(self, instance):
        report = await self.instance(instance) if isinstance(instance, str) else instance
        return f"http://127.0.0.1:{report['port']}"


def processes_in(session):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getsid(int(entry.name)) == session and alive(int(entry.name)):
                found.append(int(entry.name))
    return found


class Nodes:
    """Makes nodes, and leaves no process of theirs behind."""

    TOKEN = "cluster-token-for-tests"

    def __init__(self, folder):
        self.folder = Path(folder)
        self.all = []

    def make(self, name=None, **options):
        name = name or f"node-{len(self.all) + 1}"
        # These nodes call no public host, and loading the system's CA bundle is a fifth of a start.
        options["env"] = {"SSL_CERT_FILE": ""} | options.get("env", {})
        self.all.append(Node(self.folder / f"{len(self.all) + 1}-{name}", name, **options))
        return self.all[-1]

    async def __call__(self, name=None, **options):
        return await self.make(name, **options).start()

    async def cluster(self, workers=2, *, head_role="router,manager", **tables):
        """A head, and workers that have joined it."""
        tables = merged({"cluster": {"token": self.TOKEN}}, tables)
        head = await self("head", role=head_role, **tables)
        joining = merged(tables, {"cluster": {"managers": [head.url("manager")]}})
        members = await asyncio.gather(*(self(f"w{n + 1}", role="worker", **joining) for n in range(workers)))

        async def joined():
            return len((await head.get("/admin/workers"))["workers"]) == workers + ("worker" in head_role)

        await until(joined)
        return head, *members

    async def close(self):
        for node in self.all:
            await node.close()
        for node in self.all:
            if node.log_file.exists():
                print(f"----- log of {node.name} -----\n{node.log[-12_000:]}")
        for node in self.all:
            assert not node.log_file.exists() or "Traceback" not in node.log, f"{node.name} logged a traceback"
