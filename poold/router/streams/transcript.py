"""Keeps the text of a stream, so that the stream can be resumed if it breaks."""

from typing import Any

import msgspec

from poold.domain.budget import Budget
from poold.net import sse

_BATCH_BYTES = 8 * 1024
_LARGEST_BATCH_BYTES = 512 * 1024
_OBJECT_BYTES = 48


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice]


_decode_chunks = msgspec.json.Decoder(list[_Chunk]).decode


class Transcript:
    """The text that a chat or completions stream has sent. Events are stored unparsed, and are parsed in batches."""

    def __init__(self, budget: Budget) -> None:
        self.intact = True
        """False once the stream has held more than plain text, or has outgrown the budget."""
        self.first: dict[str, Any] = {}
        self.finished = False
        self.counted = False
        """Whether its usage has been sent, in an event without choices."""
        self._budget = budget
        self._reserved = 0
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._texts: list[str] = []
        self._batch = _BATCH_BYTES
        self._reserve(_BATCH_BYTES)

    def add(self, events: bytes) -> None:
        if self.intact:
            self._unread.append(events)
            self._unread_bytes += len(events) + _OBJECT_BYTES
            if self._unread_bytes >= self._batch:
                self._make_room()

    def text(self) -> str | None:
        if self.intact:
            self._read()
        return "".join(self._texts) if self.intact else None

    def close(self) -> None:
        self._budget.left += self._reserved
        self.intact, self._reserved = False, 0
        self._unread.clear()
        self._texts.clear()

    def _make_room(self) -> None:
        """Parse the batch, or enlarge it while memory is plentiful, so that most streams end without being parsed."""
        budget, batch = self._budget, self._batch
        if (
            batch < _LARGEST_BATCH_BYTES
            and budget.left - batch > budget.limit * 3 // 4
            and self._unread_bytes < 2 * batch
        ):
            self._batch *= 2
            self._reserve(batch)
        else:
            self._batch = _BATCH_BYTES
            self._reserve(_BATCH_BYTES - batch)
            self._read()

    def _read(self) -> None:
        events = b"".join(self._unread).removesuffix(sse.DONE)
        self._unread.clear()
        self._unread_bytes = 0
        if not events:
            return None
        self.first = self.first or sse.payload(next(sse.split(events)))
        try:
            chunks = _decode_chunks(b"[%b]" % events.removeprefix(b"data:").replace(b"\n\ndata:", b","))
        except ValueError:
            return self.close()
        pieces = []
        for chunk in chunks:
            self.counted = self.finished and not chunk.choices
            for choice in chunk.choices:
                delta = choice.delta
                if delta and (delta.reasoning or delta.reasoning_content or delta.tool_calls):
                    return self.close()
                pieces.append((delta.content if delta else choice.text) or "")
                self.finished |= choice.finish_reason is not None
        self._texts.append("".join(pieces))
        return self._reserve(self._texts[-1].__sizeof__())

    def _reserve(self, size: int) -> None:
        if size > self._budget.left:
            self.close()
        else:
            self._budget.left -= size
            self._reserved += size
