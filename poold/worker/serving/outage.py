"""Whether a remote service is failing. A probe may cost money, so this is judged from the clients' own calls."""

import math
import time
from collections.abc import Callable

from poold.domain.events import EventKind
from poold.domain.failures import ServiceFailed
from poold.telemetry.events import EventFeed

_FAILURES_IN_A_ROW = 3
# A service that fails now and then must not fill the event feed.
_TOLD_AGAIN_AFTER_S = 60


class Outage:
    def __init__(self, alias: str, events: EventFeed, changed: Callable[[], None]) -> None:
        self.failures = 0
        self.cause: str | None = None
        self._alias = alias
        self._events = events
        self._changed = changed
        self._last_told = "", -math.inf
        self._is_told = False

    def failed(self, error: ServiceFailed) -> None:
        self.failures += 1
        if self.cause or not (error.is_down or self.failures >= _FAILURES_IN_A_ROW):
            return
        self.cause, kind, now = error.message, error.message if error.is_down else "", time.monotonic()
        self._is_told = kind != self._last_told[0] or now > self._last_told[1] + _TOLD_AGAIN_AFTER_S
        if self._is_told:
            self._last_told = kind, now
            self._events.emit(EventKind.SERVICE_FAILING, error.message, model=self._alias)
        self._changed()

    def answered(self) -> None:
        was_failing, self.failures, self.cause = self.cause, 0, None
        if was_failing:
            if self._is_told:
                message = f"The remote service of {self._alias!r} answers again."
                self._events.emit(EventKind.SERVICE_RECOVERED, message, model=self._alias)
            self._changed()
