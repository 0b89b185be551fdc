"""An instance's request slots, and the queue for them."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Protocol

from attrs import define

from poold.domain.budget import Budget, out_of_room
from poold.domain.errors import Code, PoolError


class Waiter(Protocol):
    """What the line needs of a future, so that a simulated request can stand in it too."""

    def cancelled(self) -> bool: ...

    def exception(self) -> BaseException | None: ...

    def set_result(self, result: None, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


@define(eq=False)
class _Ticket:
    key: str
    priority: int
    size: int
    since: float
    granted: Waiter


class _Line:
    """Higher priorities go first. Within one, the keys take turns, and each key's requests keep their order."""

    def __init__(self, bodies: Budget) -> None:
        self._bodies = bodies
        self.by_age: dict[_Ticket, None] = {}
        self._by_priority: dict[int, dict[str, dict[_Ticket, None]]] = {}

    def __len__(self) -> int:
        return len(self.by_age)

    def __iter__(self) -> Iterator[_Ticket]:
        return iter(self.by_age)

    def add(self, ticket: _Ticket) -> None:
        self._bodies.take(ticket.size)
        self.by_age[ticket] = None
        self._by_priority.setdefault(ticket.priority, {}).setdefault(ticket.key, {})[ticket] = None

    def remove(self, ticket: _Ticket) -> None:
        del self.by_age[ticket]
        self._bodies.left += ticket.size
        keys = self._by_priority[ticket.priority]
        del keys[ticket.key][ticket]
        if not keys[ticket.key]:
            del keys[ticket.key]
        if not keys:
            del self._by_priority[ticket.priority]

    def pop(self) -> _Ticket:
        keys = self._by_priority[max(self._by_priority)]
        key = next(iter(keys))
        keys[key] = keys.pop(key)
        ticket = next(iter(keys[key]))
        self.remove(ticket)
        return ticket

    def displaced_by(self, key: str, priority: int) -> _Ticket | None:
        """Who loses their place in a full line, so that one key cannot shut the others out by filling it."""
        lowest = min(self._by_priority, default=priority + 1)
        if lowest > priority:
            return None
        keys = self._by_priority[lowest]
        longest = max(keys.values(), key=len)
        if lowest == priority and len(longest) <= len(keys.get(key, ())) + 1:
            return None
        return next(reversed(longest))

    def crowded_out_by(self, priority: int, size: int) -> list[_Ticket]:
        """The lower priorities whose bodies have to go for this one to fit, if that would be enough."""
        lacking, leaving = size - self._bodies.left, []
        if lacking > 0:
            for ticket in sorted(self.by_age, key=lambda each: (each.priority, -each.since)):
                if lacking > 0 and ticket.priority < priority:
                    leaving.append(ticket)
                    lacking -= ticket.size
        return leaving if lacking <= 0 else []


class Slots:
    """`changed` is called when the line forms or empties, and when the last request in flight ends."""

    def __init__(
        self,
        name: str,
        capacity: int,
        max_queue: int,
        bodies: Budget,
        changed: Callable[[], None],
        now: Callable[[], float],
    ) -> None:
        self.inflight = 0
        self._name = name
        self._capacity = capacity
        self._max_queue = max_queue
        self._bodies = bodies
        self._changed = changed
        self._now = now
        self._open = False
        self._line = _Line(bodies)

    @property
    def queued(self) -> int:
        return len(self._line)

    @property
    def oldest(self) -> float | None:
        return next((ticket.since for ticket in self._line), None)

    def set(self, *, is_open: bool, capacity: int) -> None:
        self._open, self._capacity = is_open, capacity
        self._admit()

    def take(self) -> bool:
        if self._open and self.inflight < self._capacity:
            self.inflight += 1
            return True
        return False

    async def wait(self, key: str, priority: int, size: int) -> None:
        """Return with a slot held. Cancelling gives up the place."""
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        leave = self.join(key, priority, granted, size)
        try:
            await granted
        except asyncio.CancelledError:
            leave()
            raise

    def join(self, key: str, priority: int, granted: Waiter, size: int = 0) -> Callable[[], None]:
        """Take a place in the line. Return the way to give it up."""
        self._make_place(key, priority, size)
        ticket = _Ticket(key, priority, size, self._now(), granted)
        self._line.add(ticket)
        self._admit()
        if len(self._line) == 1:
            self._changed()
        return lambda: self._abandon(ticket)

    def release(self) -> None:
        self.inflight -= 1
        if self._line.by_age:
            self._admit()
        if not self.inflight:
            self._changed()

    def refuse_all(self, error: PoolError) -> None:
        for ticket in list(self._line):
            self._refuse(ticket, error)

    def _admit(self) -> None:
        while self._line and self._open and self.inflight < self._capacity:
            ticket = self._line.pop()
            if not ticket.granted.cancelled():
                self.inflight += 1
                ticket.granted.set_result(None)

    def _make_place(self, key: str, priority: int, size: int) -> None:
        for ticket in self._line.crowded_out_by(priority, size):
            self._refuse(ticket, out_of_room())
        if size > self._bodies.left:
            raise out_of_room()
        # Even where nothing may queue, a sleeper needs one waiting request in order to be woken.
        if len(self._line) < max(self._max_queue, not self._open):
            return
        message = f"{self._max_queue} requests already wait for {self._name!r}. Try again, or raise max_queue."
        full = PoolError(Code.WORKER_BUSY, message)
        displaced = self._line.displaced_by(key, priority)
        if displaced is None:
            raise full
        self._refuse(displaced, full)

    def _refuse(self, ticket: _Ticket, error: PoolError) -> None:
        self._line.remove(ticket)
        if not ticket.granted.cancelled():
            ticket.granted.set_exception(PoolError(error.code, error.message))

    def _abandon(self, ticket: _Ticket) -> None:
        if ticket in self._line.by_age:
            self._line.remove(ticket)
            if not self._line:
                self._changed()
        elif not ticket.granted.cancelled() and ticket.granted.exception() is None:
            # The slot came in the same moment as the client left.
            self.release()
