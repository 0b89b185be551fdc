"""The weights on a host's disks."""

from attrs import field, frozen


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
    """An instance needs them, here or on a host that shares the cache, or a model's path or words lead to them."""
    downloaded: bool = False
    """poold has downloaded them, so it may remove them."""
    incomplete: bool = False
    """A download of them has begun, and has not finished."""
    progress: str | None = None
    """Set while they are being pulled."""
    error: str | None = None
    """Why the last pull failed."""


@frozen(kw_only=True)
class WeightsReferences:
    """What the pool's models refer to, in all the versions that they keep. Each reference has those models."""

    fixed: dict[str, tuple[str, ...]] = field(factory=dict)
    """poold would not download these again."""
    fetched: dict[str, tuple[str, ...]] = field(factory=dict)
    """A start downloads these, if they are gone."""


@frozen(kw_only=True)
class WeightsRemoval:
    """With no source, all that is neither needed nor in `keep`."""

    source: str | None = None
    revision: str | None = None
    keep: tuple[str, ...] = ()
    """Each is a Hub id, or one commit of it as in `org/name@commit`."""
