"""Where the files of a copy go. None gets its name before its hash has been checked. Every function here blocks."""

import errno
import fcntl
import hashlib
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from poold.domain.models.weights import OfferedFile, WeightsOffer, WeightsWish
from poold.util.home import expand_home
from poold.util.units import gib
from poold.weights.layout import PARTIAL_SUFFIX, blob_lock, repository_folder
from poold.weights.marks import Marks

_SHA1_LENGTH = 40
_PIECE_BYTES = 1 << 20


class Landing(Protocol):
    def target(self, file: OfferedFile) -> Path: ...

    def lock(self, file: OfferedFile) -> Path: ...

    def begin(self) -> None: ...

    def finish(self) -> None: ...


class CacheLanding:
    """Lays a commit out as the Hub's library does, under that library's locks."""

    def __init__(self, cache: Path, wish: WeightsWish, offer: WeightsOffer) -> None:
        assert offer.commit
        self._repository = repository_folder(cache, wish.repository)
        self._snapshot = self._repository / "snapshots" / offer.commit
        self._offer = offer

    def target(self, file: OfferedFile) -> Path:
        return self._repository / "blobs" / file.digest

    def lock(self, file: OfferedFile) -> Path:
        return blob_lock(self._repository, file.digest)

    def begin(self) -> None:
        self._snapshot.mkdir(parents=True, exist_ok=True)
        new = (each.name for each in self._offer.files if not (self._snapshot / each.name).exists())
        Marks(self._repository, self._snapshot.name).add_downloads(new)
        self._link()

    def finish(self) -> None:
        self._link()
        for branch in self._offer.branches:
            if not (reference := self._repository / "refs" / branch).exists():
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self._snapshot.name)

    def _link(self) -> None:
        """In the offer's order, up to the first file that is yet to come."""
        for file in self._offer.files:
            if not (blob := self.target(file)).exists():
                return
            if not (link := self._snapshot / file.name).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(blob, link.parent))


class PathLanding:
    """Gathers the files in a hidden folder beside the path, and then moves them there."""

    def __init__(self, wish: WeightsWish, offer: WeightsOffer) -> None:
        self._path = Path(expand_home(wish.source))
        self._staging = self._path.with_name(f".{self._path.name}.poold")
        self._offer = offer

    def target(self, file: OfferedFile) -> Path:
        # With the hash in its place, a file of an earlier copy is not taken for one that has changed since.
        return self._staging / "blobs" / file.digest / file.name

    def lock(self, file: OfferedFile) -> Path:
        return self._staging / "lock"

    def begin(self) -> None:
        if any(self._path.glob("*")) or not (self._offer.is_folder or all(map(self._is_free, self._offer.files))):
            raise FileExistsError(errno.EEXIST, "it is there but not whole, and poold overwrites nothing", self._path)

    def finish(self) -> None:
        folder = self._staging / "whole" if self._offer.is_folder else self._path.parent
        for file in self._offer.files:
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            self.target(file).rename(folder / file.name)
        if self._offer.is_folder:
            folder.rename(self._path)
        shutil.rmtree(self._staging)

    def _is_free(self, file: OfferedFile) -> bool:
        return not (self._path.parent / file.name).exists()


def missing_in(landing: Landing, offer: WeightsOffer) -> list[OfferedFile]:
    return [each for each in offer.files if not landing.target(each).exists()]


def check_room(landing: Landing, files: list[OfferedFile]) -> None:
    partials = [_partial_of(landing.target(each)) for each in files]
    size = sum(each.size for each in files) - sum(each.stat().st_size for each in partials if each.exists())
    folder = next((each for partial in partials for each in partial.parents if each.exists()), None)
    if folder and size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {gib(size)}, and {gib(free)} are free", folder)


def _partial_of(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL_SUFFIX)


class PartialFile:
    """A file on its way. What has arrived stays on the disk, and the next copy goes on from there."""

    def __init__(self, landing: Landing, file: OfferedFile) -> None:
        """Raises `BlockingIOError` while another writes the file."""
        self._file, self._target = file, landing.target(file)
        self._path = _partial_of(self._target)
        # The Hub knows a small file by the hash that Git gives it.
        is_git = len(file.digest) == _SHA1_LENGTH
        self._hash = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False) if is_git else hashlib.sha256()
        self.size = 0
        for each in (landing.lock(file), self._path):
            each.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            fcntl.flock(stack.enter_context(landing.lock(file).open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.has_landed = self._target.exists()
            if not self.has_landed:
                self._out = stack.enter_context(self._path.open("a+b"))
                self._out.seek(0)
                while piece := self._out.read(_PIECE_BYTES):
                    self._count(piece)
            self.close = stack.pop_all().close

    def append(self, data: bytes) -> None:
        self._out.write(data)
        # This starts the writing to the disk, so that little is left for `land` to wait for.
        os.posix_fadvise(self._out.fileno(), self.size, len(data), os.POSIX_FADV_DONTNEED)
        self._count(data)

    def land(self) -> bool:
        """False if it is damaged. It is then removed."""
        if (self.size, self._hash.hexdigest()) != (self._file.size, self._file.digest):
            self._path.unlink()
            return False
        self._out.flush()
        os.fsync(self._out.fileno())
        self._path.rename(self._target)
        return True

    def _count(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += len(data)
