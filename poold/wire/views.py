"""The requests and replies of the dashboard: the pool in brief, its past, a router's traffic, forms and Markdown."""

from typing import Any

from attrs import field, frozen

from poold.domain import checks
from poold.domain.events import PoolEvent
from poold.util.units import DAY_S
from poold.wire.messages import ModelStatus, PlanView, WorkerView

MAX_MARKDOWN_CHARS = 100_000


@frozen(kw_only=True)
class InstanceSummary:
    """An instance that spans hosts has one of these for each host."""

    id: str
    worker_id: str
    devices: tuple[int, ...]
    fraction: float
    activity: str
    """One of the words in `models/activity.py`."""
    detail: str | None
    held_bytes: int
    running: int
    queued: int
    replaces: str | None
    is_outdated: bool
    """It runs an earlier spec, or the model has been restarted since."""
    follows: bool
    """It is a further host of an instance that spans several."""
    is_spare: bool


@frozen(kw_only=True)
class ModelSummary:
    alias: str
    status: ModelStatus
    error: str | None
    version: int
    min_replicas: int
    always_on: bool
    is_remote: bool
    is_managed: bool
    """False if it was started on a worker directly."""
    files: tuple[str, ...]
    """The config files that define it."""
    has_load_pin: bool
    has_canary: bool = False
    awake_bytes: int = 0
    """The memory that one replica takes while it is awake, whether or not it has been placed."""
    other_names: tuple[str, ...]
    """Its adapters and its further names."""
    capabilities: tuple[str, ...]
    """Empty while they are unknown."""
    instances: tuple[InstanceSummary, ...]


@frozen(kw_only=True)
class PoolQuery:
    cursor: str = ""
    """That of the last reply, to get only what has changed since."""
    watched: str | None = None
    """A model whose workers are asked first for fresh figures."""
    suspects: str = ""
    """Workers that a router has failed to reach, separated by commas. They are asked at once."""


@frozen(kw_only=True)
class PoolUpdate:
    now: float
    cursor: str
    whole: bool
    """The reply holds the whole pool, and not only changes."""
    workers: dict[str, WorkerView | None]
    models: dict[str, ModelSummary | None]
    """Null stands for one that is gone."""
    events: tuple[PoolEvent, ...]
    unreachable: dict[str, str] = field(factory=dict)
    """The workers that do not answer, each with the cause."""


@frozen(kw_only=True)
class TimeRange:
    since: float | None = None
    """Unix time, or ISO 8601, which is in UTC unless it says otherwise."""
    until: float | None = None

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        return checks.with_unix_times(fields, "since", "until")

    def __attrs_post_init__(self) -> None:
        if self.since is not None and self.until is not None and self.until < self.since:
            raise checks.FieldError("until", "must not be before since")


@frozen(kw_only=True)
class EventSearch(TimeRange):
    text: str = field(default="", validator=checks.must_be("at most 200 characters", lambda text: len(text) <= 200))
    """Every word must be in the message or the kind, in any case. "sleep" also finds "slept"."""
    model: str | None = None
    only_trouble: bool = False
    limit: int = field(default=200, validator=checks.between(1, 5000))
    after: int = 0


@frozen(kw_only=True)
class TimelineQuery:
    worker_id: str | None = None
    model: str | None = None
    window_s: float = field(default=3600, validator=checks.between(0, 2 * DAY_S))


@frozen(kw_only=True)
class Period:
    """A time during which an instance did one thing."""

    id: int
    worker_id: str
    devices: tuple[int, ...]
    model: str
    instance: str
    activity: str
    is_awaited: bool
    """Requests waited for it to become ready."""
    began: float
    ended: float | None = None
    reason: str = ""


@frozen(kw_only=True)
class TimelineView:
    now: float
    periods: tuple[Period, ...]
    complete_since: float | None = None
    """Set if there were too many periods, and those that ended earlier are left out."""


@frozen(kw_only=True)
class FieldChange:
    field: str
    old: Any
    new: Any
    restarts: bool


@frozen(kw_only=True)
class ChangePlan:
    changes: tuple[FieldChange, ...]
    replaced: tuple[str, ...]
    """The ids of the instances that would be replaced."""
    removed: tuple[str, ...] = ()
    """Those of the instances that would stop without a replacement."""
    plan: PlanView


@frozen(kw_only=True)
class OldLogQuery:
    model: str = field(validator=checks.name)
    instance: str
    lines: int = field(default=100, validator=checks.between(0, 10_000))
    cursor: str = ""


@frozen(kw_only=True)
class FormField:
    name: str
    title: str
    schema: dict[str, Any]
    """As in the OpenAPI description, with references resolved."""
    engines: tuple[str, ...]
    """The engines that take it."""
    restarts: bool
    is_secret: bool


@frozen
class ModelForm:
    fields: tuple[FormField, ...]


@frozen(kw_only=True)
class MarkdownText:
    text: str = field(
        validator=checks.must_be(
            f"at most {MAX_MARKDOWN_CHARS:,} characters", lambda text: len(text) <= MAX_MARKDOWN_CHARS
        )
    )


@frozen(kw_only=True)
class MarkdownBlock:
    line: int
    """Where it begins in the text, from 0."""
    node: Any
    """Text, or a list of a tag, its attributes and its children."""


@frozen
class MarkdownTree:
    blocks: tuple[MarkdownBlock, ...]


@frozen(kw_only=True)
class TrafficQuery:
    models: tuple[str, ...] = field(default=(), validator=checks.must_be("at most 1,000", lambda all: len(all) <= 1000))
    after: float = 0
    """Only points later than this are sent."""


@frozen(kw_only=True)
class Point:
    """The step that ended at `time`. The durations are means over the requests that succeeded in it."""

    time: float
    requests: int
    failed: int
    waiting: int
    """The longest queue that was seen."""
    ttft_s: float | None
    duration_s: float | None
    wait_s: float | None = None
    """The mean wait of all its requests for a wake or a slot."""
    tokens: int = 0
    """The tokens that were generated."""


@frozen(kw_only=True)
class History:
    """A step in which a model had no request has no point."""

    now: float
    step_s: float = 2
    window_s: float = 300
    models: dict[str, tuple[Point, ...]]
    total: tuple[Point, ...] = ()
    """Of all models together."""
