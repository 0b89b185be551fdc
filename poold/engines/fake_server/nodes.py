"""Several hosts: rank 0 serves, and tells the headless ranks when to sleep and wake."""

import socket
import time
from contextlib import suppress
from typing import NoReturn

from .errors import GpuError
from .gpus import Gpus
from .options import Options

SLEEP, WAKE, DONE = b"s", b"w", b"+"


class Followers:
    """Waits until all have joined. Its methods block."""

    def __init__(self, options: Options) -> None:
        self._links: list[socket.socket] = []
        if options.nnodes > 1:
            with socket.create_server((options.master_addr, options.master_port)) as server:
                self._links = [server.accept()[0] for _ in range(options.nnodes - 1)]

    def tell(self, what: bytes) -> None:
        for link in self._links:
            link.sendall(what)
            if link.recv(1) != DONE:
                raise GpuError("Another rank has failed.")

    def are_alive(self) -> bool:
        for link in self._links:
            with suppress(BlockingIOError):
                try:
                    if not link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                        return False
                except ConnectionError:
                    return False
        return True


def join(options: Options) -> socket.socket:
    while True:
        with suppress(ConnectionError):
            return socket.create_connection((options.master_addr, options.master_port))
        time.sleep(0.05)


def follow(leader: socket.socket, gpus: Gpus) -> NoReturn:
    with suppress(ConnectionError):
        while what := leader.recv(1):
            with gpus.transition("sleep" if what == SLEEP else "wake"):
                gpus.keep_residue() if what == SLEEP else gpus.take_share()
            leader.sendall(DONE)
    while True:  # It keeps its memory, although rank 0 is gone.
        time.sleep(1)
