"""What a worker needs from an engine. Each engine is one implementation of `Engine`."""

from collections.abc import Callable
from enum import StrEnum
from typing import Protocol, runtime_checkable

import aiohttp
from attrs import field, frozen

from poold.domain.errors import Code, PoolError
from poold.domain.instance import Level
from poold.domain.sizing import Allocation, ModelFacts
from poold.domain.spec import ModelSpec

Progress = Callable[[str], None]


class Retry(StrEnum):
    SOON = "soon"
    WHEN_FILES_APPEAR = "when_files_appear"
    WITH_LESS_CONTEXT = "with_less_context"
    """If the context was poold's estimate, and not the user's choice."""
    NEVER = "never"
    """Not until someone asks, since the same thing would happen again."""


class Failure(PoolError):
    """An engine did not start, or stopped working. The message is one sentence with the real cause."""

    def __init__(
        self,
        message: str,
        retry: Retry = Retry.SOON,
        code: Code = Code.ENGINE_FAILED,
        excerpt: str | None = None,
        remedy: tuple[str, str] | None = None,
    ) -> None:
        super().__init__(code, message)
        self.retry = retry
        self.excerpt = excerpt
        self.remedy = remedy
        """A flag and its value with which, by the engine's own figures, it would start."""


@frozen
class Command:
    argv: tuple[str, ...]
    env: dict[str, str] = field(factory=dict)
    """Set whatever the host's environment and the spec say."""
    default_env: dict[str, str] = field(factory=dict)


@frozen(kw_only=True)
class Probe:
    """A tiny request that the engine serves, with its answer where that can be compared."""

    path: str
    text: str | None = None
    vector: tuple[float, ...] = ()
    warm_up_path: str | None = None
    """The route that suits the model's task, where that may be another."""

    @property
    def comparable(self) -> bool:
        return bool(self.text or self.vector)

    def matches(self, other: "Probe") -> bool:
        # Kernels do not repeat to the last bit, while lost weights change every number.
        tolerance = 0.02 * max(map(abs, self.vector), default=0)
        return (
            self.text == other.text
            and len(self.vector) == len(other.vector)
            and all(abs(a - b) <= tolerance for a, b in zip(self.vector, other.vector, strict=True))
        )


class Control(Protocol):
    """Talks to one running engine. Calls have no deadline of their own, and raise `Failure`."""

    async def healthy(self) -> bool: ...

    async def version(self) -> str | None: ...

    async def warm_up(self) -> Probe | None:
        """Find a request that suits the model's task, and serve it."""

    async def repeat(self, probe: Probe) -> Probe: ...

    async def work_done(self) -> float | None:
        """A number that changes while the engine makes progress."""


@runtime_checkable
class SleepControl(Control, Protocol):
    """The control of an engine that `can_sleep`."""

    async def sleep(self, level: Level) -> None: ...

    async def wake(self, level: Level) -> None:
        """Wake from `level`. This and `sleep` are safe to repeat after an interruption."""

    async def is_sleeping(self) -> bool: ...


class Engine(Protocol):
    @property
    def can_sleep(self) -> bool: ...

    async def installed(self) -> bool: ...

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        """Read the model's size, downloading no weights."""

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        """Do all that a start needs but that takes no GPU."""

    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command: ...

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control: ...

    def diagnose(self, log: str) -> Failure | None:
        """The cause of an exit, from what the engine wrote since it was launched."""
