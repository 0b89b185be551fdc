"""The Lease seam: one request's claim on an instance, from its place in the queue to the end of its reply."""

from enum import Enum, auto
from typing import Protocol

from poold.domain.admission import Ticket
from poold.domain.errors import PoolError
from poold.util.interruptible import Interruptible


class LeaseClass(Enum):
    INTERACTIVE = auto()
    """A client waits for the reply. The lease takes a slot, and counts as use of the model."""
    BACKGROUND = auto()
    """A probe, which takes no slot and holds off a sleep, or a batch line, which borrows a slot and gives way."""


class Waiter(Protocol):
    """The part of a future that the queue uses, so that a simulated request can wait in the queue too."""

    def cancelled(self) -> bool: ...

    def exception(self) -> BaseException | None: ...

    def set_result(self, result: None, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


class LeaseIssuer(Protocol):
    def free(self, lease: "Lease", /) -> None: ...

    def revoke(self, lease: "Lease", error: PoolError, /) -> None: ...


class Lease(Interruptible[PoolError]):
    """The holder does its work inside `attempt`, so that `revoke` can stop it, and then calls `release`."""

    waiter: Waiter
    """Set if the lease has been queued."""
    ticket: Ticket | None = None

    def __init__(self, issuer: LeaseIssuer, kind: LeaseClass, key: str, priority: int, since: float) -> None:
        self.kind = kind
        self.key = key
        self.priority = priority
        self.since = since
        """When the lease was asked for."""
        self._issuer = issuer

    def release(self) -> None:
        """Give up the slot, or the place in the queue. This is idempotent."""
        self._issuer.free(self)

    def revoke(self, error: PoolError) -> None:
        """Make the holder's wait, or its work, raise `error`."""
        self._issuer.revoke(self, error)
