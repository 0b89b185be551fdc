"""Remembers which instance has seen which beginnings of prompts, and so has them in its prefix cache.

It needs no tokenizer: equal bytes make equal tokens. A prompt is marked at lengths that grow by a fifth, so
that even a huge one leaves few marks, and each mark covers all that came before it.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from zlib import crc32

from poold.domain.routes import Target
from poold.router.peek import Fields

_FIRST_MARK = 64
_MARKS_IN_ALL = 400_000
_MARKS_FOR_ONE = 50_000
# A match is weak when it covers less than half of the prompt, which is this many marks short of all.
_WEAK_BELOW = 4
_RECENT_REQUESTS = 400


def marks_of(model: str, fields: Fields) -> list[int]:
    parts = [
        part for part in (fields.system, fields.instructions, fields.messages, fields.prompt, fields.input) if part
    ]
    prompt = memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
    marks, mark, start, end = [], crc32(model.encode()), 0, _FIRST_MARK
    while end < len(prompt):
        mark = crc32(prompt[start:end], mark)
        marks.append(mark)
        start, end = end, end + max(end // 5, _FIRST_MARK)
    return marks


class _Memory:
    """Two generations, of which the older is dropped whole: nearly as good as an LRU, and far cheaper."""

    __slots__ = ("older", "recent", "requests")

    def __init__(self) -> None:
        self.recent: set[int] = set()
        self.older: set[int] = set()
        self.requests = 0.0

    def depth(self, marks: Sequence[int]) -> int:
        return max(len(self.recent.intersection(marks)), len(self.older.intersection(marks)))


class Affinity:
    def __init__(self) -> None:
        self._memories: dict[str, dict[str, _Memory]] = {}
        self._count = 0
        self._generation_size = _MARKS_FOR_ONE // 2

    def choose(
        self,
        model: str,
        targets: Sequence[Target],
        sent: Mapping[str, int],
        marks: Sequence[int],
        session: str | None,
    ) -> Target:
        """`targets` are awake and have slots, the least loaded first."""
        memories = self._memories.setdefault(model, {})
        for target in targets:
            if target.id not in memories:
                memories[target.id] = _Memory()
                self._count += 1
                self._share_out()
        tag = [] if session is None else [hash(session)]
        least = sent[targets[0].id]
        fair_share = sum(memories[target.id].requests for target in targets) / len(targets)

        def pull(target: Target) -> tuple[int, int, int, float]:
            memory, load = memories[target.id], sent[target.id]
            in_session, depth = memory.depth(tag), memory.depth(marks)
            if load > 1.5 * least + 4:
                in_session = depth = -1
            elif depth <= len(marks) - _WEAK_BELOW and memory.requests > 1.2 * fair_share + 1:
                # A system prompt that everyone shares must not draw everyone to one instance.
                depth = 0
            elif memory.requests < 1 and fair_share > 2:
                # Where that prompt is most of each request, an unused instance has to be given it once.
                depth = len(marks) + 1
            return in_session, depth, -load, -memory.requests if marks or tag else 0

        chosen = max(targets, key=pull)
        self._note(memories, memories[chosen.id], [*marks, *tag])
        return chosen

    def keep_only(self, model: str, awake: Collection[str]) -> None:
        """Sleep drops an engine's prefix cache."""
        before = self._memories.pop(model, {})
        if kept := {instance: memory for instance, memory in before.items() if instance in awake}:
            self._memories[model] = kept
        self._count -= len(before) - len(kept)

    def _share_out(self) -> None:
        """An instance that filled a larger share gives up the excess now, as it may never be used again."""
        size = min(_MARKS_IN_ALL // self._count, _MARKS_FOR_ONE) // 2
        if size < self._generation_size:
            for memory in (each for memories in self._memories.values() for each in memories.values()):
                if len(memory.recent) + len(memory.older) > 2 * size:
                    memory.older, memory.recent = set(islice(memory.recent or memory.older, size)), set()
        self._generation_size = size

    def _note(self, memories: Mapping[str, _Memory], memory: _Memory, marks: list[int]) -> None:
        if len(memory.recent) >= self._generation_size:
            memory.older, memory.recent = memory.recent, set()
        memory.recent.update(marks)
        memory.requests += 1
        if memory.requests > _RECENT_REQUESTS:
            for each in memories.values():
                each.requests /= 2
