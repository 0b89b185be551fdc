"""Divides each limit between the routers. Nothing is stored, since routers report all that they hold.

Every router has an even fraction of every limit. Only a limit of which some router is short is divided by need.
A share is given to one router only after another has reported that it has given it up.
"""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from attrs import evolve

from poold.domain.quotas import RATES
from poold.wire.access.shares import Holding, ShareChange, ShareQuery, ShareUpdate
from poold.wire.access.spending import SpendingQuery, SpendingUpdate

ROUTER_GONE_AFTER_S = 30
# A router that has said that it stops keeps its shares only for as long as a restart takes.
_BACK_WITHIN_S = 5
# Routers ask every second, so after a longer silence it is the manager that was away.
_OWN_ABSENCE_S = 10
# So that a router without demand can still serve once the manager is gone.
_KEPT_FOR_IDLE_ROUTERS = 0.1


class Sums(Protocol):
    """What keys and teams have spent."""

    def to_divide(self, limit: tuple[str, ...]) -> float | None: ...

    async def since(self, query: SpendingQuery) -> SpendingUpdate: ...


class Shares:
    def __init__(self, spending: Sums) -> None:
        self._spending = spending
        self._now = asyncio.get_running_loop().time
        self._asked_at = self._now()
        self._expires_at: dict[str, float] = {}
        self._fractions: dict[str, float] = {}
        self._holdings: dict[tuple[str, ...], dict[str, Holding]] = {}
        """By limit and router."""

    async def lease(self, query: ShareQuery) -> ShareUpdate:
        router = query.router
        self._call_roll(query)
        for holding in query.holdings:
            if holding.is_short or holding.limit in self._holdings:
                self._holdings.setdefault(holding.limit, {})[router] = holding
        fractions = self._fractions
        even = 1 / len(fractions)
        fraction = max(min(even, 1 - sum(fractions.values()) + fractions[router]), 0)
        fractions[router] = max(fraction, query.fraction)
        changes = tuple(filter(None, [self._change(limit, router) for limit in list(self._holdings)]))
        is_wanted = any(each.wanted for held in self._holdings.values() for each in held.values())
        return ShareUpdate(
            fraction=fraction,
            routers=tuple(sorted(fractions)),
            changes=changes,
            is_urgent=len(fractions) > 1 and (is_wanted or max(fractions.values()) > even),
            spending=await self._spending.since(query.spending) if query.spending else None,
        )

    def _call_roll(self, query: ShareQuery) -> None:
        now = self._now()
        if now - self._asked_at > _OWN_ABSENCE_S:
            self._expires_at |= dict.fromkeys(self._fractions, now + ROUTER_GONE_AFTER_S)
        for other in query.routers:
            if other not in self._expires_at:
                self._expires_at[other], self._fractions[other] = now + ROUTER_GONE_AFTER_S, 1 / len(query.routers)
        self._asked_at = now
        self._expires_at[query.router] = now + (_BACK_WITHIN_S if query.is_leaving else ROUTER_GONE_AFTER_S)
        self._fractions[query.router] = query.fraction
        for gone in [each for each in self._fractions if now > self._expires_at[each]]:
            del self._fractions[gone]
            for held in self._holdings.values():
                held.pop(gone, None)

    def _change(self, limit: tuple[str, ...], router: str) -> ShareChange | None:
        held, total = self._holdings[limit], self._spending.to_divide(limit)
        if total is None or not any(each.is_short for each in held.values()):
            del self._holdings[limit]
            return None
        # What is used of a budget soon reaches the sums, and must not count twice.
        elsewhere = sum(each.used for other, each in held.items() if other != router) if limit[-1] in RATES else 0
        if len(held) < len(self._fractions):
            return ShareChange(limit=limit, elsewhere=elsewhere)
        own, taken = held[router], sum(each.taken for each in held.values())
        unheld = total - sum(max(each.share, each.taken) for other, each in held.items() if other != router)
        share = min(divide(total, held)[router], max(own.share, unheld))
        held[router] = evolve(own, share=max(share, own.share))
        pace = own.taken / taken if taken else 1 / len(held)
        return ShareChange(limit=limit, more=share - own.share, elsewhere=elsewhere, pace=pace)


def divide(total: float, held: Mapping[str, Holding]) -> dict[str, float]:
    """Each router keeps what it has used. Then come the requests that wait, those that run, and the demand.

    A router whose reservations exceed its share begins nothing more, so it cannot starve another's line.
    """
    shares = {router: each.used for router, each in held.items()}
    spare = max(total - sum(shares.values()), 0)
    waiting = [(router, held[router].wanted) for router in sorted(held, key=lambda router: -held[router].waited_s)]
    running = [(router, each.taken - each.used) for router, each in held.items()]
    for router, amount in waiting + running:
        given = min(amount, spare)
        shares[router] += given
        spare -= given
    if spare:
        weights = {router: each.demand + total * _KEPT_FOR_IDLE_ROUTERS / len(held) for router, each in held.items()}
        whole = sum(weights.values())
        shares = {router: share + spare * weights[router] / whole for router, share in shares.items()}
    return shares
