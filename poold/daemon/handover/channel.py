"""What passes between an old daemon and its successor. Every later release must be able to read it."""

import asyncio
import socket
from contextlib import suppress
from enum import StrEnum

from attrs import frozen

from poold.daemon.handover.sockets import InheritedSocket
from poold.domain.errors import StartupError
from poold.util.tasks import within

VARIABLE = "POOLD_HANDOVER"
STEP_TIMEOUT_S = 60


class HandoverStep(StrEnum):
    """In the order in which they are sent. Any other text is the successor's reason for failing."""

    RELEASE = "release"
    RELEASED = "released"
    READY = "ready"
    DRAINING = "draining"
    SERVING = "serving"


@frozen(kw_only=True)
class Inheritance:
    """`channel` and `keeper` are descriptors."""

    sockets: tuple[InheritedSocket, ...]
    channel: int
    keeper: int
    keeper_pid: int


class HandoverFailed(StartupError):
    pass


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(False)

    @classmethod
    def pair(cls) -> tuple["Channel", int]:
        """One end, and the descriptor of the other."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(ours.detach()), theirs.detach()

    def send(self, text: str) -> None:
        # If the other side is gone, the next `expect` says so.
        with suppress(OSError):
            self._socket.send(text.encode(errors="replace")[:4000])

    async def expect(self, step: HandoverStep) -> None:
        try:
            said = await within(asyncio.get_running_loop().sock_recv(self._socket, 4096), STEP_TIMEOUT_S)
        except TimeoutError:
            raise HandoverFailed(f"It did not answer within {STEP_TIMEOUT_S} s.") from None
        except ConnectionError:
            said = b""
        if said != step.encode():
            raise HandoverFailed(said.decode(errors="replace") or "It has exited, and the log says why.")

    def close(self) -> None:
        self._socket.close()
