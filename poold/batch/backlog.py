"""The lines that wait for one model, in the order in which they are sent."""

from array import array
from collections import deque
from typing import Protocol

from attrs import define, field

from poold.batch.lines import ByteRange
from poold.batch.results import LineResult
from poold.domain.access import KeySpec
from poold.domain.endpoints import Endpoint
from poold.domain.wire.routes import Target

# After a crash, the lines that were running are tried this many at a time, and after a second crash alone.
_SUSPECTS_AT_ONCE = 8


class LineSource(Protocol):
    """A batch, as its lines see it."""

    endpoint: Endpoint

    @property
    def key(self) -> KeySpec: ...

    @property
    def is_held(self) -> bool:
        """Its results cannot be stored at the moment, so no further line is to be sent."""

    async def read(self, span: ByteRange) -> bytes: ...

    def finish(self, result: LineResult) -> None: ...


@define(eq=False)
class Line:
    source: LineSource
    span: ByteRange
    crashes: list[tuple[Target, str]] = field(factory=list)
    """Those that happened while it ran."""
    failures: int = 0
    due_at: float = 0


class Backlog:
    """Keys take turns line by line, and each key's batches go in their order."""

    def __init__(self) -> None:
        self.size = 0
        self.retries: list[Line] = []
        self._by_key: dict[str, deque[tuple[LineSource, array[int], int]]] = {}

    @property
    def keys(self) -> set[str]:
        return self._by_key.keys() | {line.source.key.name for line in self.retries}

    def add(self, source: LineSource, spans: "array[int]") -> None:
        self._by_key.setdefault(source.key.name, deque()).append((source, spans, 0))
        self.size += len(spans) // 2

    def put_back(self, line: Line) -> None:
        self.retries.append(line)
        self.size += 1

    def remove(self, source: LineSource) -> None:
        self.retries = [line for line in self.retries if line.source is not source]
        kept = {key: deque(each for each in parts if each[0] is not source) for key, parts in self._by_key.items()}
        self._by_key = {key: parts for key, parts in kept.items() if parts}
        fresh = sum(len(spans) - at for parts in self._by_key.values() for _, spans, at in parts) // 2
        self.size = len(self.retries) + fresh

    def take(self, now: float, running: int, worst_running: int) -> Line | None:
        """`running` lines of this model are under way, of which one has been in `worst_running` crashes."""
        worst = max((len(line.crashes) for line in self.retries), default=0)
        if max(worst, worst_running) and running >= (_SUSPECTS_AT_ONCE if max(worst, worst_running) == 1 else 1):
            return None
        is_due = (line for line in self.retries if len(line.crashes) == worst and line.due_at <= now)
        if line := next((line for line in is_due if not line.source.is_held), None):
            self.retries.remove(line)
        elif not (worst or worst_running):
            line = self._take_fresh()
        self.size -= line is not None
        return line

    def _take_fresh(self) -> Line | None:
        key = next((key for key, parts in self._by_key.items() if not parts[0][0].is_held), None)
        if key is None:
            return None
        parts = self._by_key.pop(key)
        source, spans, at = parts.popleft()
        if at + 2 < len(spans):
            parts.appendleft((source, spans, at + 2))
        if parts:
            self._by_key[key] = parts
        return Line(source, ByteRange(spans[at], spans[at + 1]))
