"""Single requests, on their way from a router to the manager, and as a search finds them. None holds any text."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec
from attrs import field, frozen

from poold.domain import checks
from poold.domain.errors import invalid
from poold.wire.views import Period, TimeRange


class WaitCause(StrEnum):
    START = "start"
    WAKE = "wake"
    EVICTION = "eviction"
    """Another model had to leave the GPU first."""
    PAUSE = "pause"
    QUEUE = "queue"
    QUEUE_FULL = "queue_full"


_EXPLANATIONS: dict[str, str] = {
    WaitCause.START: "a cold start",
    WaitCause.WAKE: "a wake",
    WaitCause.EVICTION: "an eviction",
    WaitCause.PAUSE: "a pause",
    WaitCause.QUEUE: "a queue for a slot",
    WaitCause.QUEUE_FULL: "a full queue",
}


def explained(cause: str, held_by: str | None) -> str:
    return _EXPLANATIONS.get(cause, cause) + (f", as {held_by} held the GPU" if held_by else "")


class RequestRow(msgspec.Struct, array_like=True, gc=False):
    """A `PastRequest` in the form that is cheapest to make, send and store. New fields go at the end."""

    ended: float
    id: str
    key: str | None
    team: str | None
    model: str | None
    asked: str | None
    worker_id: str | None
    instance: str | None
    status: int
    error: str | None
    prompt_tokens: int
    completion_tokens: int
    cost: float
    is_background: bool
    queue_s: float
    wake_s: float
    first_token_s: float
    generation_s: float
    # The manager adds the rest.
    pause_s: float = 0
    cause: str | None = None
    held_by: str | None = None
    is_split: bool = False

    @property
    def admitted(self) -> float:
        return self.ended - self.first_token_s - self.generation_s - self.pause_s

    @property
    def began(self) -> float:
        return self.admitted - self.queue_s - self.wake_s


class UnpackedBatch(NamedTuple):
    id: str
    rows: Sequence[RequestRow]
    taken_at: float = 0


@frozen(kw_only=True)
class RequestBatch:
    id: str
    """A batch that arrives twice is stored once."""
    rows: str
    """As JSON, so that the event loop need not convert them one by one."""
    taken_at: float = 0
    """When a leading manager first stored it."""

    @classmethod
    def of(cls, batch_id: str, rows: Sequence[RequestRow], taken_at: float = 0) -> "RequestBatch":
        return cls(id=batch_id, rows=msgspec.json.encode(rows).decode(), taken_at=taken_at)

    def unpacked(self) -> UnpackedBatch:
        try:
            return UnpackedBatch(self.id, msgspec.json.decode(self.rows, type=list[RequestRow]), self.taken_at)
        except (ValueError, RecursionError) as error:
            raise invalid(f"rows must be a JSON list of requests: {error}.", "rows") from None


@frozen(kw_only=True)
class CopyQuery:
    batches_after: float
    periods_after: float


@frozen(kw_only=True)
class HistoryCopy:
    """What the leader has learned, for the other managers."""

    now: float
    batches: tuple[RequestBatch, ...]
    periods: tuple[Period, ...]


@frozen(kw_only=True)
class RequestsQuery(TimeRange):
    """The times are those at which the requests ended."""

    model: str | None = None
    """The name that was served, or the one that was asked for."""
    key: str | None = None
    status: int | None = None
    id: str | None = None
    min_duration_s: float | None = None
    limit: int = field(default=50, validator=checks.between(1, 1000))


@frozen(kw_only=True)
class PastRequest:
    number: int
    ended: float
    id: str
    key: str | None
    team: str | None
    model: str | None
    asked: str | None
    """The name in the request, if another was served or none."""
    worker_id: str | None
    status: int
    error: str | None
    prompt_tokens: int
    completion_tokens: int
    cost: float
    is_background: bool
    duration_s: float
    """The sum of the five times below."""
    queue_s: float
    wake_s: float
    """The wait for a wake or a start."""
    pause_s: float
    first_token_s: float
    generation_s: float
    cause: str | None
    """The `WaitCause` of its longest wait."""
    held_by: str | None
    """The model that had the GPU meanwhile."""
    why: str | None
    """Both in words."""


@frozen
class PastRequests:
    requests: tuple[PastRequest, ...]
    """The newest first."""
