"""systemd's protocols, on real sockets. The tests play systemd's part."""

import asyncio
import json
import re
import signal
import socket
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.commands import poold
from tests.support.pool import say
from tests.support.programs import program
from tests.support.waiting import free_port, until

POOLD = [sys.executable, "-m", "poold"]


class Notices:
    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.setblocking(False)
        self.seen = []
        # The kernel queues only a few datagrams.
        asyncio.get_running_loop().add_reader(self.socket, self._read)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        asyncio.get_running_loop().remove_reader(self.socket)
        self.socket.close()

    def having(self, name):
        self._read()
        return [notice for notice in self.seen if name in notice]

    def _read(self):
        with suppress(BlockingIOError):
            while True:
                self.seen.append(dict(line.split("=", 1) for line in self.socket.recv(4096).decode().splitlines()))


@pytest.fixture
def hold():
    """Opens a listening socket, which a node is given at each start."""
    opened = []

    def hold(node, address=None):
        opened.append(
            sock := socket.create_server(address or ("127.0.0.1", node.config["router"]["port"]), backlog=4096)
        )
        node.pass_fds = [sock.fileno()]
        node.command = ["bash", "-c", f'LISTEN_PID=$$ exec "$@" 3<&{sock.fileno()}', "-", *POOLD]
        node.env |= {"LISTEN_FDS": "1", "LISTEN_FDNAMES": "poold.socket"}
        return sock

    yield hold
    for sock in opened:
        sock.close()


@pytest.mark.parametrize("kind", ["path", "abstract"])
async def test_readiness_reloads_and_the_stop_are_announced(nodes, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    address = "notify" if kind == "path" else f"@poold-test-{free_port()}"
    with Notices(address) as notices:
        env = {"NOTIFY_SOCKET": f"../{address}" if kind == "path" else address}
        node = nodes.make(env=env, node={"drain_timeout_s": 500})
        node.launch()

        [ready] = await until(lambda: notices.having("READY"))
        socket.create_connection(("127.0.0.1", node.config["router"]["port"])).close()
        assert node.url() in ready["STATUS"]

        node.config_file.write_text('"MAINPID=1\\n" = 1')
        node.process.send_signal(signal.SIGHUP)
        await until(lambda: len(notices.having("READY")) == 2)
        assert notices.having("RELOADING") and "reload failed" in notices.seen[-1]["STATUS"]

        assert await node.exit(signal.SIGTERM) == 0
        assert int(notices.having("STOPPING")[0]["EXTEND_TIMEOUT_USEC"]) > 500e6
        assert not notices.having("WATCHDOG") and not notices.having("MAINPID")


async def test_the_watchdog_is_fed_also_during_a_drain_and_engines_inherit_nothing(nodes, hold):
    with Notices(address := f"@poold-test-{free_port()}") as notices:
        node = nodes.make(env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "100000"}, models={"m": {"fake": True}})
        held = hold(node)
        await node.start()
        stream = await node.stream("m", fake={"hold_after": 1})
        instance = await node.instance("m")

        assert not [name for name in (await node.engine("m"))["env"] if name.startswith(("NOTIFY", "WATCH", "LISTEN"))]
        ours = Path(f"/proc/self/fd/{held.fileno()}").readlink()
        assert ours not in [
            each.readlink() for each in Path(f"/proc/{instance['pid']}/fd").glob("[3-9]") if each.exists()
        ]

        node.process.send_signal(signal.SIGTERM)
        await until(lambda: notices.having("STOPPING"))
        fed = len(notices.having("WATCHDOG"))
        await until(lambda: len(notices.having("WATCHDOG")) > fed + 3)
        await node.release(instance)
        assert (await stream.rest()).done and await node.exit() == 0


async def test_variables_meant_for_another_process_are_ignored(nodes):
    with Notices(address := f"@poold-test-{free_port()}") as notices:
        foreign = {"WATCHDOG_USEC": "1000", "WATCHDOG_PID": "1", "LISTEN_FDS": "1", "LISTEN_PID": "1"}
        node = await nodes(env=foreign | {"NOTIFY_SOCKET": address})

        assert (await node.get("/health")).status == 200
        assert not notices.having("WATCHDOG")


async def test_systemds_own_tool_activates_it_with_the_first_request(nodes):
    activate = program("systemd-socket-activate", "install systemd")
    node = nodes.make()
    listen = [f"--listen=127.0.0.1:{node.config[role]['port']}" for role in ("worker", "router")]
    node.command = [activate, *listen, "--setenv=PYTHONPATH", *POOLD]
    node.launch()
    await until(lambda: node.log.count("Listening on") == 2)

    reader, writer = await asyncio.open_connection("127.0.0.1", node.config["router"]["port"])
    writer.write(b"GET /health HTTP/1.0\r\n\r\n")

    assert b'"role":"router"' in await reader.read()
    writer.close()
    await node.up()
    assert (await node.get("/health", role="worker"))["worker_id"] == node.name


async def test_a_held_socket_beyond_loopback_needs_keys_whatever_the_config_says(nodes, hold):
    node = nodes.make()
    hold(node, ("0.0.0.0", free_port()))

    node.launch()

    assert await node.exit() == 2
    assert "router.api_keys" in node.log and "systemctl edit poold.socket" in node.log


async def test_a_request_that_outlasts_the_drain_gets_an_explicit_error(nodes, hold):
    node = nodes.make(node={"drain_timeout_s": 0.3}, models={"m": {"fake": True}})
    hold(node)
    await node.start()
    stream = await node.stream("m", fake={"hold_after": 1})

    assert await node.exit(signal.SIGUSR2) == 0

    assert "drain_timeout_s" in (await stream.rest()).errors[0]["message"]


class StrictClient:
    """Keeps its connection until told to close it, and never tries again: one closed under it is a failure."""

    def __init__(self, port):
        self._port, self._connection = port, None

    async def ask(self, path, body):
        self._connection = self._connection or await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = self._connection
        data = json.dumps(body).encode() if body else b""
        writer.write(b"%b %b HTTP/1.1\r\nHost: localhost\r\n" % (b"POST" if body else b"GET", path.encode()))
        writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        if length := re.search(r"content-length: (\d+)", head):
            reply = await reader.readexactly(int(length[1]))
        else:
            reply = await reader.readuntil(b"\r\n0\r\n\r\n")
            assert b"[DONE]" in reply
        assert head.startswith("http/1.1 200") and b'{"error"' not in reply, reply
        if "connection: close" in head:
            self.close()

    def close(self):
        if self._connection:
            self._connection[1].close()
        self._connection = None


@pytest.mark.slow
@pytest.mark.parametrize("has_systemd", [True, False])
async def test_restarts_under_load_fail_no_request_and_reload_no_model(nodes, hold, has_systemd):
    node = nodes.make(models={"m": {"fake": True, "fake_delay_ms": 40}})
    if has_systemd:
        hold(node)
    await node.start()
    await node.register("stored", fake_delay_ms=300)
    await node.running("m")
    pids = sorted(node.recorded_pids())
    answered, enough = Counter(), asyncio.Event()

    async def load(number, path, body, pause_s):
        client = StrictClient(node.config["router"]["port"])
        while not enough.is_set():
            await client.ask(path, body)
            answered[number] += 1
            await asyncio.sleep(pause_s)
        client.close()

    async def all_are_answered_again():
        before = answered.copy()
        await until(lambda: all(answered[n] > before[n] + 1 for n in range(len(clients))))

    chats = [{"model": model, "messages": say("Hi"), "stream": s} for model in ("m", "stored") for s in (True, False)]
    requests = [("/v1/chat/completions", body) for body in chats] + [("/v1/models", None), ("/admin/models", None)]
    clients = [(*request, pause_s) for request in requests for pause_s in (0.005, 0.05, 0.3)]
    async with asyncio.TaskGroup() as group:
        for number, client in enumerate(clients):
            group.create_task(load(number, *client))
        for in_place in (not has_systemd, True, not has_systemd):
            await all_are_answered_again()
            if in_place:
                await poold(node, "restart")
            else:
                assert await node.exit(signal.SIGUSR2) == 0
                await node.start()
        await all_are_answered_again()
        enough.set()

    assert sorted(node.recorded_pids()) == pids and node.log.count("poold is up") == 4
    print(f"{answered.total()} requests were answered.")
