"""Starts poold and its peers in front of the cheap backend."""

import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
from attrs import frozen

from benchmarks.support import backend
from benchmarks.support.harness import API_KEY, AUTHORIZATION, pinned, poold
from tests.support.programs import TOOLS
from tests.support.waiting import free_ports, until

# With one, no router would have a choice to make.
REPLICAS = 2
CHAT = "/v1/chat/completions"

_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 1000000000; client_max_body_size 16m; client_body_buffer_size 2m;
    client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream engines {{ {servers} keepalive 256; keepalive_requests 1000000000; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }}
    }}
}}
"""


@frozen
class Proxy:
    url: str
    pids: tuple[int, ...]
    engines: tuple[str, ...]
    key: str = API_KEY


def chat(size, seed=0, **fields):
    """A request of about `size` bytes, whose first fifth all requests share."""

    def words(count, seed):
        return random.Random(seed).randbytes(count * 3 // 7).hex(" ", 3)

    messages = [
        {"role": "system", "content": words(size // 5, "system")},
        {"role": "user", "content": words(size - size // 5, seed)},
    ]
    return {"model": backend.MODEL, "messages": messages, **fields}


async def pace(session, engines, **changes):
    """Change how the backends stream. Return the tokens that they have sent, and their open streams."""
    states = []
    for engine in engines:
        async with session.post(engine + "/pace", json=changes) as reply:
            states.append(await reply.json())
    return sum(state["sent"] for state in states), sum(state["streams"] for state in states)


def _worker_tables():
    command = pinned([sys.executable, backend.__file__], measured=False)
    return {"vllm": {"command": command}, "worker": {"simulated_gpus": [24] * REPLICAS}}


async def _serve(router, *others):
    fields = {"model_path": backend.__file__, "memory_gib": 1, "min_replicas": REPLICAS, "capacity": 10_000}
    model = await router.register(backend.MODEL, fake=False, **fields)
    engines = tuple(f"http://127.0.0.1:{instance['port']}" for instance in model["instances"])
    made = await router.post("/admin/keys", {"name": "bench", "budget": {"tokens": 10**15, "period": "month"}})
    return Proxy(router.url(), tuple(node.process.pid for node in (router, *others)), engines, made["key"])


@asynccontextmanager
async def one_host(folder, name="one", **tables):
    async with poold(folder, name, measured=True, **_worker_tables(), **tables) as node:
        yield await _serve(node)


@asynccontextmanager
async def two_hosts(folder):
    async with poold(folder, "head", role="router,manager", measured=True) as head:
        cluster = {"managers": [head.url("manager")]}
        async with poold(folder, "far", role="worker", measured=True, cluster=cluster, **_worker_tables()) as far:
            yield await _serve(head, far)


def find(name):
    search = os.pathsep.join([str(TOOLS / "peers" / name / "bin"), os.environ.get("PATH", ""), "/usr/sbin"])
    how = "install it with your package manager" if name in ("nginx", "wrk") else "run scripts/install-peers"
    return shutil.which(name, path=search) or sys.exit(f"{name} is missing: {how}.")


def nginx(folder, session, engines):
    (port,) = free_ports(1)
    servers = " ".join(f"server {engine.removeprefix('http://')};" for engine in engines)
    config = folder / "nginx.conf"
    config.write_text(_NGINX.format(folder=folder, servers=servers, port=port))
    return _peer([find("nginx"), "-e", "stderr", "-c", config], port, folder, session, engines)


def rust_router(name, policy, folder, session, engines):
    port, metrics_port = free_ports(2)
    command = [find(name), *(["launch", "--disable-tokenizer-autoload"] if name == "smg" else [])]
    command += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1"]
    command += [f"--prometheus-port={metrics_port}", f"--policy={policy}", "--log-level=error"]
    return _peer([*command, "--worker-urls", *engines], port, folder, session, engines)


@asynccontextmanager
async def _peer(command, port, folder, session, engines):
    url, log_file = f"http://127.0.0.1:{port}", folder / f"peer-{port}.log"
    quiet = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true"}
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            pinned(command, measured=True), stdout=log, stderr=log, cwd=folder, env=os.environ | quiet, process_group=0
        )

    async def relays():
        if process.poll() is not None:
            sys.exit(f"{command[0]} exited:\n{log_file.read_text()[-2000:]}")
        with suppress(aiohttp.ClientError):
            async with session.post(url + CHAT, json=chat(100), headers=AUTHORIZATION) as reply:
                return reply.status == 200

    try:
        await until(relays, every=0.2)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        if exposed := [each.laddr for one in family for each in one.net_connections() if each.laddr.ip != "127.0.0.1"]:
            sys.exit(f"{command[0]} has sockets beyond loopback: {exposed}")
        yield Proxy(url, tuple(each.pid for each in family), engines)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
