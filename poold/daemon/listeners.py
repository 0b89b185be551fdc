"""A daemon's listening sockets, and the requests that are open on them."""

import asyncio
import socket
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack

from aiohttp import web

from poold.config.schema import Config, Role
from poold.daemon.handover.sockets import InheritedSocket, keep_open, usable_sockets
from poold.daemon.systemd import at_addresses, held_sockets
from poold.domain.admission import Admission
from poold.net.descriptors import descriptor_shares
from poold.net.identity import HostIdentity
from poold.net.server.connections import Connections
from poold.net.server.listener import Listener, bind
from poold.net.server.reply import OpenReplies
from poold.net.tls import Certificate
from poold.util.tasks import set_within

# A worker waits longer than a router, so that the router notices a stalled client first.
_STALL_FACTORS = {Role.ROUTER: 1, Role.WORKER: 3}
_QUIET_AT_HANDOVER_S = 0.5
# A client that sends just as its connection is closed loses that request. Few wait exactly this long between two.
_QUIET_WHILE_DRAINING_S = 2.7
_DRAIN_POLL_S = 0.1


class Listeners:
    def __init__(self, config: Config) -> None:
        self.certificate: Certificate | None = None
        self.held_at: dict[Role, tuple[str, int]] = {}
        """The addresses of the sockets that systemd holds."""
        self._shares = descriptor_shares()
        self.admission = Admission(config.router.max_queued_mb, self._shares.requests)
        self.traffic = {role: OpenReplies(0, self.admission) for role in _STALL_FACTORS}
        self._connections = Connections()
        self._sockets: dict[Role, socket.socket] = {}
        self._moved_ports: set[int] = set()
        self._listeners: dict[Role | None, Listener] = {}
        """The control socket's listener has no role."""
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        for role, traffic in self.traffic.items():
            traffic.stall_timeout_s = _STALL_FACTORS[role] * config.router.client_stall_timeout_s

    def inherit(
        self,
        stack: AsyncExitStack,
        environ: Mapping[str, str],
        config: Config,
        roles: Collection[Role],
        passed: tuple[InheritedSocket, ...],
    ) -> Config:
        """Take the sockets of systemd or of a predecessor. Return the config with the addresses that systemd holds."""
        environ = {} if passed else environ
        held = stack.enter_context(held_sockets(environ, config, roles))
        held |= usable_sockets(passed, config, from_systemd=True)
        self.held_at = {role: sock.getsockname()[:2] for role, sock in held.items()}
        config = at_addresses(config, self.held_at)
        held |= usable_sockets(passed, config, from_systemd=False)
        self._moved_ports = {each.port for each in passed if each.role not in held}
        for role, sock in held.items():
            if role in roles:
                self._sockets[role] = stack.enter_context(sock)
            else:
                sock.close()
        return config

    def bind(self, stack: AsyncExitStack, config: Config, roles: Collection[Role]) -> None:
        for role in roles:
            if role not in self._sockets:
                reuse_port = config.address_of(role)[1] in self._moved_ports
                self._sockets[role] = sock = stack.enter_context(bind(config, role, reuse_port=reuse_port))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)

    def share(self, config: Config) -> tuple[InheritedSocket, ...]:
        """Copies of the sockets, which the caller owns."""
        return tuple(
            keep_open(role, sock, config, from_systemd=role in self.held_at) for role, sock in self._sockets.items()
        )

    def add(self, stack: AsyncExitStack, role: Role, app: web.Application, identity: HostIdentity | None) -> None:
        tls = self.certificate.listening if self.certificate else None
        limit = self._shares.client_connections if role is Role.ROUTER else self._shares.peer_connections
        self._listeners[role] = listener = Listener(app, self._sockets[role], tls, self._connections, limit, identity)
        stack.push_async_callback(listener.close)

    async def serve_control(self, stack: AsyncExitStack, sock: socket.socket, app: web.Application) -> None:
        self._listeners[None] = listener = Listener(app, sock, None, self._connections)
        stack.push_async_callback(listener.close)
        await listener.start()

    async def start(self, *roles: Role) -> None:
        for role in roles:
            await self._listeners[role].start()

    def set_keep_alive(self, keeps_alive: bool) -> None:
        for listener in self._listeners.values():
            listener.keeps_alive = keeps_alive
        for traffic in self.traffic.values():
            traffic.closing = not keeps_alive

    def leave_to_successor(self) -> None:
        for role in self._sockets:
            self._listeners[role].stop_accepting()
            self._listeners[role].close_idle(_QUIET_AT_HANDOVER_S)

    async def drain_after_handover(self, hurry: asyncio.Event) -> None:
        """Wait until the last client and the last background response have gone, however long that takes."""
        while len(self.admission) or any(each.has_clients() for each in self._listeners.values()):
            if await set_within(hurry, _DRAIN_POLL_S):
                await asyncio.gather(*(traffic.drain(0, hurry) for traffic in self.traffic.values()))
                return
            for listener in self._listeners.values():
                listener.close_idle(_QUIET_WHILE_DRAINING_S)

    def stop_accepting(self, *, takes_orders: bool) -> None:
        """A worker that `takes_orders` from another stays reachable, and only refuses requests."""
        for role in self.traffic.keys() & self._listeners.keys():
            # A router's probe would hang in a held socket, and the router would give up the requests in flight.
            if role is Role.WORKER and (takes_orders or role in self.held_at):
                self.traffic[role].refusing = True
            else:
                self._listeners[role].stop_accepting()

    async def drain(self, timeout_s: float, hurry: asyncio.Event, *, is_followed: bool) -> None:
        """If another poold follows, a client on a keep-alive connection gets time to be told to reconnect."""

        async def drain(role: Role) -> None:
            lingers = is_followed or role in self.held_at
            await self.traffic[role].drain(timeout_s, hurry, lambda: lingers and self._listeners[role].has_clients())

        await asyncio.gather(*map(drain, self.traffic.keys() & self._listeners.keys()))

    async def close_for_requests(self) -> None:
        for role in self.traffic.keys() & self._listeners.keys():
            await self._listeners[role].close()
