"""The Launcher seam: how an engine is started, found again, watched and stopped."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from attrs import frozen

from poold.net.address import Address


@frozen
class Handle:
    """What is stored about a running engine, so that the next poold can prove that the engine is its own."""

    pid: int
    started: int
    """In clock ticks since boot. The kernel reuses pids, so a pid alone proves nothing."""
    boot_id: str
    launcher: str = "process"
    version: int = 1
    container: str | None = None
    """The name of the engine's container. `pid` is then the client's that runs it."""
    container_command: tuple[str, ...] = ()


class CannotStop(Exception):
    """The engine may still run, and cannot be reached for now. The message is a clause that says why."""


class RunningEngine(Protocol):
    @property
    def handle(self) -> Handle: ...

    @property
    def session(self) -> int:
        """The session of the processes that hold the engine's memory."""

    @property
    def exited(self) -> bool:
        """The main process has ended. Other processes may live on until `terminate`."""

    @property
    def ending(self) -> str:
        """How the main process ended, such as "exited with code 1"."""

    def release(self) -> None:
        """Let a newly started engine run. Call this once its handle is on disk."""

    def watch(self, on_exit: Callable[[], None]) -> None: ...

    def unwatch(self) -> None: ...

    async def is_running(self) -> bool: ...

    async def until_listening(self, address: Address) -> None:
        """Return once the engine listens there. Raise `EngineFailure` if another program does."""

    async def note_ready(self) -> None:
        """The engine has started. Note what must be cleaned up if it is killed."""

    async def ram_bytes(self) -> int: ...

    async def share(self, folder: str) -> str:
        """The path at which the engine finds the files that are now in this folder of the host."""

    async def terminate(self, grace_s: float) -> None:
        """Return once every process is gone, since only then is the memory free. Raises `CannotStop`."""


class Launcher(Protocol):
    name: ClassVar[str]
    handle_version: ClassVar[int]
    """The newest version of its handles that the launcher can read."""

    async def start(self, argv: Sequence[str], env: Mapping[str, str], log: Path) -> RunningEngine:
        """The engine waits for `release`, and exits if poold dies before that. Raises `OSError`."""

    async def adopt(self, handle: Handle, log: Path) -> RunningEngine | None:
        """The engine that `handle` names, or None if it is known to be gone."""
