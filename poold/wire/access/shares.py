"""The exchange in which a router leases its shares of the pool's limits."""

from attrs import frozen

from poold.wire.access.spending import SpendingQuery, SpendingUpdate


@frozen(kw_only=True)
class Holding:
    """What a router has of one limit. All amounts are absolute, so a lost message does no harm."""

    limit: tuple[str, ...]
    """An owner's scope and id, and a unit of `Allowance.limits`."""
    share: float
    taken: float = 0
    """Used or reserved. It can exceed the share by one reply."""
    used: float = 0
    wanted: float = 0
    """By the requests that wait."""
    waited_s: float = 0
    demand: float = 0
    """Of a rate: about what it has used in the last minute."""
    is_short: bool = False
    """An even share does not do, or the router has less than one."""


@frozen(kw_only=True)
class ShareQuery:
    router: str
    fraction: float
    """Its share of every limit that is not in `holdings`."""
    routers: tuple[str, ...] = ()
    """From the last reply, so that a new leader knows who else has shares."""
    holdings: tuple[Holding, ...] = ()
    spending: SpendingQuery | None = None
    """None while no budget exists."""
    is_leaving: bool = False


@frozen(kw_only=True)
class ShareChange:
    limit: tuple[str, ...]
    more: float = 0
    """Below 0, the router gives up so much."""
    elsewhere: float = 0
    """What other routers have used of a rate."""
    pace: float | None = None
    """The router's part of a rate's refill. None until every router has said what it holds."""


@frozen(kw_only=True)
class ShareUpdate:
    fraction: float
    routers: tuple[str, ...]
    changes: tuple[ShareChange, ...] = ()
    """For each limit of which some router is short. The router reports these next time."""
    is_urgent: bool = False
    """Some router waits for a share, so all ask again soon."""
    spending: SpendingUpdate | None = None
