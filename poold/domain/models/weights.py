"""The weights on a host's disks."""

from attrs import frozen


@frozen(kw_only=True)
class HeldWeights:
    worker_id: str = ""
    source: str
    """A Hub id or a path."""
    revision: str | None = None
    bytes: int = 0
    last_used: float | None = None
    models: tuple[str, ...] = ()
    in_use: bool = False
    """An instance needs these weights, on this host or on another that shares its cache."""
    downloaded: bool = False
    """poold has downloaded them, so it may remove them."""
    incomplete: bool = False
    """A download of them has begun, and has not finished."""
    progress: str | None = None
    """Set while they are being pulled."""
    error: str | None = None
    """Why the last pull failed."""


@frozen(kw_only=True)
class WeightsRemoval:
    """With no source, all that is neither needed nor in `keep`."""

    source: str | None = None
    revision: str | None = None
    keep: tuple[str, ...] = ()
    """Each is a Hub id, or one commit of it as in `org/name@commit`."""
