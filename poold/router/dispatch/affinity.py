"""Remembers which instance has seen which prompt prefixes, and so has them in its prefix cache.

It needs no tokenizer, since equal bytes give equal tokens. A mark is the hash of a prompt's prefix. The prefixes grow
by a fifth each, so even a huge prompt has few marks.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, islice, pairwise, takewhile

from poold.protocols.base import Fields
from poold.wire.routes import Target

_FIRST_MARK = 64
# Hashing more would hold up the event loop.
_LONGEST_PROMPT = 4 << 20
_MARKS_IN_ALL = 400_000
_MARKS_FOR_ONE = 50_000
# A match is weak if it covers less than half of the prompt, that is, if it misses this many marks.
_WEAK_BELOW = 4
_RECENT_REQUESTS = 400
# Claude Code begins each prompt with a line that changes with every request, and that vLLM removes.
_STAMP_NAME, _STAMP_WITHIN = b'"x-anthropic-billing-header', 128
_STAMP = re.compile(rb'.{0,100}?%b[^"\\]{0,1000}' % _STAMP_NAME, re.DOTALL)
_ENDS = list(accumulate(range(120), lambda end, _: end + max(end // 5, _FIRST_MARK), initial=_FIRST_MARK))
_PIECES = [slice(start, end) for start, end in pairwise([0, *_ENDS])]


def marks_of(model: str, fields: Fields) -> list[int]:
    parts = fields.prompt_parts()
    is_huge = sum(map(len, parts)) > _LONGEST_PROMPT
    prompt = b"".join([memoryview(each)[:_LONGEST_PROMPT] for each in parts] if is_huge else parts)
    if prompt.find(_STAMP_NAME, 0, _STAMP_WITHIN) >= 0 and (stamp := _STAMP.match(prompt)):
        prompt = prompt[stamp.end() :]
    # Combining the pieces' hashes in this way needs no Python loop.
    pieces = map(prompt.__getitem__, _PIECES[: bisect_left(_ENDS, len(prompt))])
    return list(accumulate(map(hash, pieces), initial=hash(model)))[1:]


class _SeenPrefixes:
    """The marks that one instance has seen.

    The older of two generations is dropped whole, which is far cheaper than an LRU.
    """

    __slots__ = ("older", "recent", "requests")

    def __init__(self) -> None:
        self.recent: set[int] = set()
        self.older: set[int] = set()
        self.requests = 0.0

    def depth(self, marks: Sequence[int]) -> int:
        """How many of the first marks it has seen. A prompt's marks are all stored in one generation."""
        depth = len(list(takewhile(self.recent.__contains__, marks)))
        return depth + len(list(takewhile(self.older.__contains__, marks[depth:]))) if self.older else depth


class Affinity:
    def __init__(self) -> None:
        self._memories: dict[str, dict[str, _SeenPrefixes]] = {}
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
        by_instance = self._memories.get(model) or self._memories.setdefault(model, {})
        requests = 0.0
        for target in targets:
            requests += (by_instance.get(target.id) or self._add(by_instance, target.id)).requests
        tag = [] if session is None else [hash(session)]
        most_load, fair_share = 1.5 * sent.get(targets[0].id, 0) + 4, requests / len(targets)
        chosen, best = targets[0], (-1, 0, 0, 0.0)
        for target in targets:
            seen, load = by_instance[target.id], sent.get(target.id, 0)
            if load > most_load:
                continue
            depth = seen.depth(marks)
            if depth <= len(marks) - _WEAK_BELOW and seen.requests > 1.2 * fair_share + 1:
                # A system prompt that everyone shares must not draw everyone to one instance.
                depth = 0
            elif seen.requests < 1 and fair_share > 2:
                # If a shared prompt is most of each request, an unused instance would never match. So it is given the
                # prompt once.
                depth = len(marks) + 1
            preference = seen.depth(tag) if tag else 0, depth, -load, -seen.requests if marks or tag else 0
            if preference > best:
                chosen, best = target, preference
        self._remember(by_instance, by_instance[chosen.id], [*marks, *tag] if tag else marks)
        return chosen

    def keep_only(self, model: str, awake: Collection[str]) -> None:
        """Sleep drops an engine's prefix cache."""
        before = self._memories.pop(model, {})
        if kept := {instance: seen for instance, seen in before.items() if instance in awake}:
            self._memories[model] = kept
        self._count -= len(before) - len(kept)

    def _add(self, by_instance: dict[str, _SeenPrefixes], instance: str) -> _SeenPrefixes:
        """Divides the memory anew. Instances over their share are trimmed now, since they may stay unused."""
        added = by_instance[instance] = _SeenPrefixes()
        self._count += 1
        size = min(_MARKS_IN_ALL // self._count, _MARKS_FOR_ONE) // 2
        if size < self._generation_size:
            for seen in (each for of_model in self._memories.values() for each in of_model.values()):
                if len(seen.recent) + len(seen.older) > 2 * size:
                    seen.older, seen.recent = set(islice(seen.recent or seen.older, size)), set()
        self._generation_size = size
        return added

    def _remember(self, by_instance: Mapping[str, _SeenPrefixes], seen: _SeenPrefixes, marks: Sequence[int]) -> None:
        if len(seen.recent) >= self._generation_size:
            seen.older, seen.recent = seen.recent, set()
        seen.recent.update(marks)
        seen.requests += 1
        if seen.requests > _RECENT_REQUESTS:
            for each in by_instance.values():
                each.requests /= 2
