"""A Unix socket in the state folder, through which `poold reload` reaches the daemon on its own host. A daemon that
is draining after a restart passes its calls on through it too.

It needs no port and no key, which the edited file may no longer have right. Its file mode keeps others out.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp

SOCKET_FILE = "control.sock"


@contextmanager
def control_address(state_dir: Path, name: str = SOCKET_FILE) -> Iterator[str]:
    """A short path to the socket, since a Unix address is limited to 107 bytes and the folder may lie deep."""
    folder = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)


def control_session(address: str) -> aiohttp.ClientSession:
    """No connection is kept, so that each call reaches the daemon that holds the address then."""
    return aiohttp.ClientSession(connector=aiohttp.UnixConnector(address, limit=0, force_close=True))


def running_pid(state_dir: Path) -> int | None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe, control_address(state_dir) as address:
        probe.settimeout(1)
        probe.connect(address)
        pid: int = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        return pid
    return None


@contextmanager
def control_socket(state_dir: Path) -> Iterator[socket.socket]:
    """The caller holds the state lock, so a file that is there is stale."""
    path = state_dir / SOCKET_FILE
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as sock, control_address(state_dir) as address:
        sock.bind(address)
        path.chmod(0o600)
        made = path.stat()
        try:
            yield sock
        finally:
            with suppress(OSError):
                # After a restart, the file is the successor's.
                if os.path.samestat(made, path.stat()):
                    path.unlink()
