"""API keys, and what they have used."""

import hashlib
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Self

from attrs import Factory, evolve, field, fields_dict, frozen

from poold.domain import checks
from poold.domain.checks import FieldError, positive
from poold.domain.quotas import Quota, Tally, rounded, team_name

KEY_PREFIX = "sk-poold-"
BATCHES_REMEMBERED = 20
"""How many usage batch ids the manager keeps for each router, so that it can skip repeats."""

# Usage is counted under these names for requests with no key, a key from the config, or the admin key.
ANONYMOUS, FROM_CONFIG, ADMIN = "anonymous", "config", "admin"


def is_reserved(name: str) -> bool:
    """Whether usage is already counted under this name, so that no created key may have it."""
    return name in (ANONYMOUS, ADMIN) or name.partition(":")[0] == FROM_CONFIG


def hash_key(secret: str) -> str:
    """Keys are long and random, so a fast hash is enough, and it can run on every request."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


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

    @property
    def id(self) -> str:
        """What owns the key's usage, limits and files. No other key ever has it, and a new secret leaves it alone."""
        return self.name

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(text := fields.get("expires_at"), str):
            return fields
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            problem = f"must be Unix time or a date such as '2030-01-31', not {checks.shown(text)}"
            raise FieldError("expires_at", problem) from None
        return fields | {"expires_at": moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()}

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


@frozen(kw_only=True)
class KeyView(KeySpec):
    id: str = Factory(lambda key: key.name, takes_self=True)
    """A key that was made before keys had ids has its usage under its name, which is therefore its id."""
    created_at: float = 0
    hint: str = ""
    """The key's last characters, so that its holder can recognise it."""


@frozen(kw_only=True)
class KeyReply(KeyView):
    warnings: tuple[str, ...] = ()


@frozen(kw_only=True)
class NewKey(KeyReply):
    key: str = field(repr=False)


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


@frozen(kw_only=True)
class Charge(UsageRow):
    """Usage as it is counted and stored. The API shows it without the id, which for some keys follows the secret."""

    key_id: str = ""
    """Empty in usage from before keys had ids."""

    @property
    def payer(self) -> str:
        return self.key_id or self.key

    def shown(self) -> UsageRow:
        return UsageRow(**{name: getattr(self, name) for name in _SHOWN})

    def count_in(self, tally: Tally) -> None:
        tally.add(self.day, self.payer, self.team, self.prompt_tokens + self.completion_tokens, self.cost)


@frozen(kw_only=True)
class UsageBatch:
    """What a router has counted since its last batch. The id makes it idempotent."""

    router: str = field(validator=checks.name)
    id: str
    rows: tuple[Charge, ...]


CALLER: ContextVar[str] = ContextVar("caller", default="")
"""In words, who has made the admin call that is being served."""
