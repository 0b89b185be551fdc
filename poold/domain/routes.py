"""The route table: all that a router needs in order to serve without the manager."""

from enum import IntEnum

from attrs import field, frozen

from poold.domain.access import KeyView
from poold.domain.errors import Code
from poold.domain.instance import Holdup
from poold.domain.splits import Split


class Readiness(IntEnum):
    AWAKE = 0
    ASLEEP = 1
    STARTING = 2
    UNLOADED = 3
    FAILED = 4


@frozen(kw_only=True)
class Target:
    """One instance of a model. It holds no figure that changes with each request."""

    id: str
    worker_id: str
    readiness: Readiness
    capacity: int
    rivals: tuple[str, ...] = ()
    holdup: Holdup = Holdup.NOTHING
    loras: tuple[str, ...] = ()
    """Its engine's adapters, which lag behind the model's while engines are being replaced."""
    spare: bool = False
    """The load does not need it, so it gets only what the others have no slot for, and can fall idle."""


@frozen(kw_only=True)
class Route:
    alias: str
    targets: tuple[Target, ...] = ()
    created_at: float = 0
    loras: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    request_timeout_s: float | None = None
    resumable: bool = True
    """Its engines can carry a broken stream on."""
    why_none: str | None = None
    """Why there is no target."""
    refusal: Code | None = None
    """Set when waiting for a target would be in vain."""


@frozen(kw_only=True)
class Policy:
    keys: dict[str, KeyView] = field(factory=dict)
    """By the hash of the secret."""
    splits: dict[str, Split] = field(factory=dict)


@frozen(kw_only=True)
class RouteQuery:
    epoch: str = ""
    version: int = 0
    wait_s: float = 0
    """How long to wait for a version after this one."""


@frozen(kw_only=True)
class RouteUpdate:
    """What has changed since the version asked about. A part that is None has not."""

    epoch: str
    """Names the manager's term. Versions of different epochs cannot be compared."""
    version: int
    whole: bool = False
    routes: dict[str, Route | None] = field(factory=dict)
    workers: dict[str, str] | None = None
    """URLs by worker id."""
    policy: Policy | None = None
    settled: bool = True
    """False while a new manager has yet to hear from some workers, whose routes a router then keeps."""
