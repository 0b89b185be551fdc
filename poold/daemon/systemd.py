"""systemd's protocols for readiness, the watchdog and held sockets. Without its variables, they do nothing."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from attrs import evolve

from poold.config.schema import Config, Role
from poold.domain.errors import StartupError
from poold.util.tasks import restart_on_error
from poold.util.warn_once import WarnOnce

log = logging.getLogger(__name__)

_FIRST_DESCRIPTOR = 3


class Notifier:
    def __init__(self, environ: Mapping[str, str], relay: Callable[[bytes], None] | None = None) -> None:
        """systemd listens only to the process that it started. Any other gives its notices to a `relay` there."""
        self._relay = relay
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watchdog_s = _whole_number(environ, "WATCHDOG_USEC") / 1e6 if is_ours else 0
        self._warning = WarnOnce(log, "systemd can be notified again.")

    def ready(self, status: str) -> None:
        self._send(READY=1, STATUS=" ".join(status.split()))

    def reloading(self) -> None:
        self._send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)

    def stopping(self, within_s: float) -> None:
        """Extends systemd's timeout, so that a long drain_timeout_s needs no change to the unit."""
        self._send(STOPPING=1, STATUS="Finishing the requests in flight", EXTEND_TIMEOUT_USEC=int(within_s * 1e6))

    @restart_on_error
    async def feed_watchdog(self) -> None:
        """This runs on the event loop, so the watchdog fires if the loop hangs."""
        while self._watchdog_s:
            self._send(WATCHDOG=1)
            await asyncio.sleep(self._watchdog_s / 2)

    def _send(self, **fields: object) -> None:
        message = "".join(f"{name}={value}\n" for name, value in fields.items()).encode(errors="replace")
        (self._relay or self.send)(message)

    def send(self, message: bytes) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(message, socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            self._warning.warn(f"systemd cannot be notified through NOTIFY_SOCKET: {error.strerror or error}.")
        else:
            self._warning.clear()


@contextmanager
def held_sockets(
    environ: Mapping[str, str], config: Config, roles: Collection[Role]
) -> Iterator[dict[Role, socket.socket]]:
    """The listening sockets that were passed in. Each serves the role that it is named for or whose port it has."""
    count = _whole_number(environ, "LISTEN_FDS") if environ.get("LISTEN_PID") == str(os.getpid()) else 0
    names = environ.get("LISTEN_FDNAMES", "").split(":") + [""] * count
    passed = [_listening(_FIRST_DESCRIPTOR + place) for place in range(count)]
    by_port = {config.address_of(role)[1]: role for role in Role}
    held: dict[Role, socket.socket] = {}
    for name, sock in zip(names, passed, strict=False):
        host, port = sock.getsockname()[:2]
        role = Role(name) if name in tuple(Role) else by_port.get(port, Role.ROUTER)
        if role not in roles or role in held:
            log.warning("Nothing here answers on %s port %d. Remove it from the socket unit.", host, port)
            sock.close()
            continue
        held[role] = sock
        if (host, port) != config.address_of(role):
            log.warning(
                "The %s listens on %s port %d, as the socket unit says, and not on %s port %d, as the config does. "
                "Make them agree: systemctl edit poold.socket.",
                *(role, host, port, *config.address_of(role)),
            )
    try:
        yield held
    finally:
        for sock in passed:
            sock.close()


def environ_for_successor(environ: Mapping[str, str]) -> dict[str, str]:
    """The sockets are passed in another way, and the watchdog becomes the successor's."""
    is_ours = environ.get("WATCHDOG_PID") == str(os.getpid())
    dropped = ("LISTEN_", "WATCHDOG_PID") if is_ours else ("LISTEN_",)
    return {name: value for name, value in environ.items() if not name.startswith(dropped)}


def at_addresses(config: Config, addresses: Mapping[Role, tuple[str, int]]) -> Config:
    """The config with the real addresses of the held sockets, since those decide whether keys are needed."""
    for role, (host, port) in addresses.items():
        config = evolve(config, **{role.value: evolve(getattr(config, role), host=host, port=port)})
    return config


def _listening(descriptor: int) -> socket.socket:
    with suppress(OSError):
        sock = socket.socket(fileno=descriptor)
        if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.getsockopt(
            socket.SOL_SOCKET, socket.SO_ACCEPTCONN
        ):
            sock.set_inheritable(False)
            return sock
    problem = f"Descriptor {descriptor}, which LISTEN_FDS passes, is not a listening TCP socket"
    raise StartupError(f"{problem}. Give the socket unit ListenStream=ADDRESS:PORT and Accept=no.")


def _whole_number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "")
    return int(text) if text.isdecimal() else 0
