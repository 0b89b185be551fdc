"""API keys, and what they have used."""

import hashlib
import re
from functools import lru_cache
from operator import attrgetter
from secrets import token_urlsafe
from typing import Annotated, Any, Self

from attrs import Factory, evolve, field, fields_dict, frozen

from poold.domain import checks
from poold.domain.checks import FieldError, OneOf, not_negative, positive
from poold.domain.codec import OMIT_IF_EMPTY
from poold.domain.quotas import Quota, Tally, key_id_for, person_of, rounded, team_name

KEY_PREFIX = "sk-poold-"
KEY_VARIABLE = "POOLD_API_KEY"
SESSION = "session"
"""In place of a key's own part of an id, for what a person does in the browser or after `poold login`."""
BATCHES_REMEMBERED = 20
"""How many usage batch ids the manager keeps for each router, so that it can skip repeats."""

# Usage is counted under these names for requests with no key, a key from the config, or the admin key.
ANONYMOUS, FROM_CONFIG, ADMIN = "anonymous", "config", "admin"
IMPORTED = "(imported)"
"""In place of a model, for what a key had spent before it came to poold."""
KEY_ROLES = ("client", "viewer", "operator", "admin")
"""Only people can have the other roles."""


def is_reserved(name: str) -> bool:
    """Whether usage is already counted under this name, so that no created key may have it."""
    return name in (ANONYMOUS, ADMIN) or name.partition(":")[0] == FROM_CONFIG


def new_secret() -> str:
    return KEY_PREFIX + token_urlsafe(32)


@lru_cache(maxsize=256)
def hash_key(secret: str) -> str:
    """Keys are long and random, so a fast hash is enough, and it can run on every request."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def hint_of_hash(digest: str) -> str:
    """For a key of which poold has seen only the hash."""
    return f"#{digest[:4]}"


def id_of_secret(secret: str) -> str:
    """The id of a key that a config file holds."""
    return hash_key(secret)[:16]


def without_keys(text: str) -> str:
    """Masks API keys in a client's text, since a client may send its key where a name belongs."""
    return re.sub(KEY_PREFIX + r"[\w-]+", KEY_PREFIX + "***", text) if KEY_PREFIX in text else text


@frozen(kw_only=True)
class KeySpec:
    name: str = field(validator=checks.name)
    models: tuple[str, ...] | None = field(default=None, validator=checks.names)
    """The model names that the key may use. None allows all."""
    rpm: int | None = field(default=None, validator=positive)
    """Requests per minute."""
    tpm: int | None = field(default=None, validator=positive)
    """Prompt and completion tokens per minute."""
    priority: int = 0
    """Queues serve keys of higher priority first."""
    expires_at: float | None = None
    """Unix time. An ISO 8601 date or time is accepted too, in UTC unless it says otherwise."""
    team: str | None = field(default=None, validator=team_name)
    budget: Quota | None = None
    local_only: bool = False
    """Its requests never reach a remote service."""
    role: Annotated[str, OneOf(lambda: KEY_ROLES)] = "client"
    networks: tuple[str, ...] = field(default=(), validator=checks.networks)
    """A request from one of these that has no known key counts as this key."""

    def __attrs_post_init__(self) -> None:
        if self.networks and self.role != "client":
            raise FieldError("networks", "is only for the role client")

    @property
    def id(self) -> str:
        """What owns the key's usage, limits and files. No other key ever has it, and a new secret leaves it alone."""
        return self.name

    @property
    def person(self) -> str:
        """The id of the person whose key it is, or ""."""
        return person_of(self.id)

    @property
    def is_session(self) -> bool:
        return self.id == key_id_for(self.person, SESSION)

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        return checks.with_unix_times(fields, "expires_at")

    def settings(self) -> dict[str, Any]:
        """The fields that whoever makes a key may choose."""
        return {name: getattr(self, name) for name in fields_dict(KeySpec)}


@frozen(kw_only=True)
class SpentBefore:
    tokens: int = field(default=0, validator=not_negative)
    cost: float = field(default=0, validator=not_negative)


@frozen(kw_only=True)
class ImportedKey(KeySpec):
    """A key whose secret exists already, as in a config file."""

    sha256: str | None = field(default=None, repr=False)
    """The hash of the secret, in hex."""
    spent: SpentBefore | None = None
    """What it has used of its budget in this period. It is counted once. A number is in the budget's unit."""

    def __attrs_post_init__(self) -> None:
        KeySpec.__attrs_post_init__(self)
        # The value is not shown, since it may be the secret itself.
        if self.sha256 is not None and (not re.fullmatch("[0-9a-f]{64}", self.sha256) or self.sha256 == hash_key("")):
            raise FieldError("sha256", "must be the SHA-256 of a secret, as 64 hex digits")

    @staticmethod
    def respell_input(fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(spent := fields.get("spent"), int | float):
            counts_tokens = isinstance(budget := fields.get("budget"), dict) and budget.get("cost") is None
            fields = fields | {"spent": {"tokens" if counts_tokens else "cost": spent}}
        return fields | {"sha256": digest.lower()} if isinstance(digest := fields.get("sha256"), str) else fields


@frozen(kw_only=True)
class KeyRequest(ImportedKey):
    secret: str | None = field(default=None, repr=False, validator=checks.secrets)
    """An existing secret, in place of a new one."""

    def __attrs_post_init__(self) -> None:
        ImportedKey.__attrs_post_init__(self)
        if self.secret and self.sha256:
            raise FieldError("secret", "says the same as sha256; keep one of them")


@frozen(kw_only=True)
class KeyView(KeySpec):
    id: str = Factory(lambda key: key.name, takes_self=True)
    """A key that was made before keys had ids has its usage under its name, which is therefore its id."""
    version: int = field(default=1, eq=False)
    created_at: float = 0
    hint: str = ""
    """The key's last characters, so that its holder can recognise it."""
    rotated_at: float | None = field(default=None, metadata=OMIT_IF_EMPTY)
    is_imported: bool = field(default=False, metadata=OMIT_IF_EMPTY)
    """poold has not made its secret."""
    sources: tuple[str, ...] = field(default=(), metadata=OMIT_IF_EMPTY)
    """The config files that define it."""


@frozen
class RetiredSecret:
    """One that has been revoked or rotated."""

    key_id: str
    until: float = 0
    """It still counts as that key until this Unix time."""
    is_imported: bool = False
    created_at: float = 0
    """That of the key. One that is made again with the same secret has another."""
    seal: str = ""
    """With it, the router of a joined host can prove the revocation to a manager that has been restored."""


@frozen(kw_only=True)
class KeyReply(KeyView):
    warnings: tuple[str, ...] = ()


@frozen(kw_only=True)
class NewKey(KeyReply):
    key: str | None = field(repr=False)
    """Null if only its hash was given."""


@frozen(kw_only=True)
class UsageRow:
    day: str
    """In UTC."""
    key: str
    model: str
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    team: str | None = None
    """The key's team at the time."""
    cost: float = 0
    """At the model's price of the time."""

    def plus(self, other: "UsageRow") -> Self:
        return evolve(
            self,
            requests=self.requests + other.requests,
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            completion_tokens=self.completion_tokens + other.completion_tokens,
            cost=rounded(self.cost + other.cost),
        )


_SHOWN = tuple(fields_dict(UsageRow))
_shown_values = attrgetter(*_SHOWN)


@frozen(kw_only=True)
class Charge(UsageRow):
    """Usage as it is counted and stored. The API shows it without the id, which for some keys follows the secret."""

    key_id: str = ""
    """Empty in usage from before keys had ids."""

    @property
    def payer(self) -> str:
        return self.key_id or self.key

    def shown(self) -> UsageRow:
        return UsageRow(**dict(zip(_SHOWN, _shown_values(self), strict=True)))

    def count_in(self, tally: Tally) -> None:
        tally.add(self.day, self.payer, self.team, self.prompt_tokens + self.completion_tokens, self.cost)


@frozen(kw_only=True)
class UsageBatch:
    """What a router has counted since its last batch. The id makes it idempotent."""

    router: str = field(validator=checks.name)
    id: str
    rows: tuple[Charge, ...]
