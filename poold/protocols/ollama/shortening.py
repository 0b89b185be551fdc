"""Drops the oldest turns of a chat, as Ollama does with one that is too long."""

from typing import Any

import msgspec
from msgspec import Raw


class _Message(msgspec.Struct, gc=False):
    role: Any = None


_decode_message = msgspec.json.Decoder(_Message).decode


def shortened(chat: bytes, share: float) -> bytes | None:
    """The request with about that share of its messages' bytes, or None if nothing can go.

    System messages and the last turn stay. A turn begins with the user's message, so no tool's result loses its call.
    """
    fields = msgspec.json.decode(chat, type=dict[str, Raw])
    messages = msgspec.json.decode(fields["messages"], type=list[Raw])
    roles = [_decode_message(each).role for each in messages]
    excess, dropped, start = len(fields["messages"]) * (1 - share), 0, 0
    for place, role in enumerate(roles):
        if role == "user" and dropped:
            start = place
            if dropped >= excess:
                break
        dropped += 0 if role == "system" else len(messages[place])
    kept = [each for place, each in enumerate(messages) if place >= start or roles[place] == "system"]
    return msgspec.json.encode({**fields, "messages": kept}) if start else None
