"""The weights on a host's disks."""

import re

from attrs import field, frozen

from poold.domain.checks import must_be

DIGEST = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
"""Git's hash of a file, or its SHA-256."""


def _stays_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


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
    shared: tuple[str, ...] = ()
    """Hosts may copy these from each other: the models from the Hub, and what has lately been pulled."""


@frozen(kw_only=True)
class WeightsWish:
    """What one host asks another for. It holds nothing of the model's `env`, such as its token."""

    source: str
    """A path, or a Hub id with any quantisation."""
    revision: str | None = None
    gguf: bool = False

    @property
    def repository(self) -> str:
        return self.source.partition(":")[0]


@frozen(kw_only=True)
class OfferedFile:
    name: str = field(validator=must_be("a relative path", _stays_inside))
    size: int
    digest: str = field(validator=must_be("a hash", DIGEST.fullmatch))
    changed_at: float = 0
    """This tells a file that has been repaired from one that was damaged."""


@frozen(kw_only=True)
class WeightsOffer:
    """With no files, the host does not have the model, or may not give it."""

    files: tuple[OfferedFile, ...] = ()
    commit: str | None = field(default=None, validator=must_be("a commit", DIGEST.fullmatch))
    branches: tuple[str, ...] = field(
        default=(), validator=must_be("relative paths", lambda names: all(map(_stays_inside, names)))
    )
    """The branches and tags that name the commit on that host."""
    is_folder: bool = False
    is_coming: bool = False
    """The host is still hashing the files of a path."""


@frozen(kw_only=True)
class WeightsRemoval:
    """With no source, all that is neither needed nor in `keep`."""

    source: str | None = None
    revision: str | None = None
    keep: tuple[str, ...] = ()
    """Each is a Hub id, or one commit of it as in `org/name@commit`."""
