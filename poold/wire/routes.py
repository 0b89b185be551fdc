"""The route table: all that a router needs in order to serve without the manager."""

from enum import IntEnum
from functools import cached_property

from attrs import field, frozen

from poold.domain.access import KeyView, RetiredSecret
from poold.domain.errors import Code
from poold.domain.models.profile import Profile
from poold.domain.presets import Preset
from poold.domain.quotas import KEY, TEAM, Allowance, Owner, Price, Quota, Team
from poold.domain.splits import Split
from poold.models.instance import Holdup


class Readiness(IntEnum):
    AWAKE = 0
    ASLEEP = 1
    STARTING = 2
    UNLOADED = 3
    FAILED = 4


@frozen(kw_only=True)
class Target:
    """One instance of a model. It has no counters, so that requests do not change the route table."""

    id: str
    worker_id: str
    readiness: Readiness
    capacity: int
    engine: str = ""
    """It differs from the route's while the model changes its engine."""
    rivals: tuple[str, ...] = ()
    holdup: Holdup = Holdup.NOTHING
    contested: bool = False
    sleeps_deeply: bool = False
    """Its wake reads the weights from disk."""
    loras: tuple[str, ...] = ()
    """The adapters of this instance. They differ from the model's while its engines are being replaced."""
    spare: bool = False
    """The load does not need this instance. It gets only the requests for which the others have no slot."""


@frozen(kw_only=True)
class Route:
    alias: str
    engine: str = ""
    targets: tuple[Target, ...] = ()
    created_at: float = 0
    loras: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    request_timeout_s: float | None = None
    aliases: tuple[str, ...] = ()
    description: str | None = None
    served_name: str | None = None
    defaults: Preset = field(factory=dict)
    overrides: Preset = field(factory=dict)
    system_prompt: str | None = None
    paths: tuple[str, ...] = ()
    spill_after_s: float | None = None
    profile: Profile = Profile()
    fit_max_tokens: bool | None = None
    shared_cache: bool = False
    price: Price | None = None
    marks_stream_ends: bool = True
    """A stream that stops without its API's last event has failed."""
    resumable: bool = True
    """The model's engines can continue a broken stream."""
    why_none: str | None = None
    """Why there is no target."""
    refusal: Code | None = None
    """Set if no target will appear, so that requests fail at once with this code."""

    @property
    def why_down(self) -> str | None:
        """Why a split passes the model over."""
        if self.targets and all(each.readiness is Readiness.FAILED for each in self.targets):
            return "It is failing."
        return self.why_none


@frozen(kw_only=True)
class Policy:
    keys: dict[str, KeyView] = field(factory=dict)
    """By the hash of the secret."""
    splits: dict[str, Split] = field(factory=dict)
    teams: dict[str, Team] = field(factory=dict)
    retired: dict[str, RetiredSecret] = field(factory=dict)
    """By the hash of the secret."""
    salt_secret: str = field(default="", repr=False)
    """The salts of the prefix caches are derived from it."""

    @cached_property
    def keys_by_id(self) -> dict[str, KeyView]:
        return {key.id: key for key in self.keys.values()}

    @cached_property
    def allowances(self) -> dict[Owner, Allowance]:
        """Of the keys and teams that have any limit."""
        holders: dict[Owner, KeyView | Team] = {(KEY, key.id): key for key in self.keys.values()}
        holders |= {(TEAM, team.name): team for team in self.teams.values()}
        return {
            owner: Allowance(owner[0], each.name, each.rpm, each.tpm, each.budget)
            for owner, each in holders.items()
            if each.rpm or each.tpm or each.budget
        }

    @cached_property
    def quotas(self) -> dict[Owner, Quota]:
        return {owner: each.budget for owner, each in self.allowances.items() if each.budget}


@frozen(kw_only=True)
class RouteQuery:
    epoch: str = ""
    version: int = 0
    wait_s: float = 0
    """How long to wait for a version after this one."""
    protocol: int = 0


@frozen(kw_only=True)
class RouteUpdate:
    """What has changed since the version asked about. A part that is None has not."""

    epoch: str
    """Identifies the manager's term. Versions of different epochs cannot be compared."""
    version: int
    whole: bool = False
    routes: dict[str, Route | None] = field(factory=dict)
    workers: dict[str, str] | None = None
    """URLs by worker id."""
    policy: Policy | None = None
    settled: bool = True
    """False until a new manager has heard from all workers. Until then, a router keeps the routes to the others."""
