"""The way to one running engine, for clients' requests and for poold's own calls."""

import asyncio
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import aiohttp

from poold.domain.endpoints import CHAT
from poold.domain.errors import invalid
from poold.domain.inference import Answer, Call, NotDelivered, Sink
from poold.engines.base import Engine
from poold.engines.control import Control, Probe
from poold.net.address import Address
from poold.net.client.relay import relay
from poold.net.client.upstream import Upstream
from poold.worker.drivers.adapters import AdapterSwitch
from poold.worker.drivers.context import DriverContext
from poold.worker.drivers.sockets import open_socket
from poold.worker.instance.record import InstanceRecord
from poold.worker.serving.token_rate import TokenRate

# An engine aborts a request a moment after its connection closes, and can crash if it sleeps before that.
_ABORT_TAKES_S = 0.25


class EngineConnection:
    """Each start of an engine gets a new one."""

    def __init__(self, record: InstanceRecord, context: DriverContext, engine: Engine, address: Address) -> None:
        given = record.assignment
        self.address = address
        self.has_ended = False
        """The engine is gone. A request that has waited here must not reach the next one."""
        self.upstream = Upstream(
            f"the engine of {given.spec.alias!r}", address.host, address.port, socket=address.socket
        )
        self.upstream.is_peer = not engine.is_foreign
        self.adapters = AdapterSwitch(record)
        self.rate = TokenRate(self._tokens_generated)
        self._record = record
        self._config = context.config
        self._engine = engine
        self._prefix = engine.path_prefix(address.key).encode()
        self._url = address.url + self._prefix.decode()
        self._key_header = "".join(f"{name}: {value}\r\n" for name, value in address.headers.items()).encode()
        self._session = context.sessions.to(address)
        self._gate = engine.gate(given.spec, given.facts, given.allocation, self.control())
        self._aborted_at = 0.0

    def control(self) -> Control:
        return self._engine.control(self._record.assignment.spec, self._url, self._session)

    def relay(self, call: Call, sink: Sink) -> Awaitable[Answer]:
        if call.endpoint.upgrades:
            alias, timeout_s = self._record.assignment.spec.alias, self._config().worker.hang_timeout_s
            return open_socket(alias, self._session, self._url, call, sink, timeout_s)
        return self._in_its_turn(call, sink) if self._gate or self._record.adapters.rank else self._send(call, sink)

    async def _in_its_turn(self, call: Call, sink: Sink) -> Answer:
        async with self._gate.admit(call) if self._gate else nullcontext():
            if self.has_ended or not self._record.adapters.rank:
                return await self._send(call, sink)
            with self.adapters.running(await self.adapters.admit(call)):
                return await self._send(call, sink)

    async def warm_up(self) -> Probe | None:
        async with self._gate.admit(Call(CHAT, b"", b"")) if self._gate else nullcontext():
            with self.noting_abort():
                return await self.control().warm_up()

    async def metrics_page(self) -> str | None:
        if self._engine.is_foreign or self._session.closed:
            return None
        with suppress(aiohttp.ClientError):
            async with self._session.get(f"{self._url}/metrics") as reply:
                return await reply.text(errors="replace") if reply.status == 200 else None
        return None

    def note_abort(self) -> None:
        self._aborted_at = time.monotonic()

    @contextmanager
    def noting_abort(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            self.note_abort()
            raise

    async def let_aborts_finish(self) -> None:
        if (left_s := self._aborted_at + _ABORT_TAKES_S - time.monotonic()) > 0:
            await asyncio.sleep(left_s)

    async def _send(self, call: Call, sink: Sink) -> Answer:
        record, rate = self._record, self.rate
        await self._engine.check_call(call, record.assignment.spec, record.assignment.facts, record.failures.remedies)
        if self.has_ended:
            raise NotDelivered("The engine has exited.")
        call.trusts_end = self._engine.is_foreign
        closes = self._engine.closes_after_streams and call.endpoint.generates
        headers = self._key_header + b"Connection: close\r\n" if closes else self._key_header
        line = b"%b %b%b" % (call.line.method.encode(), self._prefix, call.line.target.encode()) if call.line else b""
        rate.begin(metered=call.metered)
        try:
            answer = await relay(self.upstream, call, sink, self._prefix, headers, line)
        except asyncio.CancelledError:
            self.note_abort()
            raise
        finally:
            rate.end()
        if answer.status != 200 and not call.line and self._engine.lacks_route(answer):
            alias, tasks = record.assignment.spec.alias, ", ".join(record.profile.capabilities) or "other tasks"
            raise invalid(f"{alias!r} does not serve {call.endpoint.path}. It is for {tasks}.", "model")
        return answer

    async def _tokens_generated(self) -> float | None:
        return None if self.has_ended else await self.control().tokens_generated()
