"""The files of downloads that have not finished. Every function here blocks.

The Hub's library writes to `blobs/ETAG.RANDOM.incomplete` while it holds a lock for that ETAG, and never resumes such a
file. Its older versions write to `blobs/ETAG.incomplete`, and do resume that, as does a copy from another host.
"""

import fcntl
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from poold.weights.layout import PARTIAL_SUFFIX, blob_lock
from poold.weights.marks import MARKS

# On these, a lock that another host holds may not show.
_SHARED_DISKS = re.compile("nfs|cifs|smb|lustre|gpfs|ceph|fuse|beegfs|weka|gluster|9p|virtiofs")
_QUIET_S = 900


def partial_files(repository: Path) -> list[Path]:
    return list(repository.glob(f"blobs/*{PARTIAL_SUFFIX}"))


def is_downloading(repository: Path) -> bool:
    return not all(map(_is_abandoned, partial_files(repository)))


def remove_abandoned(repository: Path, *, resumable_too: bool = False) -> None:
    """A repository from which poold has downloaded nothing is left alone."""
    with suppress(OSError):
        for path in partial_files(repository) if (repository / MARKS).is_dir() else ():
            can_resume = "." not in path.stem and not path.with_suffix("").exists()
            if (resumable_too or not can_resume) and _is_abandoned(path):
                path.unlink(missing_ok=True)


def remove_own() -> None:
    """Remove those that this process is writing, before it exits."""
    with suppress(OSError):
        for descriptor in list(Path("/proc/self/fd").iterdir()):
            with suppress(OSError):
                if (path := descriptor.readlink()).suffix == PARTIAL_SUFFIX and "." in path.stem:
                    path.unlink()


def _is_abandoned(path: Path) -> bool:
    lock = blob_lock(path.parent.parent, path.name.partition(".")[0])
    locks_work = not _is_on_shared_disk(path) and not lock.with_suffix(".lock.soft").exists()
    try:
        with suppress(FileNotFoundError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        locks_work = False
    with suppress(FileNotFoundError):
        return locks_work or time.time() - path.stat().st_mtime > _QUIET_S
    return True


def _is_on_shared_disk(path: Path) -> bool:
    real = path.resolve()
    mounts = [each for each in reversed(psutil.disk_partitions(all=True)) if real.is_relative_to(each.mountpoint)]
    return not mounts or bool(_SHARED_DISKS.search(max(mounts, key=lambda each: len(each.mountpoint)).fstype))
