"""A WebSocket to an engine, which holds a slot only while messages pass."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import WSCloseCode

from poold.domain.errors import Code, PoolError
from poold.domain.inference import SOCKET_GRACE_S, Call, Message, MessageSocket, Sink, SinkWrapper, SocketClosed
from poold.util.cancel_scope import CancelScope
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.serving.lease import Lease

_CHECK_EVERY_S = 0.25

Acquire = Callable[[Lease], Awaitable[None]]


class LeasingSink(SinkWrapper):
    def __init__(self, inner: Sink, instance: Instance, call: Call, acquire: Acquire) -> None:
        super().__init__(inner)
        self._terms = instance, call, acquire

    def upgraded(self, socket: MessageSocket) -> None:
        self._inner.upgraded(LeasedSocket(socket, *self._terms))


class LeasedSocket:
    """A silent session lets its model sleep, and its next message wakes it.

    One that stays in use while its model has to yield is closed, since a sleep would drop its work unnoticed.
    """

    def __init__(self, inner: MessageSocket, instance: Instance, call: Call, acquire: Acquire) -> None:
        self.protocol = inner.protocol
        self._inner = inner
        self._instance = instance
        self._key, self._priority = call.key, call.priority
        self._acquire = acquire
        self._loop = asyncio.get_running_loop()
        self._reading: CancelScope[PoolError] = CancelScope()
        self._lease: Lease | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._used_at = self._unwanted_since = self._loop.time()
        # It takes over from the handshake, whose own lease is about to end.
        self._hold(instance.slots.acquire_inherited())

    async def send(self, message: Message) -> None:
        if self._reading.error:
            raise self._reading.error
        if self._lease is None:
            await self._acquire(lease := self._new_lease())
            self._hold(lease)
        self._used_at = self._loop.time()
        await self._inner.send(message)

    async def receive(self) -> Message:
        try:
            with self._reading:
                message = await self._inner.receive()
        except SocketClosed:
            if self._lease is None and self._instance.phase is not Phase.ACTIVE:
                raise SocketClosed(WSCloseCode.TRY_AGAIN_LATER, "The model was unloaded. Connect again.") from None
            raise
        self._used_at = self._loop.time()
        if self._lease is None and self._instance.slots.try_acquire(lease := self._new_lease()):
            self._hold(lease)
        return message

    async def close(self, ending: SocketClosed) -> None:
        try:
            await self._inner.close(ending)
        finally:
            self._release()

    def _new_lease(self) -> Lease:
        return self._instance.slots.new_lease(self._key, self._priority)

    def _hold(self, lease: Lease) -> None:
        self._release()
        self._lease, self._unwanted_since = lease, self._loop.time()
        self._instance.stats.mark_busy(lease.since)
        self._timer = self._loop.call_later(_CHECK_EVERY_S, self._check)

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        if lease := self._lease:
            self._lease = None
            self._instance.mark_used()
            lease.release()

    def _check(self) -> None:
        instance, now = self._instance, self._loop.time()
        if not instance.is_winding_down:
            self._unwanted_since = now
        if now >= self._used_at + SOCKET_GRACE_S:
            self._release()
            return
        # The planner may pause an engine whatever slots are held.
        is_asleep = instance.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP)
        if is_asleep or now > self._unwanted_since + SOCKET_GRACE_S:
            message = f"{instance.spec.alias!r} has to give up its GPU. Connect again."
            self._reading.cancel(PoolError(Code.MODEL_NOT_READY, message))
        self._timer = self._loop.call_later(_CHECK_EVERY_S, self._check)
