"""The interface through which an instance acts on its engine."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from attrs import frozen

from poold.domain.errors import Code
from poold.domain.failures import EngineFailure
from poold.domain.inference import Answer, Call, Sink
from poold.domain.models.level import Level
from poold.engines.control import Probe
from poold.launchers.base import Handle
from poold.models.instance import Assignment
from poold.net.address import Address
from poold.weights.source import Progress


class EngineExited(EngineFailure):
    """The engine has died or is dying. Its log may say why."""

    def __init__(self) -> None:
        super().__init__("The engine exited.")


class NotRecorded(EngineFailure):
    """The engine was not started, since its record cannot be written. The model is not at fault."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} No engine starts without a record. Make room.", code=Code.RESOURCE_INSUFFICIENT)


class ForkFailed(EngineFailure):
    """An engine from a standby did not start, for a cause that may be the standby's."""


class MemberLeft(EngineFailure):
    """Another host has ended its part of the engine, with no fault of the model's."""


class WrongAnswer(EngineFailure):
    """The engine woke, but no longer answers as it did."""


class ReloadFailed(EngineFailure):
    """The engine had the memory for a wake from level 2, but reported an error."""


@frozen
class Started:
    version: str | None
    probe: Probe | None
    how: str = ""
    """For the event, such as "from the standby"."""
    context: int | None = None
    adapter_rank: int = 0
    """The highest rank of an adapter that the engine can load while it runs."""
    slots: int | None = None


@frozen
class Slept:
    residue: dict[int, int]
    """What the sleeping engine holds on each device, where that can be measured."""
    resident_bytes: int | None
    """The engine's host RAM, which is measured after a sleep at level 1."""


Spawned = Callable[[Handle, Address], Awaitable[None]]
"""Stores a new engine's handle and address. The engine runs only after this has returned."""


class Driver(Protocol):
    """Acts on one instance's engine. It reads the instance's record, and returns what it learns, if anything.

    Every failure is an `EngineFailure`. Every step may be cancelled, and is idempotent.
    """

    @property
    def can_sleep(self) -> bool: ...

    @property
    def can_pause(self) -> bool: ...

    @property
    def exited(self) -> bool:
        """The engine's main process has ended, and `terminate` has not cleaned up yet."""

    @property
    def measured(self) -> dict[int, int]:
        """What the engine's processes hold on each device, where that can be measured."""

    def watch(self, on_exit: Callable[[], None]) -> None:
        """Call this whenever an engine has `exited`."""

    async def save(self) -> None:
        """Write the record to disk. A failure is logged and not raised."""

    async def prepare(self, progress: Progress) -> Assignment | None:
        """Fetch the model's files, and return the assignment as sized from them."""

    async def files_appeared(self) -> None: ...

    async def launch(self, spawned: Spawned, is_waited_for: Callable[[], bool]) -> Started:
        """Return once the engine has answered. If a request waits, the probe may be left `provisional`."""

    async def record_probe(self) -> Probe | None: ...

    async def sleep(self, level: Level) -> Slept:
        """If the record is `paused`, the engine keeps its requests."""

    def prefetch(self) -> None:
        """Begin to read the weights for a wake from level 2, which has yet to be granted."""

    async def wake(self, level: Level) -> None: ...

    async def change_adapter(self, name: str, source: str | None) -> None:
        """Load, replace or, with no source, unload one. `ErrorStatus` says that the engine has refused."""

    async def check_health(self) -> None: ...

    async def check_progress(self) -> None:
        """Raise if the engine is hung. This may send the engine a request."""

    async def terminate(self, failure: EngineFailure | None) -> EngineFailure | None:
        """End every process, with no grace period after a `failure`. Return the failure with its cause and remedy."""

    def give_up_port(self) -> None: ...

    async def forget(self) -> None: ...

    def relay(self, call: Call, sink: Sink) -> Awaitable[Answer]: ...
