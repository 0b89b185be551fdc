"""The feed of recent events."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

from attrs import evolve

from poold.domain.events import TROUBLE, EventKind, PoolEvent
from poold.telemetry.logs import with_fields

log = logging.getLogger("poold.events")

_KEPT = 2000


class EventFeed:
    def __init__(self, worker_id: str | None = None) -> None:
        self.listeners: list[Callable[[PoolEvent], None]] = []
        self._worker_id = worker_id
        self._events: deque[PoolEvent] = deque(maxlen=_KEPT)
        # Starting from the clock keeps the numbers rising over a restart.
        self._number = int(time.time() * 1000)

    def emit(
        self,
        kind: EventKind,
        message: str,
        *,
        model: str | None = None,
        worker_id: str | None = None,
        level: int | None = None,
        duration_s: float | None = None,
    ) -> None:
        fields = with_fields(event=kind.value, model=model, worker=worker_id or self._worker_id)
        log.log(logging.WARNING if kind in TROUBLE else logging.INFO, "%s", message, extra=fields)
        self.add(
            PoolEvent(
                time=time.time(),
                kind=kind.value,
                message=message,
                model=model,
                worker_id=worker_id or self._worker_id,
                level=None if level is None else int(level),
                duration_s=duration_s,
            )
        )

    def restore(self, events: Sequence[PoolEvent]) -> None:
        """Take an earlier daemon's events, before any new one. The listeners have had them already."""
        self._events.extend(events)
        self._number = max(self._number, events[-1].number if events else 0)

    def add(self, event: PoolEvent) -> None:
        self._number += 1
        event = evolve(event, number=self._number)
        self._events.append(event)
        for listener in self.listeners:
            listener(event)

    def after(self, number: int, limit: int = _KEPT) -> tuple[PoolEvent, ...]:
        """The newest `limit` events after `number`, oldest first."""
        found: list[PoolEvent] = []
        for event in reversed(self._events):
            if event.number <= number or len(found) == limit:
                break
            found.append(event)
        return tuple(reversed(found))
