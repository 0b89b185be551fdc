"""Sums what keys and teams have spent, hands the sums to routers, and tells when a budget runs out."""

import asyncio
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from itertools import takewhile

from poold.domain.access import Charge
from poold.domain.events import EventKind
from poold.domain.quotas import (
    RATES,
    TOTAL,
    Allowance,
    Owner,
    QuotaState,
    Tally,
    first_counted_day,
    owners_of,
    renewal,
    today,
)
from poold.manager.state.registry import Registry
from poold.telemetry.events import EventFeed
from poold.util.tasks import restart_on_error
from poold.wire.access.spending import SpendingQuery, SpendingUpdate

_PAGE_ROWS = 1000
_THRESHOLDS = {0.8: EventKind.BUDGET_LOW, 1.0: EventKind.BUDGET_SPENT}


class Spending:
    """The sums are not stored. Each leader makes them from the usage of the current periods.

    Older usage may be large, so it is read only once some budget is a total.
    """

    def __init__(self, registry: Registry, events: EventFeed) -> None:
        self._registry = registry
        self._events = events
        self._tally = Tally()
        self._day = today()
        self._allowances: Mapping[Owner, Allowance] = {}
        self._epoch = secrets.token_hex(6)
        self._version = 0
        self._changed_at: dict[Owner, int] = {}
        """In the order of the changes."""
        self._unread_from = self._unread_until = ""
        """The range of stored usage that the sums lack."""
        self._has_total = asyncio.Event()

    async def load(self, allowances: Mapping[Owner, Allowance]) -> None:
        self._follow(allowances)
        start = "" if self._has_total.is_set() else first_counted_day(self._day)
        self._unread_from, self._unread_until = start, "\x7f"
        await self._read()
        self._unread_from, self._unread_until = "", start

    @restart_on_error
    async def complete_totals(self) -> None:
        await self._has_total.wait()
        await self._read()

    def add(self, rows: Sequence[Charge]) -> None:
        owners = {owner for row in rows for owner in owners_of(row.payer, row.team)} & self._allowances.keys()
        before = {owner: self.state(owner) for owner in owners}
        self._count(row for row in rows if not self._unread_from <= row.day < self._unread_until)
        self._announce(before)

    def set_quotas(self, allowances: Mapping[Owner, Allowance]) -> None:
        before = {owner: self.state(owner) for owner, each in allowances.items() if each != self._allowances.get(owner)}
        self._follow(allowances)
        self._announce(before)

    def state(self, owner: Owner) -> QuotaState | None:
        held = self._allowances.get(owner)
        return self._tally.state(owner, held.name, held.budget, today()) if held and held.budget else None

    def why_spent(self, key_id: str, team: str | None) -> str | None:
        """Of the budgets of a key, its person and its team."""
        states = filter(None, map(self.state, owners_of(key_id, team)))
        return next((_spent(each, "") for each in states if each.share >= 1), None)

    def to_divide(self, limit: tuple[str, ...]) -> float | None:
        """A rate, or what is left of a budget. None if there is no such limit."""
        scope, name, unit = limit
        held = self._allowances.get((scope, name))
        if held is None or unit not in held.limits:
            return None
        if held.budget is None or unit in RATES:
            return held.limits[unit]
        return max(held.limits[unit] - self._tally.amount((scope, name), unit, held.budget.period, today()), 0)

    async def since(self, query: SpendingQuery) -> SpendingUpdate:
        whole = query.epoch != self._epoch
        changed = takewhile(lambda owner: whole or self._changed_at[owner] > query.version, reversed(self._changed_at))
        return SpendingUpdate(
            epoch=self._epoch, version=self._version, whole=whole, spent=tuple(self._tally.entries(changed))
        )

    def _follow(self, allowances: Mapping[Owner, Allowance]) -> None:
        self._allowances = allowances
        if any(each.budget and each.budget.period == TOTAL for each in allowances.values()):
            self._has_total.set()

    async def _read(self) -> None:
        while self._unread_from < self._unread_until:
            rows = await self._registry.usage_page(self._unread_from, self._unread_until, _PAGE_ROWS)
            self._count(rows.values())
            self._tally.forget_before(self._day)
            self._unread_from = f"{max(rows)}\x01" if rows else self._unread_until

    def _count(self, rows: Iterable[Charge]) -> None:
        if self._day != today():
            self._day = today()
            self._tally.forget_before(self._day)
        self._version += 1
        for row in (row for row in rows if _is_date(row.day)):
            row.count_in(self._tally)
            for owner in owners_of(row.payer, row.team):
                self._changed_at.pop(owner, None)
                self._changed_at[owner] = self._version

    def _announce(self, before: Mapping[Owner, QuotaState | None]) -> None:
        for owner, earlier in before.items():
            now = self.state(owner)
            for threshold, kind in _THRESHOLDS.items():
                if now and (earlier.share if earlier else 0) < threshold <= now.share:
                    self._events.emit(kind, _spent(now, f"{threshold:.0%} of "))


def _spent(state: QuotaState, part: str) -> str:
    return f"The {state.scope} {state.name!r} has spent {part}its budget of {state.budget}. {renewal(state.renews_at)}"


def _is_date(text: str) -> bool:
    """A stored row may have any text as its day."""
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True
