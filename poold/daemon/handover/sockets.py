"""The listening sockets that a daemon inherits in a restart.

The first release restarts by replacing its own process, which is what `exec_new_daemon` does. An upgrade from that
release arrives this way. Later releases restart as `poold.daemon.handover` describes.
"""

import os
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import NoReturn

from attrs import frozen

from poold.config.schema import Config, Role
from poold.domain import codec

_VARIABLE = "POOLD_KEPT_SOCKETS"


@frozen(kw_only=True)
class InheritedSocket:
    role: Role
    descriptor: int
    host: str
    port: int
    from_systemd: bool
    """A socket from systemd is kept whatever the config says."""


@frozen
class _InheritedSockets:
    pid: int
    sockets: tuple[InheritedSocket, ...]


def keep_open(role: Role, sock: socket.socket, config: Config, *, from_systemd: bool) -> InheritedSocket:
    host, port = config.address_of(role)
    return InheritedSocket(role=role, descriptor=os.dup(sock.fileno()), host=host, port=port, from_systemd=from_systemd)


def exec_new_daemon(sockets: tuple[InheritedSocket, ...], environ: Mapping[str, str]) -> NoReturn:
    """Runs the same command line again in this process, which picks up an upgrade."""
    for each in sockets:
        os.set_inheritable(each.descriptor, True)
    env = {name: value for name, value in environ.items() if not name.startswith("LISTEN_")}
    env[_VARIABLE] = codec.to_json(_InheritedSockets(os.getpid(), sockets)).decode()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)


def inherited_sockets(environ: Mapping[str, str], config: Config, *, from_systemd: bool) -> dict[Role, socket.socket]:
    """As `usable_sockets`, for the sockets that `exec_new_daemon` has passed."""
    if _VARIABLE not in environ:
        return {}
    inherited = codec.from_json(environ[_VARIABLE].encode(), _InheritedSockets)
    return usable_sockets(inherited.sockets if inherited.pid == os.getpid() else (), config, from_systemd=from_systemd)


def usable_sockets(
    sockets: Iterable[InheritedSocket], config: Config, *, from_systemd: bool
) -> dict[Role, socket.socket]:
    """Those that are, or are not, from systemd. One whose address the config no longer has is closed."""
    found = {}
    for each in sockets:
        if each.from_systemd == from_systemd:
            sock = socket.socket(fileno=each.descriptor)
            sock.set_inheritable(False)
            if from_systemd or config.address_of(each.role) == (each.host, each.port):
                found[each.role] = sock
            else:
                # The old daemon still listens on it, and the new address may have the same port.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                sock.close()
    return found
