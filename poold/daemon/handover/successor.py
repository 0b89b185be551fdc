"""How a draining daemon passes on calls and requests."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from poold.config.schema import Role
from poold.daemon.control import control_address, control_session
from poold.domain.errors import Code
from poold.domain.inference import Answer, Call, Sink
from poold.net.client.peers import RemotePeer, relay_to_worker
from poold.net.client.upstream import Upstream
from poold.util.cancel_scope import CancelScope
from poold.util.tasks import ChangeSignal
from poold.wire.operations import Operation, Peer, ReplyT, RequestT


class Successor:
    """Whichever daemon holds the control socket, however many restarts later."""

    def __init__(self, state_dir: Path, stack: AsyncExitStack) -> None:
        address = stack.enter_context(control_address(state_dir))
        self._session = control_session(address)
        self._upstream = Upstream("the new poold", "localhost", 80, socket=address)
        stack.push_async_callback(self._session.close)
        stack.callback(self._upstream.close)

    def peer(self, role: Role | None) -> Peer:
        down = Code.WORKER_UNAVAILABLE if role is Role.WORKER else Code.MANAGER_UNAVAILABLE
        return RemotePeer(self._session, ["http://localhost"], role or "daemon", down, f"/{role}" if role else "")

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        return await relay_to_worker(self._upstream, instance, call, sink)


class _Switched(Exception):
    pass


class Switch:
    """Sends calls to this daemon's roles, holds them during a handover, and then sends them to the successor."""

    def __init__(self) -> None:
        self._successor: Successor | None = None
        self._open = asyncio.Event()
        self._open.set()
        self._calls: dict[CancelScope[_Switched], bool] = {}
        """The calls that this daemon is serving, each with whether it can be made again."""
        self._changes = ChangeSignal()

    def wrap(self, role: Role | None, peer: Peer) -> Peer:
        """`role` is None for the daemon's own operations."""
        return _SwitchedPeer(self, role, peer)

    async def hold(self) -> None:
        """Return once this daemon serves no call. Those that are idempotent are interrupted, and wait."""
        self._open.clear()
        for call, repeatable in self._calls.items():
            if repeatable:
                call.cancel(_Switched())
        await self._changes.until(lambda: not self._calls)

    def forward_to(self, successor: Successor) -> None:
        self._successor = successor
        self._open.set()

    async def call(
        self, role: Role | None, peer: Peer, operation: Operation[RequestT, ReplyT], request: RequestT
    ) -> ReplyT:
        if self._open.is_set() and self._successor is None:
            call: CancelScope[_Switched] = CancelScope()
            # The operations with no timeout wait for an instance to reach a state.
            self._calls[call] = operation.internal or operation.method == "GET" or operation.timeout_s is None
            try:
                with call:
                    return await peer.call(operation, request)
            except _Switched:
                pass
            finally:
                del self._calls[call]
                self._changes.announce()
        await self._open.wait()
        assert self._successor
        return await self._successor.peer(role).call(operation, request)


class _SwitchedPeer:
    def __init__(self, switch: Switch, role: Role | None, peer: Peer) -> None:
        self._switch = switch
        self._role = role
        self._peer = peer

    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return await self._switch.call(self._role, self._peer, operation, request)
