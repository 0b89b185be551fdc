"""Ports for engines."""

import socket
from itertools import chain

from poold.config.schema import WorkerConfig
from poold.domain.errors import Code
from poold.domain.failures import EngineFailure
from poold.domain.gpus import GpuSet
from poold.util.errors import is_shortage


class Ports:
    """Tracks the ports given to engines.

    An engine listens only once it has loaded, so the kernel cannot tell which are taken.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self._holders: dict[str, int] = {}

    def keep(self, holder: str, port: int) -> None:
        self._holders[holder] = port

    def take(self, holder: str, gpus: GpuSet) -> int:
        """The holder's port from before if that is still free, else the first that is."""
        earlier = self._holders.pop(holder, None)
        first, last = self.config.engine_ports
        if start := self.config.gpu_ports.first_for(gpus):
            first, last = start, min(start + last - first, 65535)
        taken = set(self._holders.values())
        for port in chain([earlier] if earlier else [], range(first, last + 1)):
            if port not in taken and is_free(port):
                self._holders[holder] = port
                return port
        message = f"Every port from {first} to {last} is in use; widen engine_ports under [worker]."
        raise EngineFailure(message, code=Code.RESOURCE_INSUFFICIENT)

    def release(self, holder: str) -> None:
        self._holders.pop(holder, None)


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        if is_shortage(error):
            raise
        return False
    return True
