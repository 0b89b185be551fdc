"""What the manager keeps in its store."""

from functools import cached_property

from attrs import evolve, frozen

from poold.domain.gpus import GpuSet
from poold.domain.models.spec import ModelSpec
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.domain.wire.messages import API_SOURCE

API = API_SOURCE


def with_api(sources: tuple[str, ...]) -> tuple[str, ...]:
    return sources if API in sources else (API, *sources)


@frozen
class Pin:
    """GPUs given with `load`. They are kept beside the spec, which may belong to a file."""

    gpu_id: GpuSet | None = None
    exclusive: bool = False


@frozen(kw_only=True)
class ModelRecord:
    defined: ModelSpec
    sources: tuple[str, ...]
    """`API`, and the ids of the nodes whose config files hold this definition."""
    created_at: float
    stopped: bool = False
    generation: int = 0
    pin: Pin | None = None
    level2_failed: bool = False

    @cached_property
    def spec(self) -> ModelSpec:
        if self.pin is None:
            return self.defined
        if self.pin.gpu_id is None:
            return evolve(self.defined, exclusive=self.pin.exclusive)
        return evolve(self.defined, gpu_id=self.pin.gpu_id, exclusive=self.pin.exclusive, tensor_parallel_size=None)

    @cached_property
    def launch_hash(self) -> str:
        return self.spec.launch_hash()

    @cached_property
    def spec_hash(self) -> str:
        return self.spec.spec_hash()

    def redefined(self, defined: ModelSpec) -> "ModelRecord":
        """The record with a new definition. The pin and `level2_failed` are dropped if the change affects them."""
        old = self.defined
        same_place = (old.gpu_id, old.exclusive) == (defined.gpu_id, defined.exclusive)
        return evolve(
            self,
            defined=defined,
            pin=self.pin if same_place else None,
            level2_failed=self.level2_failed and old.launch_hash() == defined.launch_hash(),
        )


@frozen(kw_only=True)
class SplitRecord:
    defined: Split
    sources: tuple[str, ...]


@frozen(kw_only=True)
class TeamRecord:
    defined: Team
    sources: tuple[str, ...]


@frozen(kw_only=True)
class WorkerRecord:
    """Lets a new manager ask for reports, instead of waiting for heartbeats."""

    worker_url: str
    draining: bool = False
    lost: bool = False
    """The worker has timed out, so a new manager does not wait for it again."""


@frozen
class AccessRecord:
    closed: bool = False
    """The last key has been revoked, and routers still ask every client for a key."""


@frozen
class SeenBatches:
    ids: tuple[str, ...] = ()
