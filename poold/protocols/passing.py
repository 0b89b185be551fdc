"""Reads the usage of a reply that passes through in pieces, and is never held whole."""

from collections.abc import Iterator

import msgspec

from poold.domain.inference import Usage
from poold.protocols import sse
from poold.protocols.base import ApiProtocol
from poold.util.json_members import MemberScanner


class PassingReply:
    def __init__(self, protocol: ApiProtocol, content_type: bytes) -> None:
        self._protocol = protocol
        self._framer = sse.Framer() if content_type.startswith(sse.CONTENT_TYPE) else None
        self._scanner = MemberScanner() if b"json" in content_type else None
        self._is_by_line = b"ndjson" in content_type or b"jsonl" in content_type

    def usages_in(self, piece: bytes) -> list[Usage]:
        if self._framer:
            return [usage for event in self._framer.feed(piece) if (usage := self._protocol.read_event(event).usage)]
        return list(filter(None, self._in_members(piece)))

    def _in_members(self, piece: bytes) -> Iterator[Usage | None]:
        try:
            for part in piece.split(b"\n") if self._is_by_line else (piece,):
                if self._scanner and self._scanner.is_whole and self._is_by_line:
                    self._scanner = MemberScanner()
                for name, _, value in self._scanner.feed(part) if self._scanner else ():
                    if value and name in self._protocol.usage_members:
                        yield self._protocol.usage_of(msgspec.json.encode({name: msgspec.Raw(value)}))
        except ValueError:
            self._scanner = None
