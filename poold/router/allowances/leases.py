"""A router's meters, and its side of the exchange that keeps their shares up to date."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Iterable

from attrs import frozen

from poold.domain.access import Charge, KeySpec
from poold.domain.quotas import KEY, Allowance, Owner, QuotaState, Spent, Tally, owners_of, period_of, today
from poold.router.allowances.meter import NOTHING, Meter
from poold.wire.access.shares import ShareQuery, ShareUpdate
from poold.wire.access.spending import SpendingQuery
from poold.wire.routes import Policy

_CUT_OFF_AFTER_S = 5
# This is longer than a router that is cut off keeps its shares.
_FORGET_AFTER_S = 40
# The last poold may still be finishing the requests that made the reservations.
_INHERITED_FOR_S = 10


@frozen
class SavedMeter:
    limit: tuple[str, ...]
    period: str
    share: float
    used: float
    reserved: float


@frozen
class SavedLeases:
    """So that a restart refills nothing, even without the manager."""

    fraction: float = 1
    routers: tuple[str, ...] = ()
    meters: tuple[SavedMeter, ...] = ()
    at: float = 0
    """Unix time. It is left out unless a rate is refilling, so that an idle router has nothing new to save."""


class Leases:
    def __init__(self, router: str, policy: Callable[[], Policy]) -> None:
        self.is_urgent = asyncio.Event()
        """Set when the next exchange should come soon."""
        self.is_leaving = False
        self._router = router
        self._policy = policy
        self.now = asyncio.get_running_loop().time
        self._fraction = 1.0
        self._routers: tuple[str, ...] = ()
        self._heard_at = -math.inf
        self._books = Tally()
        self._position = SpendingQuery()
        self._meters: dict[tuple[str, ...], Meter] = {}
        self._of_key: dict[str, tuple[KeySpec, list[Meter]]] = {}
        self._followed, self._day = policy(), today()
        self.unsaved = set(self._followed.quotas)
        """The owners of the budgets whose sums may have changed since all were saved."""

    @property
    def is_cut_off(self) -> bool:
        return self.now() - self._heard_at > _CUT_OFF_AFTER_S

    @property
    def meters(self) -> Collection[Meter]:
        return self._meters.values()

    def meters_of(self, key: KeySpec) -> list[Meter]:
        """All that a request of this key draws on."""
        self._follow()
        known = self._of_key.get(key.id)
        if known is None or known[0] is not key:
            meters = [self._meter(owner, unit, each) for owner, each in self._allowances(key) for unit in each.limits]
            known = self._of_key[key.id] = key, meters
        return known[1]

    def states(self, key: KeySpec) -> tuple[QuotaState, ...]:
        tally = Tally()
        tally.put(self._books.entries(owners_of(key.id, key.team)))
        for meter in self.meters_of(key):
            if not meter.is_rate:
                tally.add_to(meter.owner, self._day, **{meter.unit: meter.used})
        budgets = ((owner, each.name, each.budget) for owner, each in self._allowances(key))
        return tuple(tally.state(owner, name, budget, self._day) for owner, name, budget in budgets if budget)

    def ask_for_more(self, meter: Meter) -> None:
        if meter.share < meter.even_share(1) - NOTHING:
            self.is_urgent.set()

    def query(self, unsent: Iterable[Charge]) -> ShareQuery:
        """`unsent` is all of this router's usage that the manager's sums lack."""
        self._follow()
        own, now = Tally(), self.now()
        for charge in unsent:
            charge.count_in(own)
        for meter in self.meters:
            if not meter.is_rate:
                used = self._sum_in(own, meter)
                sent = max(meter.used - used, 0)
                meter.share, meter.booked = max(meter.share - sent, 0), meter.booked + sent
                meter.taken = meter.reserved + used
        return ShareQuery(
            router=self._router,
            fraction=self._fraction if self._routers else 0,
            routers=self._routers,
            holdings=tuple(filter(None, (meter.holding(self._fraction, now) for meter in self.meters))),
            spending=self._position if self._followed.quotas else None,
            is_leaving=self.is_leaving,
        )

    def apply(self, query: ShareQuery, update: ShareUpdate) -> None:
        self._follow()
        now, allowances = self.now(), self._followed.allowances
        if spending := update.spending:
            self._books = Tally() if spending.whole else self._books
            self._books.put(spending.spent)
            self.unsaved |= {(each.scope, each.name) for each in spending.spent} & self._followed.quotas.keys()
            self._position = SpendingQuery(epoch=spending.epoch, version=spending.version)
        # A router that has only just come has nothing of a limit that the others have divided.
        self._fraction = query.fraction
        changes = {change.limit: change for change in update.changes}
        for scope, name, unit in changes.keys() - self._meters.keys():
            if (allowance := allowances.get((scope, name))) and unit in allowance.limits:
                self._meter((scope, name), unit, allowance)
        self._fraction, self._routers, self._heard_at = update.fraction, update.routers, now
        for limit, meter in list(self._meters.items()):
            meter.refill(now)
            meter.booked = self._sum_in(self._books, meter)
            if change := changes.get(limit):
                meter.share = max(meter.share + change.more, 0)
                meter.is_leased, meter.elsewhere, meter.pace = True, change.elsewhere, change.pace
            else:
                meter.share = min(meter.share, meter.even_share(self._fraction))
                meter.is_leased, meter.elsewhere, meter.pace = False, 0, None
                if now - meter.settled_at > _FORGET_AFTER_S and meter.is_idle:
                    del self._meters[limit]
                    self._of_key.clear()
            meter.announce()
        if update.is_urgent:
            self.is_urgent.set()

    def cut_off(self) -> None:
        self._heard_at = -math.inf
        for meter in self.meters:
            meter.refill(self.now())
            meter.pace = None
            meter.announce()

    def spent(self, *, whole: bool = False) -> tuple[Spent, ...]:
        """The manager's sums for the `unsaved` budgets, or for all."""
        self._follow()
        quotas = self._followed.quotas
        owners = quotas if whole else self.unsaved
        return tuple(filter(None, (self._books.entry(owner, quotas[owner].period, self._day) for owner in owners)))

    def saved(self) -> SavedLeases:
        meters = []
        for limit, meter in self._meters.items():
            meter.refill(self.now())
            if not meter.is_idle or meter.share != meter.even_share(self._fraction):
                reserved = 0 if meter.is_rate else meter.reserved + meter.in_transit + meter.wanted
                meters.append(SavedMeter(limit, self._period(meter), meter.share, meter.used, reserved))
        at = time.time() if any(each.used and not each.period for each in meters) else 0
        return SavedLeases(self._fraction, self._routers, tuple(meters), at)

    def restore(self, saved: SavedLeases, spent: Iterable[Spent]) -> None:
        self._fraction, self._routers = saved.fraction, saved.routers
        self._books.put(spent)
        self._follow()
        for each in saved.meters:
            scope, name, unit = each.limit
            if (allowance := self._followed.allowances.get((scope, name))) and unit in allowance.limits:
                meter = self._meter((scope, name), unit, allowance)
                if each.period == self._period(meter):
                    refilled = each.share * max(time.time() - saved.at, 0) / 60 if meter.is_rate else 0
                    meter.share, meter.taken = min(each.share, meter.limit), max(each.used - refilled, 0)
                    meter.hold(each.reserved, _INHERITED_FOR_S)

    def _allowances(self, key: KeySpec) -> list[tuple[Owner, Allowance]]:
        """A key that has just been revoked still has its limits."""
        known = self._followed.allowances
        own = {(KEY, key.id): Allowance(KEY, key.name, key.rpm, key.tpm, key.budget)}
        return [(owner, each) for owner in owners_of(key.id, key.team) if (each := known.get(owner, own.get(owner)))]

    def _meter(self, owner: Owner, unit: str, allowance: Allowance) -> Meter:
        meter = self._meters.get((*owner, unit))
        if meter is None:
            meter = self._meters[*owner, unit] = Meter(owner, unit, allowance, self.now())
            self._open(meter)
        return meter

    def _open(self, meter: Meter) -> None:
        meter.booked = self._sum_in(self._books, meter)
        meter.share = meter.even_share(self._fraction)

    def _follow(self) -> None:
        """Take up changed limits, and a new period."""
        policy, day = self._policy(), today()
        if policy is self._followed and day == self._day:
            return
        periods = {limit: self._period(meter) for limit, meter in self._meters.items()}
        before = self._followed.quotas
        self.unsaved = {
            owner for owner, each in policy.quotas.items() if owner in self.unsaved or each != before.get(owner)
        }
        if day != self._day:
            self._books.forget_before(day)
        self._followed, self._day, self._of_key = policy, day, {}
        for limit, meter in list(self._meters.items()):
            allowance = policy.allowances.get(meter.owner)
            if allowance is None or meter.unit not in allowance.limits:
                del self._meters[limit]
                meter.lift()
                continue
            meter.follow(allowance, self._fraction)
            if self._period(meter) != periods[limit]:
                meter.taken = meter.reserved
                self._open(meter)

    def _period(self, meter: Meter) -> str:
        budget = meter.allowance.budget
        return period_of(budget.period, self._day) if budget and not meter.is_rate else ""

    def _sum_in(self, tally: Tally, meter: Meter) -> float:
        budget = meter.allowance.budget
        return tally.amount(meter.owner, meter.unit, budget.period, self._day) if budget and not meter.is_rate else 0
