"""How poold talks to a running engine: health checks, probes, sleep and wake."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

from attrs import frozen

from poold.domain.inference import Call
from poold.domain.models.level import Level


@frozen(kw_only=True)
class Probe:
    """A tiny request that the engine serves, with its answer if that is repeatable."""

    path: str
    text: str | None = None
    vector: tuple[float, ...] = ()
    near_ties: tuple[str, ...] = ()
    """Other beginnings of `text`, each ending in a token that was almost as likely as the one chosen."""
    warm_up_path: str | None = None
    """The route that suits the model's task. It can differ from `path`."""
    provisional: bool = False
    """The answer has not been recorded yet."""

    @property
    def comparable(self) -> bool:
        return bool(self.text or self.vector)

    def matches(self, other: "Probe") -> bool:
        # GPU kernels are not bit-exact from run to run, while lost weights change every number.
        tolerance = 0.02 * max(map(abs, self.vector), default=0)
        return (
            self._text_matches(other.text or "")
            and len(self.vector) == len(other.vector)
            and all(abs(a - b) <= tolerance for a, b in zip(self.vector, other.vector, strict=True))
        )

    def _text_matches(self, other: str) -> bool:
        """After one different token, the rest of two answers cannot be compared. Lost weights change the first."""
        text = self.text or ""
        same_start = other.startswith(text[: (len(text) + 1) // 2]) if text.strip() else other == text
        return same_start or other.startswith(self.near_ties)


class Control(Protocol):
    """Talks to one running engine. Calls have no timeout of their own, and raise `EngineFailure`."""

    why_unhealthy: str
    """What the last failed health check got, as a sentence."""

    async def healthy(self) -> bool: ...

    async def version(self) -> str | None: ...

    async def context(self) -> int | None:
        """The longest request that the engine takes, in tokens."""

    async def slots(self) -> int | None:
        """How many requests the engine runs at once, if it says so."""

    async def warm_up(self) -> Probe | None:
        """Find a request that suits the model's task, and serve it."""

    async def first_answer(self) -> Probe | None:
        """The least request that shows the engine to work. If the result is `provisional`, `warm_up` must follow."""

    async def repeat(self, probe: Probe) -> Probe: ...

    async def work_done(self) -> float | None:
        """A number that changes while the engine makes progress."""

    async def tokens_generated(self) -> float | None:
        """The tokens of all requests so far, those that still run included."""

    async def preemptions(self) -> float | None:
        """How often a request has been set back, since the cache was full."""


@runtime_checkable
class SleepControl(Control, Protocol):
    """The control of an engine that `sleeps`."""

    async def sleep(self, level: Level) -> None: ...

    async def wake(self, level: Level) -> None:
        """Wake from `level`. This and `sleep` are idempotent."""

    async def is_sleeping(self) -> bool: ...


@runtime_checkable
class PauseControl(SleepControl, Protocol):
    """The control of an engine that `can_pause`."""

    async def pause(self, level: Level) -> None:
        """Sleep, and keep the requests in flight. They go on at the next `wake`."""


@runtime_checkable
class AdapterControl(Control, Protocol):
    """The control of an engine that `can_change_adapters`."""

    async def load_adapter(self, name: str, source: str) -> None: ...

    async def unload_adapter(self, name: str) -> None:
        """Requests in flight keep the adapter. This is idempotent."""

    async def forget_prefixes(self) -> None: ...


class Gate(Protocol):
    """Holds requests back from one running engine, which would fail them if they ran together."""

    def admit(self, call: Call) -> AbstractAsyncContextManager[None]: ...
