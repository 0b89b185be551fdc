"""The earlier daemons of this state folder that are still draining, as the present one sees them."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

from attrs import evolve

from poold.daemon.control import SOCKET_FILE, control_address, control_session
from poold.domain.errors import Code, PoolError
from poold.net.client.peers import ConnectionRefused, RemotePeer
from poold.util.tasks import ChangeSignal, first_of, restart_on_error, set_within, within
from poold.wire import operations as ops
from poold.wire.messages import Nothing
from poold.wire.operations import Operation, ReplyT
from poold.wire.protocol import PROTOCOL
from poold.wire.routes import RouteQuery

_PATTERN = "draining-*.sock"
# This is also the time that an engine gets to abort a request, before that request's lease ends here.
_POLL_S = 0.25
_ENDING_S = 3


def announce_draining(state_dir: Path) -> Path:
    """Give the control socket a second name, under which later daemons find it. Raises `OSError`."""
    path = state_dir / _PATTERN.replace("*", secrets.token_hex(4))
    path.hardlink_to(state_dir / SOCKET_FILE)
    return path


class Predecessors:
    def __init__(self, state_dir: Path, on_leases: Callable[[Mapping[str, int]], None]) -> None:
        """`on_leases` is given the number of their requests for each instance."""
        self._state_dir = state_dir
        self._on_leases = on_leases
        self._leases: dict[Path, Mapping[str, int]] = {}
        self._changes = ChangeSignal()

    async def find(self) -> None:
        self._leases = {path: {} for path in await asyncio.to_thread(lambda: list(self._state_dir.glob(_PATTERN)))}
        await self._poll()
        self._publish()

    @restart_on_error
    async def follow(self) -> None:
        while self._leases:
            await self._poll()
            await asyncio.sleep(_POLL_S)
            self._publish()

    async def drain(self, timeout_s: float, hurry: asyncio.Event) -> None:
        """For a stop: wait for their requests, and then have them end the rest with an error."""
        await first_of(self._all_gone(), set_within(hurry, timeout_s))
        await asyncio.gather(*(self._call(path, ops.STOP_DRAINING) for path in self._leases))
        with suppress(TimeoutError):
            await within(self._all_gone(), _ENDING_S)

    async def _all_gone(self) -> bool:
        await self._changes.until(lambda: not self._leases)
        return True

    async def _poll(self) -> None:
        async def poll(path: Path) -> None:
            # A daemon that does not answer may only be busy, so its leases stay.
            if held := await self._call(path, ops.HELD_LEASES):
                self._leases[path] = held.by_instance

        await asyncio.gather(*map(poll, self._leases))

    def _publish(self) -> None:
        self._on_leases(sum(map(Counter, self._leases.values()), Counter[str]()))
        self._changes.announce()

    async def _call(self, path: Path, operation: Operation[Nothing, ReplyT]) -> ReplyT | None:
        try:
            with control_address(self._state_dir, path.name) as address:
                async with control_session(address) as session:
                    daemon = RemotePeer(session, ["http://localhost"], "daemon", Code.WORKER_UNAVAILABLE)
                    return await daemon.call(operation, Nothing())
        except PoolError as error:
            if isinstance(error, ConnectionRefused) or not await asyncio.to_thread(path.exists):
                self._leases.pop(path, None)
                await asyncio.to_thread(path.unlink, missing_ok=True)
            return None


class ForPredecessors:
    """The manager as draining daemons reach it. They only finish their requests, so their age holds up no change."""

    def __init__(self, manager: ops.Peer) -> None:
        self._manager = manager

    async def call(self, operation: ops.Operation[ops.RequestT, ops.ReplyT], request: ops.RequestT) -> ops.ReplyT:
        if isinstance(request, RouteQuery):
            request = cast(ops.RequestT, evolve(request, protocol=PROTOCOL))
        return await self._manager.call(operation, request)
