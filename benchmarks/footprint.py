"""poold's start time, its cost when idle, and its memory under many open or stalled streams."""

import asyncio
import json
import socket
import statistics
import sys
import time
from urllib.parse import urlsplit

import aiohttp

from benchmarks.support import harness, proxies
from benchmarks.support.harness import API_KEY, cpu_s, poold, progress, resident_mb
from benchmarks.support.proxies import CHAT, chat, pace
from tests.support.waiting import until

INSTANCES = 20
IDLE_S = 30
STREAMS, PROMPT_BYTES, TOKENS = 5000, 4096, 1000
STALLED, STALLED_S = 100, 10


async def start_s(folder, repeat):
    """From launching all three roles on a new state folder to the router's first answer."""
    began = time.monotonic()
    async with poold(folder, f"start-{repeat}") as node:
        assert (await node.get("/v1/models")).status == 200
        return time.monotonic() - began


async def idle(folder):
    async with poold(folder, "idle", worker={"simulated_gpus": [80] * 4}) as node:
        for number in range(INSTANCES):
            await node.register(f"model-{number}", memory_gib=10)
            assert (await node.chat(f"model-{number}")).status == 200
        await asyncio.sleep(2)
        before_s = cpu_s(node.process.pid)
        await asyncio.sleep(IDLE_S)
        return resident_mb(node.process.pid), (cpu_s(node.process.pid) - before_s) / IDLE_S * 100


class Reader(asyncio.Protocol):
    def __init__(self):
        self.size = 0

    def data_received(self, data):
        self.size += len(data)


def open_stream(proxy, seed):
    body = json.dumps(chat(PROMPT_BYTES, seed, stream=True))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: {len(body)}"
    sock = socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port))
    sock.sendall(f"{head}\r\n\r\n{body}".encode())
    return sock


async def until_still(session, proxy, streams, received):
    """Wait until that many streams are open, and neither the backends nor `received()` move any more."""
    last = None

    async def still():
        nonlocal last
        before, last = last, (*await pace(session, proxy.engines), received())
        return before == last and last[1] == streams

    await until(still, timeout=300, every=1)


async def many_streams(folder, session):
    """The peak, until every stream has had all its tokens and is still open."""
    async with proxies.one_host(folder, "streams") as proxy:
        await pace(session, proxy.engines, step_s=0.2, tokens=TOKENS, tokens_a_step=10, hold=True)
        connect = asyncio.get_running_loop().create_connection
        clients = [await connect(Reader, sock=open_stream(proxy, seed)) for seed in range(STREAMS)]
        await until_still(session, proxy, STREAMS, lambda: sum(reader.size for _, reader in clients))
        assert min(reader.size for _, reader in clients) > 150 * TOKENS
        for transport, _ in clients:
            transport.abort()
        return resident_mb(*proxy.pids, peak=True)


async def stalled_readers(folder, session):
    """Endless streams to clients that read nothing: once the buffers are full, and a while later."""
    async with proxies.one_host(folder, "stalled", router={"client_stall_timeout_s": 3600}) as proxy:
        await pace(session, proxy.engines, step_s=0.001, tokens=10**9, tokens_a_step=50)
        clients = [open_stream(proxy, seed) for seed in range(STALLED)]
        await until_still(session, proxy, STALLED, lambda: None)
        full = resident_mb(*proxy.pids)
        await asyncio.sleep(STALLED_S)
        later = resident_mb(*proxy.pids)
        for sock in clients:
            sock.close()
        return full, later


async def measure(options, folder, report):
    ready_s = statistics.median([await start_s(folder, repeat) for repeat in range(options.repeats)])
    progress("idling")
    idle_mb, idle_percent = await idle(folder)
    async with aiohttp.ClientSession() as session:
        progress("opening streams")
        busy_mb = await many_streams(folder, session)
        progress("stalling readers")
        full_mb, later_mb = await stalled_readers(folder, session)
    memory = {
        f"poold, idle with {INSTANCES} instances": idle_mb,
        f"poold, {STALLED} stalled readers": later_mb,
        f"poold, {STREAMS:,} open streams": busy_mb,
    }
    report.table("State", {"MB resident": memory})
    report.target("Seconds until ready", ready_s, most=1.5)
    report.target(f"Percent of a core, idle with {INSTANCES} instances", idle_percent, most=1)
    report.target("MB resident, idle", idle_mb, most=90)
    report.target(f"MB resident at the peak, {STREAMS:,} open streams", busy_mb, most=400)
    report.target(f"MB gained in {STALLED_S} s, {STALLED} stalled readers", later_mb - full_mb, most=1)


def main(argv=None):
    return harness.run("footprint", measure, harness.parser_for(__doc__, repeats=7).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
