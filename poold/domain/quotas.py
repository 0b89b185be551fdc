"""Prices, teams, and the budgets of keys and teams."""

import time
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, lru_cache
from typing import Annotated

from attrs import field, frozen

from poold.domain.checks import MAX_NAME_LENGTH, FieldError, OneOf, must_be, names, not_negative, positive
from poold.util.units import DAY_S, plural

TOTAL = "total"
PERIODS = ("day", "week", "month", TOTAL)
Period = Annotated[str, OneOf(lambda: PERIODS)]
KEY, PERSON, TEAM = "key", "person", "team"
Owner = tuple[str, str]
"""`KEY` or `PERSON` and an id, or `TEAM` and a team's name."""

RPM, TPM, TOKENS, COST = "rpm", "tpm", "tokens", "cost"
RATES = (RPM, TPM)

_COST_DIGITS = 12

team_name = must_be(
    f"up to {MAX_NAME_LENGTH} characters on one line, with no space at either end",
    lambda name: name.strip(".") and name == name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH,
)


@frozen(kw_only=True)
class Price:
    """For a million tokens, in the operator's own currency."""

    input: float = field(default=0, validator=not_negative)
    output: float = field(default=0, validator=not_negative)
    cached_input: float | None = field(default=None, validator=not_negative)
    """For the prompt tokens that came from a cache. None stands for `input`."""

    def of(self, prompt_tokens: int, completion_tokens: int, cached_tokens: int = 0) -> float:
        cached = cached_tokens * (self.input if self.cached_input is None else self.cached_input)
        return ((prompt_tokens - cached_tokens) * self.input + cached + completion_tokens * self.output) / 1e6


@frozen(kw_only=True)
class Quota:
    """It is spent as soon as either amount is."""

    tokens: int | None = field(default=None, validator=not_negative)
    """Prompt and completion tokens."""
    cost: float | None = field(default=None, validator=not_negative)
    period: Period
    """In UTC. A week begins on Monday, and a total never renews."""

    def __attrs_post_init__(self) -> None:
        if self.tokens is None and self.cost is None:
            raise FieldError("tokens", "or cost is required")

    def __str__(self) -> str:
        tokens = [] if self.tokens is None else [plural(self.tokens, "token")]
        cost = [] if self.cost is None else [f"{amount(self.cost)} in cost"]
        return " or ".join(tokens + cost) + (" in total" if self.period == TOTAL else f" a {self.period}")

    def share(self, tokens: int, cost: float) -> float:
        """How much of it so many tokens and such a cost are. From 1 on, it is spent."""
        of_tokens = 0 if self.tokens is None else tokens / self.tokens if self.tokens else 1
        of_cost = 0 if self.cost is None else rounded(cost) / self.cost if self.cost else 1
        return max(of_tokens, of_cost)

    def renews_at(self, day: str) -> float | None:
        if self.period == TOTAL:
            return None
        start = datetime.fromisoformat(period_of(self.period, day)).replace(tzinfo=UTC)
        if self.period == "month":
            return (start + timedelta(31)).replace(day=1).timestamp()
        return (start + timedelta(7 if self.period == "week" else 1)).timestamp()


@frozen(kw_only=True)
class Limits:
    rpm: int | None = field(default=None, validator=positive)
    tpm: int | None = field(default=None, validator=positive)
    budget: Quota | None = None


@frozen(kw_only=True)
class Team:
    """What it sets holds for all of its keys together, beside each key's own settings."""

    name: str = field(validator=team_name)
    models: tuple[str, ...] | None = field(default=None, validator=names)
    """The model names that its keys may use. None allows all."""
    rpm: int | None = field(default=None, validator=positive)
    tpm: int | None = field(default=None, validator=positive)
    budget: Quota | None = None
    local_only: bool = False
    """Its keys' requests never reach a remote service."""


@frozen
class Allowance:
    """The limits of one key, person or team, for the whole pool."""

    scope: str
    name: str
    rpm: int | None
    tpm: int | None
    budget: Quota | None

    @cached_property
    def limits(self) -> dict[str, float]:
        """By unit."""
        budget = self.budget
        amounts = {RPM: self.rpm, TPM: self.tpm} | ({TOKENS: budget.tokens, COST: budget.cost} if budget else {})
        return {unit: amount for unit, amount in amounts.items() if amount is not None}


@frozen(kw_only=True)
class QuotaState:
    scope: str
    """Whether `name` is that of a "key", a "person" or a "team"."""
    name: str
    budget: Quota
    spent_tokens: int
    spent_cost: float
    tokens_left: int | None
    cost_left: float | None
    renews_at: float | None
    """Unix time. A total has none."""

    @property
    def share(self) -> float:
        return self.budget.share(self.spent_tokens, self.spent_cost)


@frozen
class Spent:
    """What one key or team has spent in one period."""

    scope: str
    name: str
    period: str
    start: str
    tokens: int
    cost: float


class Tally:
    """The sums that budgets are checked against."""

    def __init__(self) -> None:
        self._sums: dict[Owner, dict[tuple[str, str], tuple[int, float]]] = {}

    def add(self, day: str, key: str, team: str | None, tokens: int, cost: float) -> None:
        for owner in owners_of(key, team):
            self.add_to(owner, day, tokens, cost)

    def add_to(self, owner: Owner, day: str, tokens: float = 0, cost: float = 0) -> None:
        sums = self._sums.setdefault(owner, {})
        for period in _starts(day).items():
            before = sums.get(period, (0, 0))
            sums[period] = before[0] + round(tokens), before[1] + cost

    def put(self, entries: Iterable[Spent]) -> None:
        for each in entries:
            self._sums.setdefault((each.scope, each.name), {})[each.period, each.start] = each.tokens, each.cost

    def entry(self, owner: Owner, period: str, day: str) -> Spent | None:
        sums = self.spent(owner, period, day)
        return Spent(*owner, period, period_of(period, day), *sums) if any(sums) else None

    def entries(self, owners: Iterable[Owner]) -> Iterator[Spent]:
        for owner in owners:
            for period, sums in self._sums.get(owner, {}).items():
                yield Spent(*owner, *period, *sums)

    def forget_before(self, day: str) -> None:
        """Drop the periods that had ended by that day."""
        starts = _starts(day)
        kept = {
            owner: {(period, start): each for (period, start), each in sums.items() if start >= starts.get(period, "")}
            for owner, sums in self._sums.items()
        }
        self._sums = {owner: sums for owner, sums in kept.items() if sums}

    def spent(self, owner: Owner, period: str, day: str) -> tuple[int, float]:
        return self._sums.get(owner, {}).get((period, period_of(period, day)), (0, 0))

    def amount(self, owner: Owner, unit: str, period: str, day: str) -> float:
        tokens, cost = self.spent(owner, period, day)
        return tokens if unit == TOKENS else rounded(cost)

    def state(self, owner: Owner, name: str, quota: Quota, day: str) -> QuotaState:
        tokens, cost = self.spent(owner, quota.period, day)
        return QuotaState(
            scope=owner[0],
            name=name,
            budget=quota,
            spent_tokens=tokens,
            spent_cost=rounded(cost),
            tokens_left=None if quota.tokens is None else max(quota.tokens - tokens, 0),
            cost_left=None if quota.cost is None else max(rounded(quota.cost - cost), 0),
            renews_at=quota.renews_at(day),
        )


def key_id_for(person: str, own_part: str) -> str:
    """A key's id holds its person's, so that its usage stays theirs after the key is gone. No name has a tilde."""
    return f"{person}~{own_part}"


def person_of(key_id: str) -> str:
    return key_id.rpartition("~")[0]


def owners_of(key_id: str, team: str | None) -> tuple[Owner, ...]:
    return tuple((scope, name) for scope, name in ((KEY, key_id), (PERSON, person_of(key_id)), (TEAM, team)) if name)


def today() -> str:
    return _day_of(int(time.time()) // DAY_S)


def period_of(period: str, day: str) -> str:
    """The first day of the period that holds `day`."""
    return _starts(day)[period]


def renewal(at: float | None) -> str:
    return f"It renews at {datetime.fromtimestamp(at, UTC):%FT%TZ}." if at else "It does not renew."


def first_counted_day(day: str) -> str:
    """The earliest day that belongs to the week or the month of `day`."""
    return min(period_of("week", day), period_of("month", day))


def rounded(cost: float) -> float:
    """Without the error that adding many fractions leaves."""
    return round(float(cost), _COST_DIGITS)


def amount(cost: float) -> str:
    """A cost without an exponent."""
    return f"{cost:.{_COST_DIGITS if cost < 1000 else 6}f}".rstrip("0").removesuffix(".")


@lru_cache(maxsize=1)
def _day_of(number: int) -> str:
    return time.strftime("%F", time.gmtime(number * DAY_S))


@lru_cache(maxsize=64)
def _starts(day: str) -> dict[str, str]:
    found = date.fromisoformat(day)
    week, month = found - timedelta(found.weekday()), found.replace(day=1)
    return {"day": day, "week": str(week), "month": str(month), TOTAL: str(date.min)}
