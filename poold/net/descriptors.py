"""How the limit on open files is divided, so that clients can never use it up."""

import resource
from typing import NamedTuple

_FIXED_USE = 32
_MOST = 1 << 20


class DescriptorShares(NamedTuple):
    """About a tenth of the limit is in no share. It is for engines, probes, calls to peers and state files."""

    requests: int
    """Each has a connection from its client, and one to an engine or a worker."""
    client_connections: int
    """Those beyond `requests` are idle, are being refused, or are the admin's."""
    peer_connections: int
    """The listeners for other daemons accept until this many connections are open on all listeners."""
    idle_upstreams: int


def descriptor_shares() -> DescriptorShares:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    usable = max((soft if 0 < soft < _MOST else _MOST) - _FIXED_USE, 32)
    return DescriptorShares(usable * 12 // 32, usable * 15 // 32, usable * 16 // 32, usable // 32)
