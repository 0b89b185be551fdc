"""The line between an instance's decisions and the outside world."""

from collections.abc import Callable
from typing import Protocol

from poold.domain.inference import Answer, Call, Sink
from poold.domain.instance import Level
from poold.engines.base import Failure, Progress


class Exited(Failure):
    """The engine has died or is dying. Its log may say why."""

    def __init__(self) -> None:
        super().__init__("The engine exited.")


class WrongAnswer(Failure):
    """The engine woke, but no longer answers as it did."""


class Driver(Protocol):
    """Acts on one instance's engine, and notes what it learns in that instance's record.

    Whatever can go wrong raises `Failure`. Every step may be cancelled, and may be done again.
    """

    on_exit: Callable[[], None]

    @property
    def can_sleep(self) -> bool: ...

    @property
    def exited(self) -> bool:
        """The engine's main process has ended, and `terminate` has yet to clear up."""

    @property
    def measured(self) -> dict[int, int]:
        """What its processes hold on each device, where that can be seen."""

    async def save(self) -> None:
        """Put the record on disk. A full disk is logged, since it must not stop serving."""

    async def prepare(self, progress: Progress) -> None: ...

    async def files_appeared(self) -> None: ...

    async def launch(self) -> None:
        """Return once the engine has answered its warm-up request."""

    async def sleep(self, level: Level) -> None: ...

    async def wake(self, level: Level) -> None: ...

    async def check_health(self) -> None: ...

    async def check_progress(self) -> None:
        """Raise if the engine is hung. It may send the engine a request."""

    async def terminate(self, failure: Failure | None) -> Failure | None:
        """End every process, at once if there was a `failure`, and return that with its real cause."""

    def give_up_port(self) -> None: ...

    async def forget(self) -> None: ...

    async def relay(self, call: Call, sink: Sink) -> Answer: ...
