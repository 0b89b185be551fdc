"""What the manager keeps in its store."""

from functools import cached_property
from typing import Any

from attrs import evolve, field, frozen

from poold.domain import codec
from poold.domain.access import KeyView
from poold.domain.gpus import GpuSet
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.wire.fleet import SpecVersion
from poold.wire.messages import API_SOURCE

API = API_SOURCE
ROUTERS = "routers"
"""The key of the `AccessRecord`."""
AUTHORITY, AUTHORITY_KEY = "ca-certificate", "ca-key"
"""Among the `PoolSecret`s."""
VERSIONS_KEPT = 10


def with_api(sources: tuple[str, ...]) -> tuple[str, ...]:
    return sources if API in sources else (API, *sources)


@frozen
class Pin:
    """GPUs given with `load`. They are kept beside the spec, which may belong to a file."""

    gpu_id: GpuSet | None = None
    exclusive: bool = False


@frozen(kw_only=True)
class Canary:
    """A changed spec that runs beside the model's own."""

    id: str
    defined: ModelSpec
    pin: Pin | None
    shares_engines: bool
    started_at: float
    percent: float = 5
    mirror: bool = False
    ended: str | None = None
    """Why it has ended. It stays until the next one, so that its instances are never taken for the model's."""

    @property
    def round(self) -> str:
        return f"{self.id}-mirror" if self.mirror else self.id

    def after_change(self, old: ModelSpec, new: ModelSpec) -> "Canary | None":
        """A change that does what the canary does takes over its engines. Any other ends it."""
        if self.ended:
            return self
        is_taken_over = new == self.defined or old.launch_hash() != new.launch_hash() == self.defined.launch_hash()
        return None if is_taken_over else evolve(self, ended="the model was changed.")


@frozen(kw_only=True)
class ModelRecord:
    defined: ModelSpec
    """The present version. `spec` is this with the pin."""
    sources: tuple[str, ...]
    """`API`, and the ids of the nodes whose config files hold this definition."""
    created_at: float
    stopped: bool = False
    generation: int = 0
    pin: Pin | None = None
    level2_failed: bool = False

    version: int = 1
    changed_at: float | None = None
    changed_by: str = ""
    has_run: bool = False
    """An engine has served this version, or one that differs from it only in what changes in place."""
    commit: str | None = None
    """The commit that all replicas of a Hub model serve. The first to fetch the model decides it."""
    earlier: tuple[SpecVersion, ...] = ()
    stands_in_for: str | None = None
    """After a rollback, the hash of the definition that the files still have. `defined` holds until that changes."""
    rolled_back: str | None = None
    canary: Canary | None = None
    canary_replaced_at: float | None = None
    """When a canary last took the place of an ended one, whose spec is then gone."""

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        """Format 1 may hold the files' definition, with the one that stands in for it as `restored`."""
        if not fields.get("restored"):
            return fields
        of_files = codec.read(fields.get("defined"), ModelSpec)
        return fields | {"defined": fields["restored"], "stands_in_for": of_files.spec_hash()}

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

    @cached_property
    def base_hash(self) -> str:
        return self.spec.base_hash()

    @property
    def running_canary(self) -> Canary | None:
        return self.canary if self.canary and not self.canary.ended else None

    @cached_property
    def candidate(self) -> "ModelRecord | None":
        """The model as its canary has it. The description gives the canary's instances a spec hash of their own."""
        if self.canary is None:
            return None
        marked = evolve(self.canary.defined, description=f"The canary {self.canary.id}")
        return evolve(
            self._next_version(marked, "", self.canary.started_at), pin=self.canary.pin, earlier=(), canary=None
        )

    def is_canary(self, instance: InstanceReport) -> bool:
        return self.candidate is not None and instance.spec_hash == self.candidate.spec_hash

    def is_defined_as(self, claim: object) -> bool:
        """Whether a source that has this definition has nothing new to say."""
        if self.stands_in_for and isinstance(claim, ModelSpec):
            return claim.spec_hash() == self.stands_in_for
        return claim == self.defined

    def is_run_by(self, instance: InstanceReport) -> bool:
        is_same_launch = (instance.launch_hash, instance.generation) == (self.launch_hash, self.generation)
        return is_same_launch and not instance.lacks_capacity_for(self.spec)

    @property
    def history(self) -> tuple[SpecVersion, ...]:
        present = SpecVersion(
            version=self.version,
            spec=self.defined,
            changed_at=self.changed_at or self.created_at,
            changed_by=self.changed_by,
            has_run=self.has_run,
            commit=self.commit,
            generation=self.generation,
        )
        return *self.earlier, present

    @property
    def known_versions(self) -> tuple[SpecVersion, ...]:
        """With the canary's, whose secrets and weights need the same care."""
        return *self.history, *(self.candidate.history if self.candidate else ())

    @property
    def fallback(self) -> SpecVersion | None:
        """The version to go back to if this one cannot start."""
        return None if self.has_run else next((each for each in reversed(self.earlier) if each.has_run), None)

    def redefined(self, defined: ModelSpec, by: str, at: float) -> "ModelRecord":
        new = self if defined == self.defined else self._next_version(defined, by, at)
        return evolve(new, stands_in_for=None, rolled_back=None)

    def updated(self, by: str, at: float) -> "ModelRecord":
        """The record with its revision resolved anew."""
        new = self._next_version(self.defined, by, at)
        return evolve(new, commit=None, has_run=False, generation=self.generation + 1)

    def rolled_back_to(self, old: SpecVersion, by: str, at: float, why: str | None) -> "ModelRecord":
        new = self._next_version(old.spec, by, at)
        of_files = self.stands_in_for or self.defined.spec_hash()
        is_overriding = self.sources != (API,) and old.spec.spec_hash() != of_files
        return evolve(
            new,
            stands_in_for=of_files if is_overriding else None,
            rolled_back=why or (f"Version {old.version} holds in place of its file's spec." if is_overriding else None),
            commit=old.commit or new.commit,
            # Engines of that commit may still run, while those of the other have to go.
            generation=old.generation if old.commit and old.commit != self.commit else self.generation,
            # An automatic rollback is never followed by another.
            has_run=new.has_run if why is None else True,
        )

    def _next_version(self, spec: ModelSpec, by: str, at: float) -> "ModelRecord":
        """The pin, the commit and `level2_failed` are dropped if the change affects them."""
        old, earlier = self.defined, list(self.history)
        if len(earlier) >= VERSIONS_KEPT:
            # A rollback needs the last version that ran, and the edit that failed.
            del earlier[2 if earlier[0] == self.fallback else 0]
        same_launch = old.launch_hash() == spec.launch_hash()
        same_files = (old.source, old.files.revision) == (spec.source, spec.files.revision)
        return evolve(
            self,
            defined=spec,
            pin=self.pin if (old.gpu_id, old.exclusive) == (spec.gpu_id, spec.exclusive) else None,
            level2_failed=self.level2_failed and same_launch,
            has_run=self.has_run and not needs_new_engine(old, spec),
            commit=self.commit if same_files else None,
            version=self.version + 1,
            changed_at=at,
            changed_by=by,
            earlier=tuple(earlier),
            canary=self.canary and self.canary.after_change(old, spec),
            rolled_back=None,
        )


def needs_new_engine(old: ModelSpec, new: ModelSpec) -> bool:
    """Whether an engine that was started for `old` cannot run `new`."""
    before, after = old.rules.slots_at_start(old), new.rules.slots_at_start(new)
    return old.launch_hash() != new.launch_hash() or (after or 0) > (before or 0)


@frozen(kw_only=True)
class SplitRecord:
    defined: Split
    sources: tuple[str, ...]
    version: int = field(default=1, eq=False)

    def is_defined_as(self, claim: object) -> bool:
        return claim == self.defined


@frozen(kw_only=True)
class TeamRecord:
    defined: Team
    sources: tuple[str, ...]
    version: int = field(default=1, eq=False)


Versioned = ModelRecord | SplitRecord | TeamRecord | KeyView
"""The registry sets their versions as it stores them."""


@frozen
class Tombstone:
    """What is left of a deleted definition."""

    version: int
    deleted_at: float


@frozen(kw_only=True)
class WorkerRecord:
    """Lets a new manager ask for reports, instead of waiting for heartbeats."""

    worker_url: str
    draining: bool = False
    lost: bool = False
    """The worker has timed out, so a new manager does not wait for it again."""
    drained_until: float | None = None
    lent_gpus: dict[str, float | None] = field(factory=dict)
    """By index, each with the Unix time at which it is taken back."""


@frozen
class JoinedHost:
    fingerprint: str
    """Of the key that its certificates are for."""


@frozen
class InviteRecord:
    expires_at: float


@frozen
class AccessRecord:
    closed: bool = False
    """The last key has been revoked, and routers still ask every client for a key."""


@frozen
class ConfigKeys:
    ids: tuple[str, ...]


@frozen
class PoolSecret:
    value: str = field(repr=False)


@frozen
class SeenBatches:
    ids: tuple[str, ...] = ()
