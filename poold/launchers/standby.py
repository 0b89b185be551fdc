"""Starts engines by forking a standby: a process that has already done an engine's imports."""

import asyncio
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, ClassVar

from poold.domain.failures import NoStandby
from poold.engines.base import Preload
from poold.launchers import procfs
from poold.launchers.base import Handle
from poold.launchers.process import ProcessGroup, ProcessLauncher
from poold.util.threads import in_own_thread

_SERVER = str(Path(__file__).with_name("fork_server.py"))
_IMPORT_TIMEOUT_S = 300
_FORK_TIMEOUT_S = 15
_LONGEST_MESSAGE = 1 << 22
# The loader, Python and native libraries read these as they start, which the standby cannot observe.
_READ_NATIVELY = (
    *("LD_", "GLIBC_", "MALLOC_", "PYTHON", "LC_", "LANG", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "TORCH_", "PYTORCH_", "ATEN_"),
)


class _Fork:
    """A `Child` whose parent is the standby."""

    def __init__(self, gate: IO[bytes]) -> None:
        self.stdin: IO[bytes] | None = gate
        self.code: int | None = None

    def poll(self) -> int | None:
        return self.code


class Standby(ProcessLauncher):
    """One standby. What it forks is a session like any other engine's, and is adopted in the same way."""

    name: ClassVar[str] = "standby"

    def __init__(self, preload: Preload, env: Mapping[str, str], log_path: Path) -> None:
        self.preload = preload
        self.ending: str | None = None
        """Why the standby forks no more."""
        self.ended_at = 0.0
        self.was_ready = False
        self._env = env
        self._log_path = log_path
        self._settled = asyncio.Event()
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._reads: set[str] = set()
        self._applied: set[str] = set()
        self._forks: dict[int, _Fork] = {}

    async def run(self) -> None:
        """Returns once the process has ended. Cancelling ends it."""
        try:
            await self._follow()
        except TimeoutError:
            self._end(f"its imports took more than {_IMPORT_TIMEOUT_S} s")
        except (OSError, ValueError) as error:
            self._end(f"it failed: {error}")
        finally:
            self._end("it has exited")
            if self._process:
                await in_own_thread(self._process.wait)

    async def until_settled(self) -> None:
        """Wait until the standby is ready, or has ended."""
        await self._settled.wait()

    def resident_bytes(self) -> int:
        """This blocks."""
        stat = procfs.stat(self._process.pid) if self._process and not self.ending else None
        return stat.resident_bytes if stat else 0

    async def start(self, argv: Sequence[str], env: Mapping[str, str], log: Path) -> ProcessGroup:
        """Raises `NoStandby` on any doubt that the fork would behave as a plain launch of `argv`."""
        program = self.preload.program
        if self.ending is None and not self.was_ready:
            raise NoStandby("the standby is still importing")
        self._check_running()
        if tuple(argv[: len(program)]) != program:
            raise NoStandby("the standby has imported another program")
        if names := sorted(self._fixed_at_import(env)):
            raise NoStandby(f"its environment sets {' and '.join(names)}, which must be set before the imports")
        try:
            async with asyncio.timeout(_FORK_TIMEOUT_S):
                return await self._fork(json.dumps({"args": argv[len(program) :], "env": dict(env)}), log)
        except (OSError, ValueError) as error:
            # The standby says why it refuses just before it exits.
            await asyncio.sleep(0.05)
            self._end("it did not fork in time" if isinstance(error, TimeoutError) else "a fork failed")
            self._check_running()
            raise

    async def _fork(self, request: str, log_path: Path) -> ProcessGroup:
        assert self._control
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, await in_own_thread(log_path.open, "ab") as output:
                socket.send_fds(self._control, [b"f"], [theirs.fileno(), output.fileno()])
            ours.setblocking(False)
            await loop.sock_sendall(ours, request.encode() + b"\n")
            pid = int(await loop.sock_recv(ours, 32))
            handle = await in_own_thread(self._handle_of, pid)
            fork = self._forks[pid] = _Fork(ours.makefile("wb"))
        return ProcessGroup(handle, fork)

    def _handle_of(self, pid: int) -> Handle:
        if (stat := procfs.stat(pid)) is None:
            raise ProcessLookupError(pid)
        return Handle(pid, stat.started, procfs.boot_id(), self.name)

    def _fixed_at_import(self, env: Mapping[str, str]) -> Iterator[str]:
        for name in (env.keys() | self._env.keys()) - self._applied:
            if env.get(name) != self._env.get(name) and (name in self._reads or name.startswith(_READ_NATIVELY)):
                yield name

    def _check_running(self) -> None:
        if self.ending:
            raise NoStandby(f"the standby cannot be used ({self.ending})")

    async def _follow(self) -> None:
        self._control, theirs = socket.socketpair()
        with ExitStack() as stack:
            stack.enter_context(self._control)
            with theirs:
                self._process = await in_own_thread(self._spawn, theirs.dup())
            messages, writer = await asyncio.open_unix_connection(sock=self._control.dup(), limit=_LONGEST_MESSAGE)
            stack.callback(writer.close)
            async with asyncio.timeout(_IMPORT_TIMEOUT_S) as imports:
                with suppress(ConnectionError):
                    async for line in messages:
                        imports.reschedule(None)
                        self._take(json.loads(line))

    def _take(self, message: Mapping[str, Any]) -> None:
        if "reads" in message:
            self._reads, self._applied, self.was_ready = set(message["reads"]), set(message["applied"]), True
            self._settled.set()
        elif "ending" in message:
            self._end(message["ending"])
        elif fork := self._forks.pop(message["exited"], None):
            fork.code = message["code"]

    def _spawn(self, control: socket.socket) -> subprocess.Popen[bytes]:
        preload = self.preload
        with control:
            self._log_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._log_path.open("wb") as output:
                return subprocess.Popen(
                    [preload.python, _SERVER, str(control.fileno()), str(preload.script), preload.module],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self._env,
                    pass_fds=[control.fileno()],
                    start_new_session=True,
                )

    def _end(self, why: str) -> None:
        if self.ending is None:
            self.ending, self.ended_at = why, time.monotonic()
            self._settled.set()
        if self._process:
            self._process.kill()
