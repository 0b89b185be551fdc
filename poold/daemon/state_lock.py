"""The lock that allows only one poold in a state folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from poold.config.schema import Config
from poold.domain.errors import StartupError

LOCK_FILE = "poold.pid"


@contextmanager
def state_lock(config: Config, pid: int | None = None) -> Iterator[None]:
    """The kernel frees the lock however poold ends, and engines do not inherit it.

    The file names `pid` as the process to signal, or else this one.
    """
    folder = config.state_dir
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o644)
    except OSError as error:
        problem = f"node.state_dir {folder} cannot be used: {error.strerror}"
        raise StartupError(f"{config.origin}: {problem}. Set a folder that this user may write to.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 20).decode(errors="replace").strip() or "unknown"
            problem = f"another poold (pid {holder}) is using node.state_dir {folder}"
            raise StartupError(f"{config.origin}: {problem}. Stop it, or set another state_dir.") from None
        with suppress(OSError):
            # A pid of fixed width overwrites the last one in place, which works on a full disk too.
            os.write(descriptor, b"%10d\n" % (pid or os.getpid()))
        yield
    finally:
        os.close(descriptor)
