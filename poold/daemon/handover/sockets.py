"""The listening sockets that a daemon inherits in a restart."""

import os
import socket
from collections.abc import Iterable

from attrs import frozen

from poold.config.schema import Config, Role


@frozen(kw_only=True)
class InheritedSocket:
    role: Role
    descriptor: int
    host: str
    port: int
    from_systemd: bool
    """A socket from systemd is kept whatever the config says."""


def keep_open(role: Role, sock: socket.socket, config: Config, *, from_systemd: bool) -> InheritedSocket:
    host, port = config.address_of(role)
    return InheritedSocket(role=role, descriptor=os.dup(sock.fileno()), host=host, port=port, from_systemd=from_systemd)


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
