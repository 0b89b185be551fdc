"""An engine's processes: one session, which outlives poold and which the next poold can prove to be its own."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from poold.domain.tasks import within
from poold.worker import procfs
from poold.worker.record import ProcessId

# The shell waits for a line before it becomes the engine, and exits if poold dies first. So no engine
# ever runs whose pid is not on disk.
_GATE = ("/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "poold-engine")
_POLL_WITHOUT_PIDFD_S = 0.25


class ProcessGroup:
    def __init__(self, identity: ProcessId, child: subprocess.Popen[bytes] | None = None) -> None:
        self.identity = identity
        self.exited = False
        """Its first process has ended. Others may live on."""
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
        return cls(ProcessId(child.pid, stat.started, procfs.boot_id()), child)

    @classmethod
    def adopt(cls, identity: ProcessId, log: Path) -> Self | None:
        """The group that `identity` names, if any of it provably lives. This blocks."""
        if identity.boot_id != procfs.boot_id():
            return None
        if leader := procfs.stat(identity.pid):
            return cls(identity) if leader.started == identity.started else None
        # The number may since have named a stranger's session. Only our orphans write to our log.
        orphans = procfs.in_sessions({identity.pid})
        return cls(identity) if any(str(log.resolve()) in procfs.open_files(each.pid) for each in orphans) else None

    def release(self) -> None:
        if self._child and self._child.stdin:
            with suppress(OSError), self._child.stdin as gate:
                gate.write(b"\n")

    def watch(self, on_exit: Callable[[], None]) -> None:
        self._watcher = asyncio.create_task(self._watch(on_exit))

    def unwatch(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    def leader_lives(self) -> bool:
        stat = procfs.stat(self.identity.pid)
        return stat is not None and stat.started == self.identity.started and not stat.gone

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
        """Whether they are all its own. This blocks."""
        return sockets <= {file for pid in self._members() for file in procfs.open_files(pid)}

    def resident_bytes(self) -> int:
        """This blocks."""
        return sum(each.resident_bytes for each in procfs.in_sessions({self.identity.pid}))

    def note_shared_memory(self) -> None:
        """A killed process leaves its files in /dev/shm, and by then it is too late to ask. This blocks."""
        self._shared_memory.update(file for pid in self._members() for file in procfs.shared_memory_files(pid))

    async def terminate(self, grace_s: float) -> None:
        """Return once every process is gone, since only then is the memory free."""
        if self._child and self._child.stdin:
            self._child.stdin.close()
        await asyncio.to_thread(self.note_shared_memory)
        if grace_s and not self.exited:
            await asyncio.to_thread(self._signal, signal.SIGTERM)
            with suppress(TimeoutError):
                await within(self._exit.wait(), grace_s)
        pause_s = 0.002
        while await asyncio.to_thread(self._signal, signal.SIGKILL):
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, 0.5)
        self.unwatch()
        if self._child:
            self._child.poll()
        else:
            self._reap()
        await asyncio.to_thread(self._remove_shared_memory)

    def _reap(self) -> None:
        """After a restart in place, an adopted engine is still this process's child."""
        leader = procfs.stat(self.identity.pid)
        if leader and leader.started == self.identity.started:
            with suppress(ChildProcessError):
                os.waitpid(leader.pid, os.WNOHANG)

    def _members(self) -> list[int]:
        leader = procfs.stat(self.identity.pid)
        if leader and leader.started != self.identity.started:
            # The kernel reuses a number only when no process is left in the session that it names.
            return []
        return [each.pid for each in procfs.in_sessions({self.identity.pid})]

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

    async def _watch(self, on_exit: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        try:
            descriptor = os.pidfd_open(self.identity.pid)
        except (OSError, AttributeError):
            while await asyncio.to_thread(self.leader_lives):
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
