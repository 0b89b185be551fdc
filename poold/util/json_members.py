"""Finds the members of a JSON object that is too large to decode in one go, or to hold at all."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import msgspec

from poold.util.fairness import make_way
from poold.util.units import MIB

LONGEST_KEPT = 64 * 1024
HUGE = 2 * MIB
"""Work on a text that is longer is done in steps, between which the event loop serves others."""
STEP = 128 * 1024
_MOST_MARKS = 6000
_STEPS = {ord("{"): 1, ord("["): 1, ord("}"): -1, ord("]"): -1}
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)
_NAME = re.compile(rb'\s*+("(?:[^"\\]|\\.)*")\s*+:\s*+(?=.)', re.DOTALL)


class JsonMember(NamedTuple):
    name: str
    span: slice
    """Where its value is in the whole text."""
    value: bytes | None
    """None if the member is longer than `LONGEST_KEPT`."""


async def members_of(text: bytes) -> list[JsonMember]:
    """Raises `ValueError` if the text is no object."""
    scanner, members = MemberScanner(), list[JsonMember]()
    for at in range(0, len(text), STEP):
        members += scanner.feed(text[at : at + STEP])
        await make_way()
    if not scanner.is_whole:
        raise ValueError("the object has no end")
    return members


class MemberScanner:
    """Takes the object's text piece by piece. It follows only strings and brackets, and does not check the values."""

    def __init__(self) -> None:
        self.is_whole = False
        self._depth = self._marks = 0
        self._is_in_string = self._is_in_escape = False
        self._begin = self._size = 0
        """Where the present member begins, and how much of it has come."""
        self._head = b""

    def feed(self, piece: bytes) -> Iterator[JsonMember]:
        """The members that end in this piece. Raises `ValueError` if the text is no object."""
        plain = b"\\" + piece if self._is_in_escape else piece
        plain = plain.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        plain, self._is_in_escape = plain[self._is_in_escape :], plain.endswith(b"\\")
        start = 0
        for at in self._outer_marks(plain, 0):
            mark, is_inside = piece[at : at + 1], self._begin and not self.is_whole
            if is_inside and self._depth > (mark == b","):
                continue
            self._add(piece[start:at])
            if is_inside and mark != b"]":
                yield self._member()
            elif self._begin or mark != b"{" or self._head.strip():
                raise ValueError(f"unexpected {mark.decode()!r}")
            start, self.is_whole = at + 1, not self._depth
            self._begin, self._size, self._head = self._begin + self._size + 1, 0, b""
        self._add(piece[start:])
        if self.is_whole and piece[start:].strip():
            raise ValueError("trailing characters")

    def _add(self, text: bytes) -> None:
        self._size += len(text)
        self._head += text[: LONGEST_KEPT - len(self._head)]

    def _member(self) -> JsonMember:
        if not (found := _NAME.match(self._head)):
            raise ValueError(f"no name and value at byte {self._begin}")
        value = self._head[found.end() :].rstrip() if self._size <= LONGEST_KEPT else None
        return JsonMember(
            msgspec.json.decode(found[1]), slice(self._begin + found.end(), self._begin + self._size), value
        )

    def _outer_marks(self, text: bytes, offset: int) -> Iterator[int]:
        """The brackets and commas of the outermost level. A stretch that has none is skipped with no Python loop."""
        parts = text.split(b'"')
        outside = b"".join(parts[self._is_in_string :: 2])
        depths = list(accumulate(map(_STEPS.__getitem__, outside.translate(None, _NO_BRACKETS)), initial=self._depth))
        has_marks = min(depths) < 2 and (len(depths) > 1 or b"," in outside)
        if has_marks and (half := len(text) // 2):
            yield from self._outer_marks(text[:half], offset)
            yield from self._outer_marks(text[half:], offset + half)
            return
        self._depth, self._is_in_string = depths[-1], self._is_in_string ^ (len(parts) % 2 == 0)
        if has_marks:
            self._marks += 1
            if self._marks > _MOST_MARKS:
                raise ValueError("too many members")
            yield offset
