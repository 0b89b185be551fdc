"""The lines that wait for one model, in the order in which they are sent."""

from array import array
from collections import deque
from collections.abc import Callable
from typing import Protocol

from attrs import define

from poold.batch.lines import ByteRange
from poold.domain.access import KeySpec
from poold.router.dispatch.request import Background, Failures, Outcome, Request


class LineSource(Protocol):
    """A batch, as its lines see it."""

    @property
    def key(self) -> KeySpec: ...

    @property
    def is_held(self) -> bool:
        """No further line is to be sent at the moment."""

    def hold(self, seconds: float, reason: str) -> None: ...

    async def request_for(self, span: ByteRange, background: Background) -> Request | None:
        """None if the line is no request, and has got its result. An exception is the batch's trouble."""

    def finish(self, request: Request, outcome: Outcome) -> None: ...

    def charge(self, outcome: Outcome) -> None:
        """For a line that was given up while a paid service worked on it. It gets no result."""


@define(eq=False)
class Line:
    source: LineSource
    span: ByteRange
    failures: Failures = Failures()
    due_at: float = 0
    refusals: int = 0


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

    def take(self, now: float, may_go: Callable[[LineSource], bool]) -> Line | None:
        line = next((line for line in self.retries if line.due_at <= now and may_go(line.source)), None)
        if line:
            self.retries.remove(line)
        else:
            line = self._take_fresh(may_go)
        self.size -= line is not None
        return line

    def _take_fresh(self, may_go: Callable[[LineSource], bool]) -> Line | None:
        key = next((key for key, parts in self._by_key.items() if may_go(parts[0][0])), None)
        if key is None:
            return None
        parts = self._by_key.pop(key)
        source, spans, at = parts.popleft()
        if at + 2 < len(spans):
            parts.appendleft((source, spans, at + 2))
        if parts:
            self._by_key[key] = parts
        return Line(source, ByteRange(spans[at], spans[at + 1]))
