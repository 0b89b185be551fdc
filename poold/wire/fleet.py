"""The requests and replies about drains, a model's history, and the weights on the hosts' disks."""

from attrs import field, frozen

from poold.domain import checks
from poold.domain.gpus import GpuSet
from poold.domain.models.weights import HeldWeights
from poold.models.spec import ModelSpec
from poold.wire.messages import ByAlias, ByWorker, Done

_LONGEST_DRAIN_S = 366 * 86400
DOWNLOAD_TURN_S = 15
"""A host's turn to download a model ends after this long, unless it renews its claim."""


@frozen
class UndrainRequest(ByWorker):
    gpu_id: GpuSet | None = None


@frozen
class ClearRequest(ByWorker):
    gpu_id: GpuSet | None = None
    """By default, all that are out of service."""


@frozen
class DrainRequest(UndrainRequest):
    for_s: float | None = field(
        default=None, validator=checks.must_be("above 0 and at most a year", lambda s: 0 < s <= _LONGEST_DRAIN_S)
    )


@frozen(kw_only=True)
class SpecVersion:
    version: int
    spec: ModelSpec
    changed_at: float
    changed_by: str
    """The key and the address, the config file, or poold itself."""
    has_run: bool = False
    commit: str | None = None
    generation: int = 0


@frozen(kw_only=True)
class ModelHistory:
    alias: str
    history: tuple[SpecVersion, ...]
    """The oldest first. The last is in effect."""


@frozen
class RollbackRequest(ByAlias):
    version: int | None = None
    """By default, the one before."""


@frozen
class NewestCommit:
    commit: str | None = None
    """None if the model is not from the Hub, or the host may not ask it."""


@frozen(kw_only=True)
class WeightsQuery:
    worker_id: str | None = None


@frozen(kw_only=True)
class WeightsList:
    weights: tuple[HeldWeights, ...] = ()
    warnings: tuple[str, ...] = ()


@frozen(kw_only=True)
class WeightsRequest(WeightsQuery):
    source: str = field(validator=checks.name)
    """A model's alias, or a Hub id."""
    revision: str | None = field(default=None, validator=checks.name)


@frozen(kw_only=True)
class PullCancel(WeightsQuery):
    source: str
    """A model's alias, a Hub id or a path."""


@frozen(kw_only=True)
class WeightsReply(Done):
    weights: tuple[HeldWeights, ...] = ()
    """Those that are being pulled, or have been removed."""
    warnings: tuple[str, ...] = ()


@frozen
class BackupQuery:
    cursor: str = ""
    offset: int = field(default=0, validator=checks.between(0, 1 << 60))


@frozen(kw_only=True)
class BackupPart:
    store_id: str
    name: str = ""
    """The member of the backup that `data` continues."""
    data: bytes = b""
    next: BackupQuery | None = None


@frozen(kw_only=True)
class DownloadClaim:
    """With no source, it only asks for the other hosts."""

    worker_id: str
    source: str | None = None
    token: str = ""
    """Tells two downloads on one host apart."""
    is_done: bool = False


@frozen(kw_only=True)
class DownloadTurn:
    peers: dict[str, str] = field(factory=dict)
    """The URLs of the other workers, by their ids."""
    taken_by: str | None = None
    """The worker whose turn it is, unless it is the claimant's."""
