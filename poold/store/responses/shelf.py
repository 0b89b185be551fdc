"""Serves a folder of responses. Each host writes new ones only to its own file there, so hosts can share the folder."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from poold.config.schema import Config
from poold.domain.errors import Code, PoolError, invalid
from poold.store.responses.file import ResponseFile
from poold.util.tasks import Tasks, set_within
from poold.util.threads import OneAtATime
from poold.util.units import DAY_S
from poold.util.warn_once import WarnOnce
from poold.wire import operations as ops
from poold.wire import responses as r
from poold.wire.messages import Done

log = logging.getLogger(__name__)
T = TypeVar("T")
AskedT = TypeVar("AskedT", bound=r.OwnedResponse)

_EXPIRE_EVERY_S = 5
_TIMEOUT_S = 5


class ResponseShelf:
    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._given_dir = config().responses.dir
        self._folder = Path(self._given_dir or config().state_dir / "responses")
        self._own = r.tag_of(config().node.id)
        self._files: dict[str, ResponseFile] = {}
        self._news: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._calls = OneAtATime(_TIMEOUT_S)
        self._tasks = Tasks()
        self._trouble = WarnOnce(log, "Responses are stored again.")

    def serve(self, service: ops.Service) -> None:
        service.on(ops.ADD_RESPONSE, self._add)
        service.on(ops.EXTEND_RESPONSE, self._extend)
        service.on(ops.READ_RESPONSE, partial(self._where_held, ResponseFile.response))
        service.on(ops.READ_CONVERSATION, partial(self._where_held, ResponseFile.conversation))
        service.on(ops.READ_INPUT_ITEMS, partial(self._where_held, ResponseFile.input_items))
        service.on(ops.READ_RESPONSE_EVENTS, self._events)
        service.on(ops.READ_ITEMS, self._items)
        service.on(ops.STOP_RESPONSE, partial(self._change, ResponseFile.cancel))
        service.on(ops.DROP_RESPONSE, self._delete)
        self._tasks.every(_EXPIRE_EVERY_S, self.expire)

    async def close(self) -> None:
        def close_files() -> None:
            while self._files:
                self._files.popitem()[1].close()

        await self._tasks.close()
        with suppress(PoolError):
            await self._in_turn(close_files)

    async def expire(self) -> None:
        with suppress(PoolError):
            while await self._in_turn(self._expire):
                pass

    async def _add(self, new: r.NewResponse) -> Done:
        if not self._config().responses.keep_days:
            raise invalid(f"{self._config().node.id} stores no responses: keep_days is 0.")
        await self._in_turn(lambda: self._file(self._own).add(new, self._limit_bytes))
        self._trouble.clear()
        return Done()

    async def _extend(self, state: r.ResponseState) -> Done:
        await self._change(lambda file, _: file.extend(state, self._limit_bytes), state)
        return Done()

    async def _delete(self, asked: r.OwnedResponse) -> Done:
        await self._change(ResponseFile.delete, asked)
        return Done()

    async def _events(self, query: r.ResponseEventQuery) -> r.ResponseEvents:
        news = self._news.setdefault(query.id, asyncio.Event())
        found = await self._where_held(ResponseFile.events, query)
        if found.events or found.response or not await set_within(news, query.wait_s):
            return found
        return await self._where_held(ResponseFile.events, query)

    async def _items(self, asked: r.ItemReferences) -> r.StoredItems:
        """A reference names no host, so a file that is searched may be any."""

        def search() -> r.StoredItems:
            return r.StoredItems(tuple(item for tag in self._tags() for item in self._file(tag).items(asked).items))

        return await self._in_turn(search)

    async def _change(self, change: Callable[[ResponseFile, AskedT], T], asked: AskedT) -> T:
        changed = await self._where_held(change, asked)
        if news := self._news.pop(asked.id, None):
            news.set()
        return changed

    def _where_held(self, use: Callable[[ResponseFile, AskedT], T], asked: AskedT) -> Awaitable[T]:
        """In this host's file, or else in that of the host which the id names."""

        def search() -> T:
            for tag in dict.fromkeys((self._own, r.tag_in(asked.id))):
                try:
                    if tag in self._files or (tag.isalnum() and self._path(tag).exists()):
                        return use(self._file(tag), asked)
                except PoolError as error:
                    if error.code is not Code.NOT_FOUND:
                        raise
            raise r.no_such_response(asked.id)

        return self._in_turn(search)

    def _expire(self) -> bool:
        """Another host's file is left to that host, unless nothing has been written to it for `keep_days`."""
        keeps = self._config().responses.keep_days
        tags = [
            tag
            for tag in self._tags()
            if tag == self._own or not self._given_dir or (keeps and self._path(tag).stat().st_mtime < self._oldest)
        ]
        return any(self._file(tag).expire() for tag in tags)

    @property
    def _oldest(self) -> float:
        return time.time() - self._config().responses.keep_days * DAY_S

    @property
    def _limit_bytes(self) -> float:
        return self._config().responses.max_total_gb * 1e9

    def _path(self, tag: str) -> Path:
        return self._folder / f"{tag}.db"

    def _tags(self) -> list[str]:
        return [path.stem for path in self._folder.glob("????????.db")]

    def _file(self, tag: str) -> ResponseFile:
        if tag not in self._files:
            self._files[tag] = ResponseFile(self._path(tag), may_be_shared=bool(self._given_dir))
        self._files[tag].oldest = self._oldest
        return self._files[tag]

    async def _in_turn(self, work: Callable[[], T]) -> T:
        try:
            return await self._calls.run(work)
        except (OSError, sqlite3.Error) as error:
            cause = str(error) or "the disk does not answer"
            self._trouble.warn(f"The stored responses in {self._folder} cannot be used: {cause}.")
            message = f"The responses on {self._config().node.id} cannot be used: {cause}."
            raise PoolError(Code.WORKER_UNAVAILABLE, message) from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise invalid(f"A response or a query is malformed: {error}.") from None
