"""One limit of one key or team, as one router sees it."""

import asyncio
import math

from poold.domain.quotas import RATES, Allowance, Owner
from poold.util.tasks import ChangeSignal
from poold.wire.access.shares import Holding

NOTHING = 1e-11
"""Adding many fractions leaves errors below this."""
# With less than this part of an even share free, a router asks for more.
_SHORT_OF_A_RATE, _SHORT_OF_A_BUDGET = 0.5, 0.98


class Meter:
    """A request may begin while any of the router's share is free. So a router overdraws it by one reply at most.

    A rate is a token bucket that holds a minute's allowance, so time pays back what was taken. What was taken of a
    budget leaves the meter, and its share, once it is in the manager's sums.
    """

    def __init__(self, owner: Owner, unit: str, allowance: Allowance, now: float) -> None:
        self.owner, self.unit, self.allowance = owner, unit, allowance
        self.is_rate = unit in RATES
        self.least = 1 - NOTHING if self.is_rate else NOTHING
        """So much must be free for a request."""
        self.limit = allowance.limits[unit]
        self.share = 0.0
        self.taken = 0.0
        """Used or reserved at this router."""
        self.reserved = 0.0
        self.in_transit = 0.0
        """Used, and on another way to the manager's sums. It may be in them already."""
        self.booked = 0.0
        """Of a budget: the manager's sum."""
        self.elsewhere = 0.0
        self.pace: float | None = None
        """This router's part of the refill, while the manager sets it. Otherwise it goes by the share."""
        self.is_leased = False
        self.demand = 0.0
        self.waiting: dict[object, tuple[float, float]] = {}
        """What each request in the line wants, and since when."""
        self.line = asyncio.Lock()
        self.changes = ChangeSignal()
        self.settled_at = self._at = now

    @property
    def used(self) -> float:
        return max(self.taken - self.reserved, 0)

    @property
    def left(self) -> float:
        """In the whole pool, if the requests in flight use nothing."""
        return self.limit - self.booked - self.elsewhere - self.used

    @property
    def free(self) -> float:
        """At this router, if the requests in flight use all that they have reserved."""
        return self.share - self.taken - self.in_transit

    @property
    def wanted(self) -> float:
        return sum(amount for amount, _ in self.waiting.values())

    @property
    def is_idle(self) -> bool:
        return self.taken + self.reserved + self.in_transit < NOTHING and not self.waiting

    def even_share(self, fraction: float) -> float:
        return max(self.limit - self.booked, 0) * fraction

    def refill(self, now: float) -> None:
        if self.is_rate and (minutes := (now - self._at) / 60) > 0:
            own = self.share if self.pace is None else self.limit * self.pace
            self.taken = max(self.taken - own * minutes, 0)
            self.demand *= math.exp(-minutes)
            if self.elsewhere:
                self.elsewhere = max(self.elsewhere - (self.limit - own) * minutes, 0)
            self._at = now

    def take(self, used: float, reserved: float) -> None:
        self.taken += used + reserved
        self.reserved += reserved
        self.demand += used

    def settle(self, reserved: float, more: float, now: float) -> None:
        """A request has ended. `more` is what it has used beyond what was taken as used at its start."""
        self.refill(now)
        self.reserved = max(self.reserved - reserved, 0)
        self.taken = max(self.taken - reserved + more, 0)
        self.demand += more
        self.settled_at = now
        self.announce()

    def hold(self, amount: float, seconds: float) -> None:
        """Keep an amount from being spent twice, until it has had the time to reach the manager's sums."""

        def release() -> None:
            self.in_transit = max(self.in_transit - amount, 0)
            self.share = max(self.share - amount, 0)
            self.announce()

        self.in_transit += amount
        asyncio.get_running_loop().call_later(seconds, release)

    def announce(self) -> None:
        if self.waiting:
            self.changes.announce()

    def follow(self, allowance: Allowance, fraction: float) -> None:
        """A higher limit gives its difference at once, and a lower rate takes only what lies above it."""
        change = allowance.limits[self.unit] - self.limit
        self.allowance, self.limit = allowance, self.limit + change
        self.share = min(max(self.share + change * fraction, 0), self.even_share(1))
        if self.is_rate and change < 0:
            self.taken = max(self.taken + change * fraction, self.reserved)
        self.announce()

    def lift(self) -> None:
        """The limit is gone, so the requests in its line may pass."""
        self.share = self.limit = math.inf
        self.is_rate = False
        self.announce()

    def holding(self, fraction: float, now: float) -> Holding | None:
        """None if the manager need not know."""
        self.refill(now)
        even, demand = self.even_share(fraction), max(self.demand, 0) if self.is_rate else 0
        enough = even * (_SHORT_OF_A_RATE if self.is_rate else _SHORT_OF_A_BUDGET)
        is_short = bool(self.waiting) or self.free - demand < enough - NOTHING
        if not (is_short or self.is_leased):
            return None
        return Holding(
            limit=(*self.owner, self.unit),
            share=self.share,
            taken=self.taken + self.in_transit,
            used=self.used,
            wanted=self.wanted,
            waited_s=next((now - since for _, since in self.waiting.values()), 0),
            demand=demand,
            is_short=is_short,
        )
