"""Keeps the cached prompts of different callers apart, as `cache_salt` does in vLLM.

llama-server ignores that field, and reuses whatever prompt it finds in a slot. So poold chooses the slot, and first
overwrites a prompt there that had another salt. A request that cannot name its slot, as on /v1/messages, waits until
only requests with its own salt run, and has all other prompts overwritten.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count, takewhile
from typing import Any

import msgspec
from attrs import define

from poold.domain.endpoints import CHAT, COMPLETIONS, INFILL, RESPONSES
from poold.domain.failures import EngineFailure
from poold.domain.inference import Call, UpstreamFailed
from poold.engines.control import Gate
from poold.engines.llamacpp.control import LlamaCppControl
from poold.engines.llamacpp.gate import NEED_NO_CACHE
from poold.util.tasks import ChangeSignal

_CAN_NAME_SLOT = (CHAT.path, COMPLETIONS.path, RESPONSES.path, INFILL.path)
_PIECE_BYTES = 256
_COMPARED_BYTES = 64 * 1024


class _Options(msgspec.Struct):
    cache_salt: Any = None
    n: Any = None
    n_cmpl: Any = None
    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()

    @property
    def takes_one_slot(self) -> bool:
        return self.n in (None, 1) and self.n_cmpl in (None, 1) and bytes(memoryview(self.prompt)[:1]) != b"["

    def pieces(self) -> list[int]:
        text = bytes(memoryview(self.messages or self.input or self.prompt)[:_COMPARED_BYTES])
        return [hash(text[at : at + _PIECE_BYTES]) for at in range(0, len(text), _PIECE_BYTES)]


@define(eq=False)
class _Slot:
    id: int
    salt: str | None = None
    """That of the prompt in it. None if it is not known."""
    pieces: list[int] | None = None
    used: int = 0
    is_busy: bool = False

    def fit_for(self, salt: str, pieces: list[int]) -> tuple[int, int]:
        """As the server itself chooses: a slot that has much of the prompt, or else the one longest unused."""
        pairs = zip(self.pieces or (), pieces, strict=False) if self.salt == salt else ()
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        is_similar = self.salt == salt and shared >= len(pieces) // 10 + (len(pieces) > 1)
        return shared + 1 if is_similar else 0, -self.used


class SlotGate:
    def __init__(self, control: LlamaCppControl, inner: Gate) -> None:
        self._control = control
        self._inner = inner
        self._slots: list[_Slot] = []
        """Empty until a request has had a salt."""
        self._running: list[tuple[str, _Slot | None]] = []
        self._uses = count(1)
        self._turnstile = asyncio.Lock()
        self._changed = ChangeSignal()

    @asynccontextmanager
    async def admit(self, call: Call) -> AsyncIterator[None]:
        async with self._inner.admit(call):
            is_salted = self._slots or b'"cache_salt"' in await call.options()
            if not is_salted or not call.body or call.endpoint.path in NEED_NO_CACHE:
                yield
                return
            options = _Options()
            with suppress(ValueError, RecursionError):
                options = msgspec.json.decode(await call.options(), type=_Options)
            salt = str(options.cache_salt or "")
            async with self._turnstile:
                try:
                    slot = await self._take(call, options, salt)
                except EngineFailure as failure:
                    raise UpstreamFailed(f"A slot of llama-server cannot be cleared. {failure.message}") from None
                self._running.append((salt, slot))
            try:
                yield
            finally:
                self._running.remove((salt, slot))
                if slot:
                    slot.is_busy = False
                self._changed.announce()

    async def _take(self, call: Call, options: _Options, salt: str) -> _Slot | None:
        """Returns None if the server is left to choose."""
        self._slots = self._slots or list(map(_Slot, range((await self._control.properties()).slots)))
        can_name = call.endpoint.path in _CAN_NAME_SLOT and options.takes_one_slot
        while len(self._running) >= len(self._slots) or any(
            other != salt and not (slot and can_name) for other, slot in self._running
        ):
            call.make_way()
            await self._changed.next()
        free = [slot for slot in self._slots if not slot.is_busy]
        if not (can_name and all(slot for _, slot in self._running)):
            for slot in free:
                await self._make_own(slot, salt)
            return None
        pieces = options.pieces()
        await self._make_own(slot := max(free, key=lambda each: each.fit_for(salt, pieces)), salt)
        # Of two members with one name, the server reads the last.
        call.body = b'%b,"id_slot":%d}' % (call.body[: call.body.rindex(b"}")], slot.id)
        slot.pieces, slot.used, slot.is_busy = pieces, next(self._uses), True
        return slot

    async def _make_own(self, slot: _Slot, salt: str) -> None:
        if slot.salt != salt:
            slot.salt = slot.pieces = None
            await self._control.overwrite(slot.id)
            slot.salt = salt
