"""The `context` of /api/generate. In Ollama it holds the conversation's tokens, and here its compressed text.

Clients only send it back, so it works with any engine, and with whichever model of a split answers next.
"""

import zlib
from typing import NamedTuple

import msgspec

from poold.domain.errors import invalid
from poold.util.units import MIB

_LONGEST = 4 * MIB


class PromptAndReply(NamedTuple):
    prompt: str
    response: str


def context_of(exchanges: list[PromptAndReply]) -> list[int]:
    """Empty if the conversation is too long to be sent back."""
    text = msgspec.json.encode(exchanges)
    return list(zlib.compress(text, 1)) if len(text) <= _LONGEST else []


def exchanges_in(context: list[int]) -> list[PromptAndReply]:
    try:
        return msgspec.json.decode(zlib.decompressobj().decompress(bytes(context), _LONGEST), type=list[PromptAndReply])
    except (ValueError, zlib.error):
        raise invalid("context is not one that this pool has given out. Start again without it.", "context") from None
