"""What keeps one key's many batches from crowding out the others': turns at reading, and a bound on events."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from poold.domain.events import EventKind
from poold.telemetry.events import EventFeed
from poold.wire.batches import Caller, StoredBatch

log = logging.getLogger(__name__)

_EVENTS_IN_AN_HOUR = 50


class ReadingTurns:
    """One whole file is read at a time, which bounds the memory. Each key has only one place in the queue."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._places: WeakValueDictionary[Caller, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def of(self, owner: Caller) -> AsyncIterator[None]:
        async with self._places.setdefault(owner, asyncio.Lock()), self._turn:
            yield


class BatchEvents:
    def __init__(self, feed: EventFeed) -> None:
        self._feed = feed
        self._hour = 0
        self._counts: Counter[Caller] = Counter()

    def emit(self, kind: EventKind, batch: StoredBatch, what: str) -> None:
        if (hour := int(time.monotonic() // 3600)) != self._hour:
            self._hour, self._counts = hour, Counter()
        self._counts[batch.owner] += 1
        message, left = f"{batch.view.id} of {batch.owner.key} {what}", _EVENTS_IN_AN_HOUR - self._counts[batch.owner]
        if left < 0:
            log.info("%s", message)
        else:
            last = "" if left else " (for up to an hour, this key's further batches are only logged)"
            self._feed.emit(kind, message + last, model=batch.view.model)
