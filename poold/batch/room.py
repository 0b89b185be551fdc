"""Each key's part of the lines and the bytes that may be under way."""

from collections import Counter

from poold.net.descriptors import descriptor_shares
from poold.util.units import MIB

_MOST_LINES = 4096
_MOST_BYTES = 16 * MIB


class LineRoom:
    """Keys have equal parts, and each may always send one line, so that none waits for another's."""

    def __init__(self) -> None:
        self.keys = 1
        """How many keys have work."""
        self._most_lines = min(_MOST_LINES, max(descriptor_shares().requests // 2, 1))
        self._lines: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def has_any_for(self, key: str) -> bool:
        return self._lines[key] * self.keys < self._most_lines and self._bytes[key] * self.keys < _MOST_BYTES

    def take(self, key: str, size: int) -> None:
        self._lines[key] += 1
        self._bytes[key] += size

    def give_back(self, key: str, size: int) -> None:
        self._lines[key] -= 1
        self._bytes[key] -= size
        if not self._lines[key]:
            del self._lines[key], self._bytes[key]
