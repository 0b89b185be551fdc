"""Passes a stream's events on, and reads its token counts on the way."""

import time
from collections.abc import Callable

from poold.net import sse
from poold.router.streams.resume import Splice
from poold.router.streams.transcript import Transcript
from poold.router.usage import usage_in


class StreamFilter:
    """An event with an ordinary token is not parsed."""

    # These defaults are class attributes, so that a request pays only for those that it changes.
    on_first_write: Callable[[], None] | None = None
    first_byte_at: float | None = None
    usage: tuple[int, int] | None = None
    hides_usage = False
    """poold asked the engine for the usage event, and the client did not."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        # Every token reads these, which is faster if the class has no attribute of the same name.
        self.writes = self.events = 0
        self.transcript: Transcript | None = None
        self.splice: Splice | None = None
        self._held = b""
        self._write = write

    def write(self, events: bytes) -> None:
        if self.splice or self._held or events.find(b'"usage"') >= 0 or events.find(b'"finish_reason":"') >= 0:
            events = b"".join(map(self._examine, sse.split(events)))
            if not events:
                return
        self._pass_on(events)

    def write_token(self, event: bytes) -> None:
        """Takes one event that is known to hold no usage and no finish, after an earlier `write`."""
        if self.splice or self._held:
            return self.write(event)
        self.writes += 1
        self.events += 1
        if self.transcript:
            self.transcript.add(event)
        return self._write(event)

    def flush(self) -> None:
        """Send the event that was held back for a usage event, since the attempt has ended without one."""
        held, self._held = self._held, b""
        if held:
            self._pass_on(held)

    def _pass_on(self, events: bytes) -> None:
        if not self.writes:
            self.first_byte_at = time.monotonic()
            if self.on_first_write:
                self.on_first_write()
        self.writes += 1
        self.events += events.count(b"\n\n")
        if self.transcript:
            self.transcript.add(events)
        self._write(events)

    def _examine(self, event: bytes) -> bytes:
        if self.splice and not (event := self.splice.rewrite(event)):
            return b""
        counted = usage_in(event, self.usage)
        self.usage = counted or self.usage
        if not self.hides_usage:
            return event
        held, self._held = self._held, b""
        if counted and not (chunk := sse.payload(event)).get("choices"):
            # vLLM puts its fingerprint on the last event. With the usage event hidden, that is the held one.
            signature = chunk.get("system_fingerprint")
            return sse.event_of(sse.payload(held) | {"system_fingerprint": signature}) if held and signature else held
        if b'"finish_reason":"' in event:
            self._held = event
            return held
        return held + event
