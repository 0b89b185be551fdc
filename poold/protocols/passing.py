"""Reads the usage of a reply that passes through in pieces, and is never held whole."""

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

    def usages_in(self, piece: bytes) -> list[Usage]:
        found: list[Usage | None] = []
        if self._framer:
            found = [self._protocol.read_event(event).usage for event in self._framer.feed(piece)]
        try:
            for name, _, value in self._scanner.feed(piece) if self._scanner else ():
                if value and name in self._protocol.usage_members:
                    found.append(self._protocol.usage_of(msgspec.json.encode({name: msgspec.Raw(value)})))
        except ValueError:
            self._scanner = None
        return list(filter(None, found))
