"""The Lease seam: one request's claim on an instance, from its place in the queue to the end of its reply."""

import asyncio
from typing import Protocol

from poold.domain.admission import Ticket
from poold.domain.errors import PoolError
from poold.util.cancel_scope import CancelScope

BY_HAND = "(by hand)"
"""In place of a key, for the lease with which an operator wakes an instance."""


class LeaseIssuer(Protocol):
    def free(self, lease: "Lease", /) -> None: ...

    def revoke(self, lease: "Lease", error: PoolError, /) -> None: ...


class Lease(CancelScope[PoolError]):
    """The holder does its work inside `with lease:`, so that `revoke` can stop it, and then calls `release`."""

    waiter: asyncio.Future[None]
    """Set if the lease has been queued."""
    ticket: Ticket | None = None

    def __init__(self, issuer: LeaseIssuer, key: str, priority: int, since: float) -> None:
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
