"""Shares a daemon's memory and descriptors between the requests of all keys and models."""

from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Protocol

from poold.domain.errors import Code, PoolError
from poold.util.units import MIB

_SMALL_BODY = 64 * 1024
# Each limit is followed by a reserve of this share of it, which only modest requests may use.
_RESERVE = 1 / 8


class Relaying(Protocol):
    """A request's attempt at an engine or at a worker on another host."""

    @property
    def is_queued(self) -> bool:
        """The other host has no slot for the request yet."""

    @property
    def is_sent(self) -> bool:
        """The whole body has left this process."""


class Ticket:
    """What one request makes the daemon hold."""

    # The defaults are class attributes, so that a request pays only for those that it changes.
    body_bytes = 0
    unread_bytes = 0
    """The part of the reply that waits for a slow client."""
    relaying: Relaying | None = None
    on_drop: Callable[[], None] | None = None
    """Lets go of every reference to the body."""
    dropped = False
    """The body is gone, so the request cannot be sent again."""

    def __init__(self, admission: "Admission", key: str, priority: int, on_evict: Callable[[PoolError], None]) -> None:
        self.key = key
        self.priority = priority
        self.on_evict = on_evict
        self._admission = admission

    def close(self) -> None:
        if not self.dropped:
            self.drop_body()
        self._admission.release(self)

    @property
    def size(self) -> int:
        return self.body_bytes + self.unread_bytes

    @property
    def can_be_evicted(self) -> bool:
        """A request that an engine is running is left alone, unless its client has stopped reading."""
        return self.relaying is None or self.relaying.is_queued or self.unread_bytes > 0

    def take(self, size: int) -> None:
        """Count more bytes of the body, before they are read. Raises `PoolError` if they do not fit."""
        self._admission.take(self, size)

    def set_unread(self, size: int) -> None:
        """These bytes exist already, so they are counted even beyond the limit."""
        self._admission.count(self, size - self.unread_bytes)
        self.unread_bytes = size

    def drop_body(self) -> None:
        self._admission.count(self, -self.body_bytes)
        on_drop, self.on_drop, self.body_bytes, self.dropped = self.on_drop, None, 0, True
        if on_drop:
            on_drop()


class Admission:
    """Issues tickets. When a limit is reached, a lower priority or a greedier key makes way for a newcomer."""

    def __init__(self, limit_mb: float, max_requests: int) -> None:
        self.used = 0
        self.limit = int(limit_mb * MIB)
        self._max_requests = max_requests
        self._tickets: dict[Ticket, None] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def admit(self, key: str, priority: int, on_evict: Callable[[PoolError], None]) -> Ticket:
        """Raises `PoolError`. `on_evict` must make the request end with the error that it is given."""
        ticket = Ticket(self, key, priority, on_evict)
        if len(self._tickets) * (1 + _RESERVE) >= self._max_requests:
            self._make_place(ticket)
        self._tickets[ticket] = None
        return ticket

    def take(self, ticket: Ticket, size: int) -> None:
        if self.used + size > self.limit:
            self._make_room(ticket, size)
        ticket.body_bytes += size
        self.count(ticket, size)

    def count(self, ticket: Ticket, size: int) -> None:
        if ticket in self._tickets:
            self.used += size

    def release(self, ticket: Ticket) -> None:
        """This is idempotent."""
        self.count(ticket, -ticket.size)
        self._tickets.pop(ticket, None)

    def _make_place(self, ticket: Ticket) -> None:
        # A key may hold twice as many of the last places as it leaves free, so that some are left for the next key.
        held = sum(each.key == ticket.key for each in self._tickets)
        if held < 2 * (self._max_requests - len(self._tickets)):
            return
        message = "poold holds as many requests as its limit on open files allows. Try again, or raise ulimit -n."
        self._evict(self._victims(ticket, 1, 1, lambda _: 1), PoolError(Code.WORKER_BUSY, message))

    def _make_room(self, ticket: Ticket, size: int) -> None:
        whole = ticket.body_bytes + size
        if whole > self.limit:
            message = f"The body is larger than max_queued_mb, which is {self.limit / MIB:g} MB for all requests."
            raise PoolError(Code.REQUEST_TOO_LARGE, message)
        if whole <= _SMALL_BODY and self.used + size <= self.limit * (1 + _RESERVE):
            return
        # A body that has been sent is kept only for a retry, so those go first.
        spare = [each for each in self._tickets if each.on_drop and each.relaying and each.relaying.is_sent]
        for each in sorted(spare, key=attrgetter("body_bytes"), reverse=True):
            if self.used + size > self.limit and each.body_bytes > min(_SMALL_BODY, whole):
                each.drop_body()
        if (lacking := self.used + size - self.limit) > 0:
            self._evict(self._victims(ticket, size, lacking, attrgetter("size")), out_of_memory())

    def _victims(self, ticket: Ticket, wanted: int, lacking: int, weigh: Callable[[Ticket], int]) -> list[Ticket]:
        """The requests that must make way for `ticket`. The list is empty if they would not free enough."""
        totals: Counter[str] = Counter({ticket.key: wanted})
        by_key: dict[tuple[int, str], list[Ticket]] = {}
        for each in sorted(self._tickets, key=weigh):
            totals[each.key] += weigh(each)
            if each.key != ticket.key and weigh(each) and each.can_be_evicted:
                by_key.setdefault((each.priority, each.key), []).append(each)
        victims = []
        while lacking > 0 and by_key:
            priority, key = lowest = min(by_key, key=lambda each: (each[0], -totals[each[1]]))
            if (priority, -totals[key]) >= (ticket.priority, -totals[ticket.key]):
                break
            # This is the key's largest request and, among equals, its newest.
            victims.append(victim := by_key[lowest].pop())
            totals[key] -= weigh(victim)
            lacking -= weigh(victim)
            if not by_key[lowest]:
                del by_key[lowest]
        return victims if lacking <= 0 else []

    def _evict(self, victims: list[Ticket], error: PoolError) -> None:
        if not victims:
            raise error
        for victim in victims:
            self.release(victim)
            victim.on_evict(PoolError(error.code, error.message))


def out_of_memory() -> PoolError:
    message = "Other requests fill all the memory set aside for them. Try again, or raise max_queued_mb."
    return PoolError(Code.WORKER_BUSY, message)
