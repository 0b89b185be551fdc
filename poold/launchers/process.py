"""Runs an engine as a process session that outlives poold, and that the next poold can adopt."""

import asyncio
import errno
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, ClassVar, Protocol, Self

from poold.domain.failures import EngineFailure, Retry
from poold.launchers import procfs
from poold.launchers.base import Handle
from poold.net.address import Address
from poold.util.tasks import restart_on_error, within
from poold.util.threads import in_own_thread

# The shell waits for a line before it becomes the engine, and exits if poold dies first. So no engine
# ever runs whose pid is not on disk.
_GATE = ("/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "poold-engine")
_POLL_WITHOUT_PIDFD_S = 0.25
_MAPS_TIMEOUT_S = 5


class ProcessLauncher:
    name: ClassVar[str] = "process"
    handle_version: ClassVar[int] = 1

    async def start(self, argv: Sequence[str], env: Mapping[str, str], log: Path) -> "ProcessGroup":
        return await in_own_thread(ProcessGroup.spawn, argv, env, log)

    async def adopt(self, handle: Handle, log: Path) -> "ProcessGroup | None":
        return await in_own_thread(ProcessGroup.adopt, handle, log)


class Child(Protocol):
    """What only the starter of a process has: its gate and its exit code."""

    stdin: IO[bytes] | None

    def poll(self) -> int | None: ...


class ProcessGroup:
    """A `RunningEngine`. Its blocking calls get threads of their own, so that no signal waits behind a hung read."""

    def __init__(self, handle: Handle, child: Child | None = None) -> None:
        self.handle = handle
        self.exited = False
        """The session's first process has ended. Others may live on."""
        self._child = child
        self._shared_memory: set[str] = set()
        self._exit = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    @classmethod
    def spawn(cls, argv: Sequence[str], env: Mapping[str, str], log: Path) -> Self:
        """The program runs only after `release`. This blocks."""
        with log.open("ab") as output:
            child = subprocess.Popen(
                [*_GATE, *argv],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )
        stat = procfs.stat(child.pid)
        assert stat, "an unreaped child stays in /proc"
        return cls(Handle(child.pid, stat.started, procfs.boot_id()), child)

    @classmethod
    def adopt(cls, handle: Handle, log: Path) -> Self | None:
        """The group that `handle` names, if any of it provably lives. This blocks."""
        if handle.boot_id != procfs.boot_id():
            return None
        if leader := procfs.stat(handle.pid):
            return cls(handle) if leader.started == handle.started else None
        # The leader is gone, and its pid may have been reused for another session. Only our own orphans write to our
        # log.
        orphans = procfs.in_sessions({handle.pid})
        return cls(handle) if any(str(log.resolve()) in procfs.open_files(each.pid) for each in orphans) else None

    @property
    def session(self) -> int:
        return self.handle.pid

    def release(self) -> None:
        if self._child and self._child.stdin:
            with suppress(OSError), self._child.stdin as gate:
                gate.write(b"\n")

    def watch(self, on_exit: Callable[[], None]) -> None:
        self._watcher = asyncio.create_task(self._watch(on_exit))

    def unwatch(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._child and self._child.stdin:
            # An engine that has not been released exits, as it would if this process died.
            self._child.stdin.close()

    def leader_lives(self) -> bool:
        stat = procfs.stat(self.handle.pid)
        return stat is not None and stat.started == self.handle.started and not stat.gone

    @property
    def ending(self) -> str:
        """How the first process ended, which only its parent can know."""
        code = self._child.poll() if self._child else None
        if code is None:
            return "exited"
        if code == -signal.SIGKILL:
            return "was killed by SIGKILL, which the kernel sends when the host runs out of memory"
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def holds(self, sockets: set[str]) -> bool:
        """Whether the group's processes hold all these sockets. This blocks."""
        return sockets <= {file for pid in self._members() for file in procfs.open_files(pid)}

    def resident_bytes(self) -> int:
        """This blocks."""
        return sum(each.resident_bytes for each in procfs.in_sessions({self.handle.pid}))

    def note_shared_memory(self) -> None:
        """Note the group's files in /dev/shm, which a killed process would leave behind. This blocks."""
        self._shared_memory.update(file for pid in self._members() for file in procfs.shared_memory_files(pid))

    async def is_running(self) -> bool:
        return await in_own_thread(self.leader_lives)

    async def until_listening(self, address: Address) -> None:
        """This asks the kernel and does not connect, so that no byte goes to another program on that port."""
        sockets = await listeners_at(address)
        if not address.socket and not await in_own_thread(self.holds, sockets):
            raise EngineFailure(f"Another program took the engine's port {address.port}.")

    async def note_ready(self) -> None:
        await _best_effort(self.note_shared_memory)

    async def ram_bytes(self) -> int:
        return await in_own_thread(self.resident_bytes)

    async def share(self, folder: str) -> str:
        return folder

    async def terminate(self, grace_s: float) -> None:
        if self._child and self._child.stdin:
            self._child.stdin.close()
        await self.note_ready()
        if grace_s and not self.exited:
            await in_own_thread(self._signal, signal.SIGTERM)
            with suppress(TimeoutError):
                await within(self._exit.wait(), grace_s)
        pause_s = 0.002
        while await in_own_thread(self._signal, signal.SIGKILL):
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, 0.5)
        self.unwatch()
        if self._child:
            self._child.poll()
        else:
            self._reap()
        await _best_effort(self._remove_shared_memory)

    def _reap(self) -> None:
        """After a restart in place, an adopted engine is still this process's child."""
        leader = procfs.stat(self.handle.pid)
        if leader and leader.started == self.handle.started:
            with suppress(ChildProcessError):
                os.waitpid(leader.pid, os.WNOHANG)

    def _members(self) -> list[int]:
        leader = procfs.stat(self.handle.pid)
        if leader and leader.started != self.handle.started:
            # The kernel reuses a pid only when its session is empty, so none of our processes is left.
            return []
        return [each.pid for each in procfs.in_sessions({self.handle.pid})]

    def _signal(self, number: signal.Signals) -> bool:
        members = self._members()
        for pid in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return bool(members)

    def _remove_shared_memory(self) -> None:
        left = {file for file in self._shared_memory if Path(file).exists()}
        if left:
            left.difference_update(*map(procfs.shared_memory_files, procfs.pids()))
        for file in left:
            with suppress(OSError):
                Path(file).unlink()

    async def _may_live(self) -> bool:
        try:
            return await self.is_running()
        except OSError:
            return True

    @restart_on_error
    async def _watch(self, on_exit: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        try:
            descriptor = os.pidfd_open(self.handle.pid)
        except (OSError, AttributeError):
            while await self._may_live():
                await asyncio.sleep(_POLL_WITHOUT_PIDFD_S)
        else:
            loop.add_reader(descriptor, self._exit.set)
            try:
                await self._exit.wait()
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
        self.exited = True
        self._exit.set()
        on_exit()


async def listeners_at(address: Address) -> set[str]:
    """Waits until there are any."""
    began = time.monotonic()
    find = partial(_socket_at, address.socket) if address.socket else partial(procfs.listeners, address.port)
    while not (sockets := await in_own_thread(find)):
        await asyncio.sleep(min(0.02 + (time.monotonic() - began) / 50, 0.5))
    return sockets


def _socket_at(path: str) -> set[str]:
    """No other program can be in an engine's private folder, so connecting is safe."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        refusal = probe.connect_ex(path)
    if refusal == errno.EACCES:
        message = f"poold's user may not open the socket {path}. Run the server as that user, or give it a port."
        raise EngineFailure(message, Retry.NEVER)
    return set() if refusal else {path}


async def _best_effort(read_maps: Callable[[], None]) -> None:
    """Reading a process's memory maps blocks while that process waits for a hung disk."""
    with suppress(TimeoutError):
        await within(in_own_thread(read_maps), _MAPS_TIMEOUT_S)
