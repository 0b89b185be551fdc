"""LiteLLM's rates and budgets as poold's. Where the two differ, poold's are the stricter."""

import math
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from attrs import evolve, frozen

from poold.cli.importers.draft import Note
from poold.cli.importers.litellm.records import Row
from poold.cli.importers.litellm.source import LeftOut
from poold.cli.importers.yaml_file import items, number, text
from poold.domain.checks import shown
from poold.domain.quotas import TOTAL

_DAYS_IN = {"s": 1 / 86400, "m": 1 / 1440, "h": 1 / 24, "d": 1, "w": 7, "mo": 30}
_PERIODS = {"day": 1, "week": 7, "month": 30, TOTAL: math.inf}
_IN_WORDS = {"hourly": "1h", "daily": "1d", "weekly": "7d", "monthly": "30d"}


@frozen
class CostLimit:
    cost: float
    period: str
    spent: float


@frozen
class ImportedLimits:
    rpm: int | None = None
    tpm: int | None = None
    budgets: tuple[CostLimit, ...] = ()

    @property
    def budget(self) -> CostLimit | None:
        """Of several, the lowest amount and the longest period, with the least that is left."""
        if not self.budgets:
            return None
        cost, left = min(each.cost for each in self.budgets), min(each.cost - each.spent for each in self.budgets)
        period = max((each.period for each in self.budgets), key=_PERIODS.__getitem__)
        return CostLimit(round(cost, 9), period, round(cost - left, 9))

    def fields(self) -> dict[str, Any]:
        budget = self.budget
        return {"rpm": self.rpm, "tpm": self.tpm, "budget": budget and {"cost": budget.cost, "period": budget.period}}

    def shared_by(self, keys: int) -> "ImportedLimits":
        budgets = tuple(evolve(each, cost=each.cost / keys, spent=each.spent / keys) for each in self.budgets)
        return ImportedLimits(self.rpm and max(self.rpm // keys, 1), self.tpm and max(self.tpm // keys, 1), budgets)


def strictest(limits: list[ImportedLimits]) -> ImportedLimits:
    rpm, tpm = _least(each.rpm for each in limits), _least(each.tpm for each in limits)
    return ImportedLimits(rpm, tpm, tuple(budget for each in limits for budget in each.budgets))


def limits_in(row: Row, note: Note) -> ImportedLimits:
    """Of a key, a team or a user. A rate for one model then holds for all. Raises `LeftOut`."""
    rates = {}
    for name in ("rpm", "tpm"):
        tables = (table.get(f"model_{name}_limit") for table in (row, row.get("metadata")) if isinstance(table, dict))
        by_model = [rate for table in tables if isinstance(table, dict) for rate in table.values()]
        if by_model:
            note(f"Its lowest model_{name}_limit now holds for all models.")
        rates[name] = _least(map(amount_in, [row.get(f"{name}_limit"), *by_model]))
    if 0 in (*rates.values(), row.get("max_parallel_requests")):
        raise LeftOut("it has a limit of 0")
    spend = {"spend": row.get("spend")}
    windows = [row, *(spend | each for each in items(row.get("budget_limits")) if isinstance(each, dict))]
    return ImportedLimits(**rates, budgets=tuple(filter(None, (_budget_in(each, note) for each in windows))))


def _budget_in(row: Row, note: Note) -> CostLimit | None:
    if (cost := amount_in(row.get("max_budget"))) is None:
        return None
    has_renewed = (moment_in(row.get("budget_reset_at")) or time.time() + 1) < time.time()
    spent = 0 if has_renewed and row.get("budget_duration") else amount_in(row.get("spend")) or 0
    if not (duration := text(row.get("budget_duration")).strip().lower()):
        return CostLimit(cost, TOTAL, spent)
    if not (found := re.fullmatch(r"([1-9]\d{0,8})\s*(mo|[smhdw])", _IN_WORDS.get(duration, duration))):
        raise LeftOut(f"its budget_duration, {shown(duration)}, is not known")
    days = round(int(found[1]) * _DAYS_IN[found[2]], 6)
    period = next((name for name in ("day", "week") if _PERIODS[name] >= days), "month")
    share = cost * min(_PERIODS[period] / days, 1)
    if days != _PERIODS[period]:
        note(f"Its budget of {cost:g} in {duration} becomes {share:g} a {period}, since poold has no such period.")
    return CostLimit(share, period, max(share - cost + spent, 0))


def amount_in(value: Any) -> Any:
    if (value := number(value)) is None or (type(value) in (int, float) and 0 <= value < 1e18):
        return value
    raise LeftOut(f"{shown(value)} is no amount")


def moment_in(value: Any) -> float | None:
    """LiteLLM's times are in UTC, whether or not they say so."""
    try:
        moment = value and datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise LeftOut(f"{shown(value)} is no time") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else None


def _least(values: Iterable[int | None]) -> int | None:
    return min((each for each in values if each is not None), default=None)
