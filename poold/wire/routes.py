"""The route table: all that a router needs in order to serve without the manager."""

import time
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cached_property
from itertools import chain
from typing import Any

from attrs import evolve, field, fields, frozen, resolve_types

from poold.domain.access import KeySpec, KeyView, RetiredSecret
from poold.domain.errors import Code
from poold.domain.models.profile import Profile
from poold.domain.presets import Preset
from poold.domain.quotas import KEY, PERSON, TEAM, Allowance, Limits, Owner, Price, Quota, Team
from poold.domain.splits import Split
from poold.models.instance import Holdup
from poold.wire.access.people import PeopleRules, Person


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
    canary: "CanaryRoute | None" = None

    @property
    def why_down(self) -> str | None:
        """Why a split passes the model over."""
        if self.targets and all(each.readiness is Readiness.FAILED for each in self.targets):
            return "It is failing."
        return self.why_none


@frozen(kw_only=True)
class CanaryRoute(Route):
    """The route of the spec that is being tried under the model's name."""

    round: str
    """Figures of different rounds are not added up."""
    percent: float
    mirror: bool

    @cached_property
    def _sides(self) -> Split:
        return Split(name=self.round, targets={"stable": 100 - self.percent, "canary": self.percent})

    def takes(self, session: str | None) -> bool:
        """All routers agree on a session, and a larger share moves none back."""
        return self._sides.choose(session) == "canary"


resolve_types(Route)
resolve_types(CanaryRoute)


@frozen(kw_only=True)
class Policy:
    keys: dict[str, KeyView] = field(factory=dict)
    """By the hash of the secret."""
    splits: dict[str, Split] = field(factory=dict)
    teams: dict[str, Team] = field(factory=dict)
    retired: dict[str, RetiredSecret] = field(factory=dict)
    """By the hash of the secret."""
    config_keys: dict[str, KeyView] = field(factory=dict)
    """The manager's `api_keys` and `admin_key` by their hashes, for the routers of joined hosts."""
    salt_secret: str = field(default="", repr=False)
    """The salts of the prefix caches are derived from it."""
    people: dict[str, Person] = field(factory=dict)
    """By id."""
    people_rules: PeopleRules | None = None
    """None in a pool without sign-in."""

    @cached_property
    def keys_by_id(self) -> dict[str, KeyView]:
        return {key.id: key for key in self.keys.values()}

    @cached_property
    def sessions(self) -> dict[str, Person]:
        """By the hash of the secret."""
        return {digest: person for person in self.people.values() for digest in person.sessions}

    def why_stopped(self, key: KeySpec) -> str | None:
        if key.expires_at is not None and key.expires_at <= time.time():
            return "This API key has expired. Ask for a new one."
        if not (person_id := key.person):
            return None
        person, rules = self.people.get(person_id), self.people_rules
        if rules is None or person is None or person.role is None:
            return "This key or session belongs to a person who can no longer sign in to this pool."
        if not key.is_session and person.signed_in_at + rules.recheck_s <= time.time():
            return f"{person.name} must sign in again at the pool's page. This key then works as before."
        return None

    @cached_property
    def allowances(self) -> dict[Owner, Allowance]:
        """Of the keys, people and teams that have any limit."""
        rules = self.people_rules
        holders: Iterable[tuple[str, str, str, KeyView | Team | Limits]] = chain(
            ((KEY, key.id, key.name, key) for key in self.keys.values()),
            ((TEAM, team.name, team.name, team) for team in self.teams.values()),
            ((PERSON, each.id, each.name, rules.limits) for each in self.people.values()) if rules else (),
        )
        return {
            (scope, at): Allowance(scope, name, each.rpm, each.tpm, each.budget)
            for scope, at, name, each in holders
            if each.rpm or each.tpm or each.budget
        }

    @cached_property
    def quotas(self) -> dict[Owner, Quota]:
        return {owner: each.budget for owner, each in self.allowances.items() if each.budget}


@frozen
class Revocations:
    retired: dict[str, RetiredSecret]

    def undone_in(self, keys: Mapping[str, KeyView]) -> dict[str, RetiredSecret]:
        """Those whose keys are back, as after a restore. A config file's keys follow that file."""
        return {
            digest: old
            for digest, old in self.retired.items()
            if (key := keys.get(digest))
            and (key.id, key.created_at) == (old.key_id, old.created_at)
            and not key.sources
        }


@frozen
class PolicyChange:
    """With thousands of keys, a router would stall if every sign-in made it read the whole policy."""

    changed: Policy
    """Its tables have only the entries that are new or different."""
    removed: dict[str, tuple[str, ...]]
    """By table."""

    @staticmethod
    def between(old: Policy, new: Policy) -> "PolicyChange":
        changed, removed = {}, {}
        for name, rows in _tables_of(new).items():
            before = getattr(old, name)
            changed[name] = {at: row for at, row in rows.items() if before.get(at) is not row}
            removed[name] = tuple(before.keys() - rows.keys())
        return PolicyChange(evolve(new, **changed), removed)  # type: ignore[arg-type]

    def applied_to(self, old: Policy) -> Policy:
        tables = {name: getattr(old, name) | rows for name, rows in _tables_of(self.changed).items()}
        for name, rows in tables.items():
            for at in self.removed.get(name, ()):
                rows.pop(at, None)
        return evolve(self.changed, **tables)


def _tables_of(policy: Policy) -> dict[str, dict[str, Any]]:
    return {each.name: rows for each in fields(Policy) if isinstance(rows := getattr(policy, each.name), dict)}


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
    policy_change: PolicyChange | None = None
    """In place of `policy`."""
    settled: bool = True
    """False until a new manager has heard from all workers. Until then, a router keeps the routes to the others."""
