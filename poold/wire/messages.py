"""The requests and replies of the routes that people call."""

from enum import StrEnum
from typing import Any

from attrs import field, fields_dict, frozen

from poold.domain import checks
from poold.domain.access import KeyView
from poold.domain.checks import FieldError
from poold.domain.codec import OMIT_IF_EMPTY
from poold.domain.errors import Code
from poold.domain.events import PoolEvent
from poold.domain.gpus import Device, GpuSet
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.level import Level
from poold.domain.quotas import QuotaState
from poold.domain.splits import Split
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec


@frozen
class Nothing:
    pass


@frozen(kw_only=True)
class Done:
    status: str = "ok"
    message: str = ""


@frozen(kw_only=True)
class DoneWithWarnings(Done):
    warnings: tuple[str, ...] = field(default=(), metadata=OMIT_IF_EMPTY)


@frozen
class ByAlias:
    alias: str


@frozen
class ByName:
    name: str


@frozen
class ByWorker:
    worker_id: str


API_SOURCE = "the API"


class ModelStatus(StrEnum):
    RUNNING = "RUNNING"
    STARTING = "STARTING"
    PENDING = "PENDING"
    ERROR = "ERROR"
    STOPPED = "STOPPED"


@frozen(kw_only=True)
class ModelView(ModelSpec):
    status: ModelStatus
    error: str | None = None
    created_at: float = 0
    sources: tuple[str, ...] = ()
    """Where the model is defined: `API_SOURCE`, and config files."""
    instances: tuple[InstanceReport, ...] = ()
    worker_id: str | None = None
    """The first instance's worker, or else the one that the spec asks for."""
    misplaced: tuple[str, ...] = ()
    """The ids of the instances on workers that the spec's `worker_id` or `labels` now rule out."""
    wanted_launch_hash: str = ""
    """An instance whose `launch_hash` differs is still to be replaced."""
    pinned_worker_id: str | None = None
    """The spec's own `worker_id`."""
    worker_url: str | None = None
    vllm_port: int | None = None
    warnings: tuple[str, ...] = ()
    """Only the reply to a registration or a change has those about the model's files and its price."""
    version: int = 1
    """Rises with each change of the spec."""
    is_on_trial: bool = False
    """This version has not run yet, and an earlier one has."""
    rolled_back: str | None = None
    """Why the spec in effect is not the last one that was given."""
    canary_note: str | None = field(default=None, metadata=OMIT_IF_EMPTY)
    """While a canary runs: what it gets."""


@frozen
class ModelList:
    models: tuple[ModelView, ...]


@frozen(kw_only=True)
class ModelChange:
    alias: str
    changes: dict[str, Any]
    """Fields of the spec. Null restores a field's default. With `version`, any other version is left unchanged."""


@frozen(kw_only=True)
class LoadRequest:
    model_id: str
    gpu_id: GpuSet | None = None
    exclusive: bool | None = None
    unpin: bool = False
    """Undo the `gpu_id` and `exclusive` of an earlier load."""


@frozen(kw_only=True)
class SleepRequest:
    alias: str
    level: Level | None = None
    level_name: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.level_name is None:
            return
        if self.level_name.upper() not in Level.__members__:
            known = ", ".join(Level.__members__)
            raise FieldError("level_name", f"must be one of {known}, not {checks.shown(self.level_name)}")
        if self.level not in (None, self.wanted):
            raise FieldError("level", "and level_name disagree; send one of them")

    @property
    def wanted(self) -> Level:
        if self.level_name is not None:
            return Level[self.level_name.upper()]
        return Level.SLEEP_1 if self.level is None else self.level


@frozen(kw_only=True)
class SleepReply(Done):
    """The level really reached. `message` says why, if it is not the one asked for."""

    level: Level
    level_name: str


@frozen(kw_only=True)
class Verdict:
    worker_id: str
    device: str | None = None
    reason: str


@frozen(kw_only=True)
class PlanView:
    fits: bool
    reason: str
    code: Code | None = None
    engine: str | None = None
    facts: ModelFacts = ModelFacts()
    worker_id: str | None = None
    gpu_id: GpuSet | None = None
    tensor_parallel_size: int | None = None
    allocation: Allocation | None = None
    verdicts: tuple[Verdict, ...] = ()
    warnings: tuple[str, ...] = ()
    taken: str | None = field(default=None, metadata=OMIT_IF_EMPTY)
    """Set if one of its names is in use, so that it cannot be added as a new model."""


class WorkerStatus(StrEnum):
    ACTIVE = "ACTIVE"
    DRAINING = "DRAINING"
    INACTIVE = "INACTIVE"


@frozen(kw_only=True)
class WorkerView:
    worker_id: str
    worker_url: str
    status: WorkerStatus
    gpu_info: tuple[Device, ...] = ()
    labels: dict[str, str] = field(factory=dict)
    runtimes: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    reserve_bytes: int = 0
    sleep_ram_bytes: int | None = None
    instances_count: int = 0
    last_seen: float | None = None
    version: str = ""
    error: str | None = None
    gpu_faults: dict[str, str] = field(factory=dict)
    """Why GPUs are out of service, by their indices."""
    drained_until: float | None = None
    lent_gpus: dict[str, float | None] = field(factory=dict)
    """The GPUs that are drained, by index, each with the Unix time at which it is taken back."""


@frozen
class WorkerList:
    workers: tuple[WorkerView, ...]


@frozen(kw_only=True)
class DrainReply(Done):
    moving: tuple[str, ...] = ()
    places: dict[str, tuple[str, ...]] = field(factory=dict)
    """Where each model's new instances go. One that needs none, or has them already, is left out."""
    warnings: tuple[str, ...] = field(default=(), metadata=OMIT_IF_EMPTY)
    stuck: dict[str, str] = field(factory=dict)
    """The models that cannot move, with the reason for each."""


@frozen
class KeyList:
    keys: tuple[KeyView, ...]
    spending: tuple[QuotaState, ...] = field(default=(), metadata=OMIT_IF_EMPTY)
    """For the keys that have a budget of their own."""
    warnings: tuple[str, ...] = field(default=(), metadata=OMIT_IF_EMPTY)
    refusals: dict[str, str] = field(factory=dict, metadata=OMIT_IF_EMPTY)
    """By name, for the keys whose requests are all refused: why."""


@frozen(kw_only=True)
class SplitView(Split):
    version: int | None = field(default=None, metadata=OMIT_IF_EMPTY)
    """In a save, the one that was read: it is refused if the split has another by now. With 0, it must be new."""

    def defined(self) -> Split:
        return Split(**{name: getattr(self, name) for name in fields_dict(Split)})


@frozen
class SplitList:
    splits: tuple[SplitView, ...]
    warnings: tuple[str, ...] = field(default=(), metadata=OMIT_IF_EMPTY)
    files: dict[str, tuple[str, ...]] = field(factory=dict, metadata=OMIT_IF_EMPTY)
    """For the splits that config files define: those files."""


@frozen(kw_only=True)
class EventQuery:
    after: int = 0
    limit: int = field(default=200, validator=checks.between(1, 2000))


@frozen
class EventList:
    events: tuple[PoolEvent, ...]


@frozen(kw_only=True)
class PoolView:
    now: float
    workers: tuple[WorkerView, ...]
    models: tuple[ModelView, ...]
    events: tuple[PoolEvent, ...]


@frozen(kw_only=True)
class LogQuery:
    alias: str
    lines: int = field(default=100, validator=checks.between(0, 10_000))
    cursor: str = ""
    """The cursor of the last reply, to get only the lines written since."""


@frozen(kw_only=True)
class LogLine:
    instance: str
    worker_id: str
    text: str


@frozen(kw_only=True)
class LogPage:
    lines: tuple[LogLine, ...] = ()
    cursor: str = ""


@frozen(kw_only=True)
class ReloadReply(Done):
    node_id: str
    file: str
    applied: tuple[str, ...] = ()
    """The keys, models and splits that have changed."""
    needs_restart: tuple[str, ...] = ()
    """The keys that keep their old values until then."""
    refused: tuple[str, ...] = ()
    """Why some of the file's models or splits are not in effect yet. poold keeps submitting them."""
    warnings: tuple[str, ...] = field(default=(), metadata=OMIT_IF_EMPTY)


@frozen(kw_only=True)
class WorkerHealth:
    status: str = "ok"
    worker_id: str
    gpu_info: tuple[Device, ...]
    instances_count: int


@frozen(kw_only=True)
class StartReply:
    status: str = "starting"
    instance: InstanceReport
