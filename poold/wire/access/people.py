"""People who have signed in, their sessions, and the messages of a sign-in."""

import hashlib
from functools import cached_property
from typing import Any

from attrs import field, frozen

from poold.domain import checks
from poold.domain.access import SESSION, KeyView
from poold.domain.quotas import Limits, Quota, QuotaState, key_id_for
from poold.wire.access.roles import AccessRole

SESSION_S = 12 * 3600


@frozen(kw_only=True)
class Person:
    id: str
    """It follows from the provider and its subject, so that a name that passes to someone else takes nothing along."""
    name: str
    role: AccessRole | None
    """None once their groups give them no entry."""
    team: str | None = None
    groups: tuple[str, ...] = ()
    """Those that `[oidc]` named at their last sign-in."""
    signed_in_at: float = 0
    sessions: dict[str, float] = field(factory=dict)
    """When each ends, by the hash of its secret."""

    @cached_property
    def key(self) -> KeyView:
        """What their sessions count as."""
        return KeyView(name=self.name, id=key_id_for(self.id, SESSION), role=self.role or "", team=self.team)


@frozen(kw_only=True)
class PeopleRules:
    limits: Limits
    recheck_s: float


@frozen(kw_only=True)
class OwnKeyRequest:
    """A person may narrow their key, but not widen it."""

    name: str = field(validator=checks.name)
    """The pool puts the person's name and a slash before it."""
    models: tuple[str, ...] | None = field(default=None, validator=checks.names)
    rpm: int | None = field(default=None, validator=checks.positive)
    tpm: int | None = field(default=None, validator=checks.positive)
    budget: Quota | None = None
    expires_at: float | None = None
    local_only: bool = False

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        return checks.with_unix_times(fields, "expires_at")


@frozen(kw_only=True)
class PersonView:
    name: str
    role: AccessRole | None
    team: str | None
    signed_in_at: float
    keys_stop_at: float
    """Unless they sign in again before."""
    sessions: int
    keys: tuple[str, ...]
    spending: QuotaState | None
    refusal: str | None = None
    """Set while their own budget or their team's is spent."""


@frozen
class PersonList:
    people: tuple[PersonView, ...]
    warnings: tuple[str, ...] = ()


@frozen(kw_only=True)
class Attempt:
    """One try to sign in. All its values follow from a seed in the browser's cookie, so no daemon has to keep it."""

    redirect_uri: str
    seed: str = field(repr=False)
    port: int | None = None
    """Where `poold login` waits for the provider's answer, on the browser's own machine."""

    @property
    def state(self) -> str:
        return self._derived("state")[:32] + (f".{self.port}" if self.port else "")

    @property
    def nonce(self) -> str:
        return self._derived("nonce")

    @property
    def verifier(self) -> str:
        return self._derived("verifier")

    def _derived(self, purpose: str) -> str:
        return hashlib.sha256(f"{purpose} {self.seed}".encode()).hexdigest()


@frozen
class SignInUrl:
    url: str


@frozen(kw_only=True)
class ProviderAnswer:
    attempt: Attempt
    code: str = field(repr=False)


@frozen
class SessionSecret:
    secret: str = field(repr=False)


@frozen
class SignInOffer:
    enabled: bool


@frozen
class ClientQuery:
    client: str
    model: str | None = None


@frozen(kw_only=True)
class ClientSettings:
    settings: str
    notes: tuple[str, ...]
