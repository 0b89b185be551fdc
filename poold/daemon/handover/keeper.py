"""Keeps poold's first pid meaningful after a restart.

systemd, a container or a shell knows poold by that pid. So the first process stays as the *keeper*: it passes signals
to the present daemon, passes that daemon's notices to systemd, and exits with its code. If the keeper is killed, every
daemon dies with it.
"""

import asyncio
import os
import signal
import socket
from contextlib import suppress

from poold.daemon.systemd import Notifier
from poold.launchers import procfs
from poold.util.tasks import set_within
from poold.util.threads import start_thread

_PRESENT = b"POOLD_PRESENT="
_EXIT = b"POOLD_EXIT="
_POLL_S = 0.5
_EXITING_POLL_S = 0.01


class KeeperLink:
    """The daemons' end of the connection to the keeper. All of them share it."""

    def __init__(self, descriptor: int, keeper_pid: int) -> None:
        self.descriptor = descriptor
        self.keeper_pid = keeper_pid
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)

    def die_with_keeper(self) -> None:
        def wait() -> None:
            # The keeper never writes, so this returns only when the keeper is gone.
            with suppress(ConnectionError):
                self._socket.recv(1)
            os.kill(os.getpid(), signal.SIGKILL)

        start_thread(wait)

    def notify(self, message: bytes) -> None:
        with suppress(OSError):
            self._socket.send(message, socket.MSG_DONTWAIT)

    def announce_present(self, pid: int) -> None:
        self.notify(b"%b%d" % (_PRESENT, pid))

    def announce_exit(self, code: int) -> None:
        self.notify(b"%b%d %d" % (_EXIT, os.getpid(), code))


class Keeper:
    def __init__(self, notifier: Notifier) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link = KeeperLink(theirs.detach(), os.getpid())
        self._notifier = notifier
        self._present: int | None = None
        self._code: int | None = None
        self._exiting = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._socket, self._read)

    def forward(self, number: int) -> None:
        self._read()
        if self._present:
            with suppress(ProcessLookupError):
                os.kill(self._present, number)

    async def exit_code(self) -> int:
        """Wait until the present daemon has exited without a successor."""
        while True:
            self._read()
            watched = self._present
            stat = procfs.stat(watched) if watched else None
            # It may have named its successor, or its code, just before it went.
            self._read()
            if watched == self._present and (stat is None or stat.gone):
                return 1 if self._code is None else self._code
            if await set_within(self._exiting, _POLL_S):
                await asyncio.sleep(_EXITING_POLL_S)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while message := self._socket.recv(8192, socket.MSG_DONTWAIT):
                if message.startswith(_PRESENT):
                    self._present = int(message.removeprefix(_PRESENT))
                elif message.startswith(_EXIT):
                    pid, code = map(int, message.removeprefix(_EXIT).split())
                    if pid == self._present:
                        self._code = code
                        self._exiting.set()
                else:
                    self._notifier.send(message)
