"""An instance of a model: the assignment that creates it, and the worker's report on it."""

import secrets
from enum import IntEnum, StrEnum

from attrs import evolve, field, frozen

from poold.domain import checks
from poold.domain.errors import Code
from poold.domain.gpus import GpuSet
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.level import Level
from poold.domain.models.profile import Profile
from poold.engines.registry import DEFAULT_ENGINE
from poold.models.spec import ModelSpec

UNUSED_AFTER_S = 1800
"""A model is in use for so long after a request. Until then, no spare makes it unload."""


class Status(StrEnum):
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"
    STOPPED = "STOPPED"
    ERROR = "ERROR"


class Holdup(IntEnum):
    """What must happen on an instance's GPUs before it can begin to get ready for a request."""

    NOTHING = 0
    A_TURN = 1
    """The instance is yielding its GPUs, or another model has asked for them first."""
    A_START = 2
    """Another model's engine has to load."""


def new_instance_id() -> str:
    return secrets.token_hex(6)


@frozen(kw_only=True)
class GroupMember:
    """One host's part in an instance that spans several. Its worker treats that part as an instance."""

    group: str
    """The id of the whole instance, which is also that of rank 0."""
    rank: int
    hosts: dict[str, str]
    """The workers' URLs by their ids. Ranks follow the order of the ids."""
    port: int = 0
    """Where the members meet. The worker of rank 0 chooses it."""

    def id_of(self, rank: int) -> str:
        return f"{self.group}-{rank}" if rank else self.group

    def worker_of(self, rank: int) -> str:
        return sorted(self.hosts)[rank]

    def url_of(self, rank: int) -> str:
        return self.hosts[self.worker_of(rank)]


@frozen(kw_only=True)
class MemberReport:
    id: str
    worker_id: str
    rank: int
    gpu_id: GpuSet | None = None
    devices: tuple[int, ...] = ()
    pid: int | None = None
    status: Status = Status.STARTING
    sleep_level: Level = Level.UNLOADED
    held_bytes: int = 0


@frozen(kw_only=True)
class Assignment:
    """An instance that a worker should have. Sending the same id again updates the spec in place."""

    id: str = field(
        validator=checks.must_be("short and have no slash", lambda text: len(text) <= 200 and "/" not in text)
    )
    """The id is part of the names of the instance's files."""
    spec: ModelSpec
    facts: ModelFacts = ModelFacts()
    allocation: Allocation = Allocation()
    owner: str | None = None
    """The id of the manager's store, or None for an instance started directly on the worker."""
    generation: int = 0
    """Rises each time that the model is restarted."""
    replaces: str | None = None
    """The instance that is to stop once this one runs."""
    level2_failed: bool = False
    warm: bool = True
    """Start the engine without waiting for a request."""
    urgent: bool = False
    """Start the engine as if a request were waiting, so that a busy neighbour has to yield."""
    commit: str | None = None
    """The commit of a Hub model. Without it, the instance keeps the first that it fetches."""
    on_trial: bool = False
    """If the engine cannot start, the manager goes back to an earlier spec. So its requests should wait."""
    spare: str | None = None
    """Why it exists, if it is a spare. An update can end that."""
    member: GroupMember | None = None

    @property
    def follows(self) -> bool:
        return self.member is not None and self.member.rank > 0

    @property
    def is_unasked_spare(self) -> bool:
        return self.spare is not None and self.spec.max_replicas is None

    @property
    def pinned_spec(self) -> ModelSpec:
        return self.spec.at_commit(self.commit)


@frozen(kw_only=True)
class InstanceReport:
    id: str = ""
    alias: str = ""
    """The instance's name on the worker: the model's alias, then `alias~2` and so on."""
    model: str = ""
    model_name: str | None = None
    worker_id: str = ""
    engine: str = DEFAULT_ENGINE
    engine_version: str | None = None
    is_fake: bool = False
    warm_up_path: str | None = None
    """The inference route that the engine answered at its warm-up."""
    profile: Profile | None = None

    status: Status = Status.STARTING
    sleep_level: Level = Level.UNLOADED
    level_name: str = Level.UNLOADED.name
    detail: str | None = None
    """What the instance is doing or waiting for."""
    is_fetching: bool = False
    """Its first start still waits for its files."""
    error: str | None = None
    error_code: Code | None = None
    log_excerpt: str | None = None
    crashes: int = 0
    level2_failed: bool = False
    is_failing: bool = False
    """Its remote service has failed its last calls. It still takes requests, since only they can show a recovery."""

    gpu_id: GpuSet | None = None
    tensor_split: str | None = None
    """llama.cpp's share of the model on each GPU, by the host's index."""
    allocation: Allocation = Allocation()
    held_bytes: int = 0
    """The bytes that the instance holds now. With several devices, this is the largest amount on any one."""
    can_sleep: bool = True
    ram_to_sleep: int = 0
    """The host RAM without which it would be unloaded, since it cannot use level 2."""
    stranded: bool = False
    """No eviction could make room for the instance on its devices."""
    rivals: tuple[str, ...] = ()
    """The awake instances that may have to be evicted before this one can wake."""
    holdup: Holdup = Holdup.NOTHING
    contested: bool = False
    """It is busy, and a neighbour waits for its GPUs."""
    port: int | None = None
    is_open: bool = False
    """Any user of its host can call the engine, until that is restarted."""
    pid: int | None = None

    created_at: float = 0
    last_used: float | None = None
    inflight_requests: int = 0
    queued_requests: int = 0
    paused_requests: int = 0
    """Those of the requests in flight that the sleeping engine keeps until its next wake."""
    batch_requests: int | None = None
    """The batch lines that it runs, which count nowhere else. None from a worker that cannot run any."""
    still_serving: bool = False
    """It is stopping, but takes requests, since a long one keeps its replacement from starting."""
    capacity: int = 256
    slots_at_start: int | None = None
    """The capacity that its engine was started for, if it cannot run more."""
    busy_share: float = 0
    """The share of recent time in which the instance had requests, from 0 to 1."""
    collisions: float = 0
    """How often the instance has recently evicted a neighbour that was in use."""
    turn_waits_s: float = 0
    """How long it has recently waited for such neighbours."""
    start_s: float | None = None
    """How long its last start took."""
    ttft_last: float | None = None
    ttft_avg: float | None = None
    e2e_last: float | None = None
    e2e_avg: float | None = None

    owner: str | None = None
    launch_hash: str = ""
    spec_hash: str = ""
    generation: int = 0
    replaces: str | None = None
    spare: str | None = None
    """Why it exists, if it is a spare."""
    exclusive: bool = False
    always_on: bool = False
    loras: tuple[str, ...] = ()
    base_hash: str = ""
    adapter_rank: int = 0
    """The highest rank of an adapter that the running engine can take. It is 0 if its adapters cannot change."""
    adapters_pending: bool = False
    """The engine does not have the last change of its adapters yet."""
    adapter_error: str | None = None
    revision: str | None = None
    """The commit of a Hub model."""
    member: GroupMember | None = None
    members: tuple[MemberReport, ...] = ()
    """A manager joins the workers' reports on an instance that spans hosts, and lists them here."""

    @property
    def follows(self) -> bool:
        return self.member is not None and self.member.rank > 0

    @property
    def parts(self) -> list["InstanceReport"]:
        """The instance as each of its hosts holds it."""
        return [
            evolve(
                self,
                id=each.id,
                worker_id=each.worker_id,
                gpu_id=each.gpu_id,
                allocation=evolve(self.allocation, devices=each.devices),
                pid=each.pid,
                status=each.status,
                sleep_level=each.sleep_level,
                held_bytes=each.held_bytes,
                member=self.member and evolve(self.member, rank=each.rank),
                members=(),
            )
            for each in self.members
        ] or [self]

    @property
    def leaving(self) -> bool:
        return self.status in (Status.STOPPING, Status.STOPPED)

    @property
    def awake(self) -> bool:
        return self.status is Status.RUNNING and self.sleep_level is Level.ACTIVE

    @property
    def asleep(self) -> bool:
        return self.sleep_level in (Level.SLEEP_1, Level.SLEEP_2)

    @property
    def lacks_memory(self) -> bool:
        """The engine has failed to get its memory more than once, as when another program has taken it."""
        return self.error_code is Code.RESOURCE_INSUFFICIENT and self.crashes > 1

    @property
    def load(self) -> int:
        return self.inflight_requests + self.queued_requests

    @property
    def heat(self) -> float:
        """How much the instance would delay a neighbour.

        Collisions count, since short requests barely show in `busy_share`.
        """
        return self.busy_share + self.collisions / 100

    def lacks_capacity_for(self, spec: ModelSpec) -> bool:
        return self.slots_at_start is not None and self.slots_at_start < (spec.rules.slots_at_start(spec) or 0)

    @classmethod
    def expected(cls, assignment: Assignment, worker_id: str) -> "InstanceReport":
        """The report that the assignment implies, before the worker has acted on it."""
        spec, gpus = assignment.spec, assignment.allocation.gpus
        return cls(
            id=assignment.id,
            alias=spec.alias,
            model=spec.alias,
            model_name=spec.model_name or spec.model_path,
            worker_id=worker_id,
            engine=spec.engine,
            is_fake=spec.fake,
            profile=spec.profile(assignment.facts, assignment.allocation.max_model_len),
            level2_failed=assignment.level2_failed,
            gpu_id=gpus or None,
            tensor_split=spec.rules.tensor_split(spec, gpus),
            allocation=assignment.allocation,
            capacity=spec.slots,
            owner=assignment.owner,
            launch_hash=spec.launch_hash(),
            spec_hash=spec.spec_hash(),
            generation=assignment.generation,
            replaces=assignment.replaces,
            spare=assignment.spare,
            is_fetching=assignment.warm,
            exclusive=spec.exclusive,
            always_on=spec.always_on,
            loras=tuple(spec.loras),
            base_hash=spec.base_hash(),
            revision=assignment.commit,
            member=assignment.member,
        )
