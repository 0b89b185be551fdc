"""Where a daemon keeps its state: the folder, which only one poold may use, and the manager's store."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from poold.config.schema import Config
from poold.domain.errors import StartupError
from poold.net.tls import client_tls, load_certificate
from poold.store.etcd.store import EtcdStore

LOCK_FILE = "poold.pid"
STORE_FILE = "poold.db"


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


def open_etcd(config: Config) -> EtcdStore:
    settings, tls = config.manager, client_tls(config.tls, config.origin)
    if tls and config.tls.cert:
        # An etcd that is given an authority asks every client for a certificate.
        load_certificate(tls, config)
    return EtcdStore(
        settings.etcd,
        prefix=settings.etcd_prefix,
        ssl=tls,
        user=settings.etcd_user,
        password=settings.etcd_password,
    )
