"""Shares a daemon's memory and descriptors between the requests of all keys and models."""

from collections.abc import Callable
from operator import attrgetter
from typing import Protocol

from poold.domain.errors import Code, PoolError
from poold.util.units import MIB

_SMALL_BODY = 64 * 1024
# This share of the places is kept for keys that hold few. Small bodies may exceed the limit on memory by as much.
_RESERVE = 1 / 8
_GREEDY = 4


class Relaying(Protocol):
    """A request's attempt at an engine or at a worker on another host."""

    @property
    def is_queued(self) -> bool:
        """The other host has no slot for the request yet."""

    @property
    def is_sent(self) -> bool:
        """The whole body has left this process."""

    def drop_body(self) -> None: ...


class BodyHolder(Protocol):
    def drop_body(self) -> None: ...


class TicketOwner(Protocol):
    """The reply to a request."""

    def evict(self, error: PoolError) -> None:
        """End the request with this error."""

    def read_ahead(self) -> None:
        """Stop holding the engine back for a slow client."""


class _Account:
    """What one key holds."""

    __slots__ = ("key", "priority", "size", "tickets")

    def __init__(self, key: str, priority: int) -> None:
        self.key = key
        self.priority = priority
        self.size = 0
        self.tickets: dict[Ticket, None] = {}


class Ticket:
    """What one request makes the daemon hold."""

    # The defaults are class attributes, so that a request pays only for those that it changes.
    body_bytes = 0
    kept_bytes = 0
    """What is needed until the request ends, even if its body is dropped."""
    unread_bytes = 0
    """The part of the reply that waits for a slow client."""
    relaying: Relaying | None = None
    body: BodyHolder | None = None
    """What has the body's bytes, once they have all been read."""
    dropped = False
    """The body is gone, so the request cannot be sent again."""
    reads_ahead = False
    """The reply is read from the engine as it comes, and is held here if the client is slow."""

    def __init__(self, admission: "Admission", account: _Account, owner: TicketOwner) -> None:
        self.account = account
        self.owner = owner
        self._admission = admission

    def close(self) -> None:
        self._admission.release(self)
        self._forget_body()

    @property
    def size(self) -> int:
        return self.body_bytes + self.kept_bytes + self.unread_bytes

    @property
    def can_be_evicted(self) -> bool:
        """It waits, or its client has stopped reading. No work is lost if it ends."""
        return self.relaying is None or self.relaying.is_queued or self.unread_bytes > 0

    def take(self, size: int) -> None:
        """Count more bytes of the body, before they are read. Raises `PoolError` if they do not fit."""
        self._admission.take(self, size)

    def keep(self, size: int) -> None:
        self.take(size)
        self.body_bytes -= size
        self.kept_bytes += size

    def set_unread(self, size: int) -> None:
        """These bytes exist already, so they are counted even beyond the limit."""
        self._admission.count(self, size - self.unread_bytes)
        self.unread_bytes = size

    @property
    def is_over_limit(self) -> bool:
        return self._admission.used > self._admission.limit

    def read_ahead(self) -> None:
        self.reads_ahead = True
        self.owner.read_ahead()

    def drop_body(self) -> None:
        self._admission.count(self, -self.body_bytes)
        self._forget_body()

    def _forget_body(self) -> None:
        if self.body:
            self.body.drop_body()
        if self.relaying:
            self.relaying.drop_body()
        self.body, self.body_bytes, self.dropped = None, 0, True


class Admission:
    """Issues tickets. When a limit is reached, a lower priority or a greedier key makes way for a newcomer."""

    def __init__(self, limit_mb: float, max_requests: int) -> None:
        self.used = 0
        self.limit = int(limit_mb * MIB)
        self._max_requests = max_requests
        self._requests = 0
        self._accounts: dict[str, _Account] = {}

    def __len__(self) -> int:
        return self._requests

    def admit(self, key: str, priority: int, owner: TicketOwner) -> Ticket:
        """Raises `PoolError`."""
        account = self._accounts.get(key) or _Account(key, priority)
        # A key may hold twice as many places as it leaves free, or else all but the reserve.
        free = self._max_requests - self._requests
        if free <= self._max_requests * _RESERVE and len(account.tickets) >= 2 * free:
            self._make_place(account)
        self._accounts[key] = account
        self._requests += 1
        account.tickets[ticket := Ticket(self, account, owner)] = None
        return ticket

    def take(self, ticket: Ticket, size: int) -> None:
        if self.used + size > self.limit:
            self._make_room(ticket, size)
        ticket.body_bytes += size
        self.count(ticket, size)

    def count(self, ticket: Ticket, size: int) -> None:
        if ticket in ticket.account.tickets:
            self.used += size
            ticket.account.size += size

    def release(self, ticket: Ticket) -> None:
        """This is idempotent."""
        account = ticket.account
        if ticket in account.tickets:
            self.used -= (size := ticket.size)
            account.size -= size
            self._requests -= 1
            del account.tickets[ticket]
            if not account.tickets:
                del self._accounts[account.key]

    def _make_place(self, account: _Account) -> None:
        victims = self._victims(account, 1, 1, lambda each: len(each.tickets), lambda _: 1)
        message = "poold holds as many requests as its limit on open files allows. Try again, or raise ulimit -n."
        self._evict(victims or self._running_victim(account), PoolError(Code.WORKER_BUSY, message))

    def _running_victim(self, account: _Account) -> list[Ticket]:
        """The last resort, so that keys which hold hundreds of places cannot together shut out one that holds few."""
        held, greediest = len(account.tickets), max(self._accounts.values(), key=lambda each: len(each.tickets))
        is_modest = held < self._max_requests * _RESERVE and _GREEDY * (held + 1) < len(greediest.tickets)
        return [next(reversed(greediest.tickets))] if is_modest and greediest.priority <= account.priority else []

    def _make_room(self, ticket: Ticket, size: int) -> None:
        whole = ticket.body_bytes + size
        if whole > self.limit:
            message = f"The body is larger than max_queued_mb, which is {self.limit / MIB:g} MB for all requests."
            raise PoolError(Code.REQUEST_TOO_LARGE, message)
        if whole <= _SMALL_BODY and self.used + size <= self.limit * (1 + _RESERVE):
            return
        # A body that has been sent is kept only for a retry, so those go first. Small ones are not worth the loss.
        least = min(_SMALL_BODY, whole)
        large = [each for account in self._accounts.values() for each in account.tickets if each.body_bytes >= least]
        for each in sorted(large, key=attrgetter("body_bytes"), reverse=True):
            if self.used + size > self.limit and each.body and each.relaying and each.relaying.is_sent:
                each.drop_body()
        if (lacking := self.used + size - self.limit) > 0:
            weigh = attrgetter("size")
            self._evict(self._victims(ticket.account, size, lacking, weigh, weigh), out_of_memory())

    def _victims(
        self,
        account: _Account,
        wanted: int,
        lacking: int,
        total_of: Callable[[_Account], int],
        weigh: Callable[[Ticket], int],
    ) -> list[Ticket]:
        """The requests that must make way for `account`. The list is empty if they would not free enough."""
        own_rank = account.priority, -total_of(account) - wanted
        ranks = {each: (each.priority, -total_of(each)) for each in self._accounts.values() if each is not account}
        candidates: dict[_Account, list[Ticket]] = {}
        victims = []
        while lacking > 0 and ranks and ranks[lowest := min(ranks, key=ranks.__getitem__)] < own_rank:
            if lowest not in candidates:
                evictable = (each for each in lowest.tickets if each.can_be_evicted and weigh(each))
                candidates[lowest] = sorted(evictable, key=weigh)
            if not candidates[lowest]:
                del ranks[lowest]
                continue
            # This is the key's largest request and, among equals, its newest.
            victims.append(victim := candidates[lowest].pop())
            ranks[lowest] = lowest.priority, ranks[lowest][1] + weigh(victim)
            lacking -= weigh(victim)
        return victims if lacking <= 0 else []

    def _evict(self, victims: list[Ticket], error: PoolError) -> None:
        if not victims:
            raise error
        for victim in victims:
            self.release(victim)
            victim.owner.evict(PoolError(error.code, error.message))


def out_of_memory() -> PoolError:
    message = "Other requests fill all the memory set aside for them. Try again, or raise max_queued_mb."
    return PoolError(Code.WORKER_BUSY, message)
