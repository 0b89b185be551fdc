"""Finds the worker that holds a response.

An id names its holder. Other workers are asked only if that one does not have it: they may share its folder, or have
stood in for it.
"""

import asyncio
import hashlib
import re
import secrets
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from typing import TypeVar

from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.net.client.peers import ConnectionRefused
from poold.router.dispatch.backends import Backends
from poold.util.tasks import cancel
from poold.wire import operations as ops
from poold.wire import responses as r
from poold.wire.operations import Operation, ReplyT, RequestT

AskedT = TypeVar("AskedT", bound=r.OwnedResponse)

_ID = re.compile(rf"({r.ID_PREFIX}[0-9a-f]{{40}})([0-9a-f]{{8}})")
_RETRY_S = 0.25
_STAND_INS = 2


def new_response_id(owner: str, holder: str) -> str:
    stem = r.ID_PREFIX + r.tag_of(holder) + secrets.token_hex(16)
    return stem + _checksum(owner, stem)


def _checksum(owner: str, stem: str) -> str:
    """It lets a router refuse a mistyped id, or another key's, with no call. The holder checks the owner itself."""
    return hashlib.sha256(f"{stem} {owner}".encode()).hexdigest()[:8]


class Holders:
    def __init__(self, backends: Backends, patience_s: Callable[[], float]) -> None:
        """`patience_s` is how long a worker may take to answer, or to come back from a restart."""
        self._backends = backends
        self._patience_s = patience_s

    async def call(self, worker_id: str, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return await self._backends.service_of(worker_id).call(operation, request)

    async def find(self, operation: Operation[AskedT, ReplyT], asked: AskedT) -> tuple[str, ReplyT]:
        """The worker that has the response, and its reply."""
        parts = _ID.fullmatch(asked.id)
        if not parts or parts[2] != _checksum(asked.owner, parts[1]):
            raise r.no_such_response(asked.id)
        now = asyncio.get_running_loop().time
        deadline = now() + self._patience_s()
        while True:
            workers, failure = self._backends.worker_ids(), None
            named = next((each for each in workers if r.tag_of(each) == r.tag_in(asked.id)), None)
            if named:
                try:
                    return named, await self.call(named, operation, asked)
                except PoolError as error:
                    failure = _unless_refused(error)
            async with aclosing(self._replies([each for each in workers if each != named], operation, asked)) as found:
                async for reply in found:
                    return reply
            if failure and failure.code is Code.NOT_FOUND:
                raise r.no_such_response(asked.id)
            if not failure or now() >= deadline:
                raise _gone(asked.id, named, failure)
            await asyncio.sleep(_RETRY_S)

    async def items(self, owner: str, ids: Collection[str]) -> dict[str, bytes]:
        """An item's id names no host, so all may have to be asked. In a shared folder, the first finds everything."""
        asked, workers = r.ItemReferences(owner=owner, ids=tuple(ids)), self._backends.worker_ids()
        found, silent = dict[str, bytes](), set(workers)
        for some in (workers[:1], workers[1:]):
            async with aclosing(self._replies(some, ops.READ_ITEMS, asked)) as replies:
                async for worker_id, reply in replies:
                    found |= {each.id: each.data for each in reply.items}
                    silent.remove(worker_id)
                    if len(found) == len(ids):
                        return found
        missing = f"There is no item {shown(next(each for each in ids if each not in found))}"
        if silent:
            message = f"{missing} on the hosts that answer. It may be on {', '.join(sorted(silent))}."
            raise PoolError(Code.WORKER_UNAVAILABLE, message, param="input")
        why = "Its response has expired, been deleted or gone with its host, or was not stored."
        raise PoolError(Code.NOT_FOUND, f"{missing}. {why} Send the item itself.", param="input")

    async def add(
        self, holder: str, new: r.NewResponse, whole: Callable[[r.NewResponse], r.NewResponse], server: str | None
    ) -> str:
        """Returns the worker that has stored it. One that lacks the parent gets the turn `whole`, with its history.

        The worker that has served the turn is the first to stand in for its holder.
        """
        now = asyncio.get_running_loop().time
        deadline = now() + self._patience_s()
        while True:
            try:
                await self.call(holder, ops.ADD_RESPONSE, new)
                return holder
            except PoolError as error:
                failure = _unless_refused(error)
            others = sorted(set(self._backends.worker_ids()) - {holder}, key=lambda each: each != server)
            # A worker that is too old to store responses also answers NOT_FOUND.
            again = [holder] if failure.code is Code.NOT_FOUND else []
            for worker_id in again + others[:_STAND_INS]:
                with suppress(PoolError):
                    await self.call(worker_id, ops.ADD_RESPONSE, whole(new))
                    return worker_id
            # A worker that restarts finishes its requests, but takes no calls.
            if not isinstance(failure, ConnectionRefused) or now() >= deadline:
                raise failure
            await asyncio.sleep(_RETRY_S)

    async def _replies(
        self, workers: Collection[str], operation: Operation[RequestT, ReplyT], request: RequestT
    ) -> AsyncGenerator[tuple[str, ReplyT], None]:
        """As they come. A worker that does not answer, or has no such thing, is left out."""

        async def ask(worker_id: str) -> tuple[str, ReplyT]:
            return worker_id, await self.call(worker_id, operation, request)

        calls = [asyncio.create_task(ask(each)) for each in workers]
        try:
            with suppress(TimeoutError):
                for call in asyncio.as_completed(calls, timeout=self._patience_s()):
                    try:
                        yield await call
                    except PoolError as error:
                        _unless_refused(error)
        finally:
            await cancel(*calls)


def _unless_refused(error: PoolError) -> PoolError:
    """Raises an error that no other worker can mend."""
    if error.code not in (Code.NOT_FOUND, Code.WORKER_UNAVAILABLE):
        raise error
    return error


def _gone(response_id: str, named: str | None, failure: PoolError | None) -> PoolError:
    holder = f"The only host that holds the response {response_id}"
    cause = f"{holder} is {named}, which is out of reach. {failure.message}" if failure else f"{holder} is gone."
    error = PoolError(Code.WORKER_UNAVAILABLE, f"{cause} Wait for that host, or send the whole input.")
    error.final = failure is None
    return error
