"""A cluster of real etcd processes, whose members can be killed, frozen and restarted."""

import asyncio
import base64
import signal
import subprocess

import aiohttp

from tests.support.programs import program
from tests.support.waiting import free_ports, until


class EtcdCluster:
    """Use it with `async with`, or call `start` and `stop`. Members are named by their index.

    `hosts` gives each member's address, and `prefixes` the words before its command, such as
    `["ip", "netns", "exec", NAME]`. The test must be able to reach those addresses.
    `flags` go to every etcd. Where they turn TLS on, `ssl` is the context to call it with.
    """

    def __init__(self, tmp_path, members=3, *, hosts=None, prefixes=None, flags=(), ssl=None):
        self._etcd = program("etcd", "install the package etcd-server")
        self._folder = tmp_path / "etcd"
        self._prefixes = prefixes or [()] * members
        self._flags = flags
        self._ssl = ssl
        self.members = range(members)
        hosts = hosts or ["127.0.0.1"] * members
        scheme = "https" if ssl else "http"
        ports = iter(free_ports(2 * members))
        self.endpoints = [f"{scheme}://{host}:{next(ports)}" for host in hosts]
        self._peers = [f"http://{host}:{next(ports)}" for host in hosts]
        self._processes = {}

    async def __aenter__(self):
        try:
            await self.start()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        """Start every member that is not running, on the data that it had, and wait until all serve."""
        await self._start([member for member in self.members if member not in self._processes])

    async def stop(self):
        await asyncio.gather(*map(self.kill, list(self._processes)))

    async def restart_all(self):
        await self.stop()
        await self.start()

    async def kill(self, member):
        if process := self._processes.pop(member, None):
            process.kill()
            await asyncio.to_thread(process.wait)

    async def restart(self, member):
        await self.kill(member)
        await self._start([member])

    def freeze(self, member):
        self._processes[member].send_signal(signal.SIGSTOP)

    def thaw(self, member):
        self._processes[member].send_signal(signal.SIGCONT)

    async def leader(self):
        """The member that leads etcd itself."""

        async def leaders():
            return [member for member in self._processes if await self._leads(member)]

        return (await until(leaders))[0]

    async def call(self, method, member=0, *, timeout=30, **fields):
        """Post to a member's JSON gateway, and return its reply or error. Bytes are sent as base64."""
        body = {
            name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for name, value in fields.items()
        }
        url = f"{self.endpoints[member]}/v3/{method}"
        async with (
            asyncio.timeout(timeout),
            aiohttp.ClientSession() as session,
            session.post(url, json=body, ssl=self._ssl or True) as response,
        ):
            return await response.json()

    async def put(self, key, value):
        assert "header" in await self.call("kv/put", key=key.encode(), value=value.encode())

    async def delete(self, key):
        assert "deleted" in await self.call("kv/deleterange", key=key.encode())

    async def get(self, key, **options):
        return await self.call("kv/range", key=key.encode(), **options)

    async def _probe(self, method, member, **fields):
        try:
            return await self.call(method, member, timeout=1, **fields)
        except (aiohttp.ClientError, OSError):
            return {}

    async def _leads(self, member):
        status = await self._probe("maintenance/status", member)
        return "leader" in status and status["leader"] == status["header"]["member_id"]

    async def _start(self, members):
        self._folder.mkdir(parents=True, exist_ok=True)
        for member in members:
            with self._log(member).open("ab") as log:
                self._processes[member] = subprocess.Popen(self._command(member), stdout=log, stderr=log)
        for member in members:
            await until(lambda member=member: self._serves(member), every=0.1)

    async def _serves(self, member):
        assert self._processes[member].poll() is None, self._log(member).read_text()[-2000:]
        return "header" in await self._probe("kv/range", member, key=b"a read needs the quorum")

    def _log(self, member):
        return self._folder / f"{member}.log"

    def _command(self, member):
        cluster = ",".join(f"m{index}={peer}" for index, peer in enumerate(self._peers))
        return [
            *self._prefixes[member],
            self._etcd,
            f"--name=m{member}",
            f"--data-dir={self._folder / str(member)}",
            f"--listen-client-urls={self.endpoints[member]}",
            f"--advertise-client-urls={self.endpoints[member]}",
            f"--listen-peer-urls={self._peers[member]}",
            f"--initial-advertise-peer-urls={self._peers[member]}",
            f"--initial-cluster={cluster}",
            *self._flags,
        ]
