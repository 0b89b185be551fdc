"""The child process that stands for vLLM's EngineCore: it holds the memory, and every token passes it."""

import os
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

STEP = b"."


class Core:
    """A forked process that echoes each step sent down `pipe`."""

    def __init__(self, listener: socket.socket, stop_s: float) -> None:
        self.pipe, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            listener.close()
            self.pipe.close()
            _run(theirs, stop_s)
        theirs.close()

    def signal(self, number: int) -> None:
        # The pid stays ours even when the core is dead, as only `reap` waits for it.
        os.kill(self.pid, number)

    def reap(self) -> None:
        self.signal(signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _run(pipe: socket.socket, stop_s: float) -> NoReturn:
    def stop(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(stop_s)
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    with suppress(ConnectionError):
        while steps := pipe.recv(65536):
            pipe.sendall(steps)
    while True:  # Like vLLM's, this core does not notice that its API server is gone.
        time.sleep(1)
