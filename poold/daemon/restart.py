"""A restart in place: the process becomes a new poold, and its listening sockets stay open meanwhile."""

import os
import socket
import sys
from collections.abc import Mapping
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
    """The inherited sockets that are, or are not, from systemd.

    One whose address the config no longer has is closed.
    """
    if (
        _VARIABLE not in environ
        or (inherited := codec.from_json(environ[_VARIABLE].encode(), _InheritedSockets)).pid != os.getpid()
    ):
        return {}
    found = {}
    for each in inherited.sockets:
        if each.from_systemd == from_systemd:
            sock = socket.socket(fileno=each.descriptor)
            sock.set_inheritable(False)
            if from_systemd or config.address_of(each.role) == (each.host, each.port):
                found[each.role] = sock
            else:
                sock.close()
    return found
