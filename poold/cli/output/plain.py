"""Keeps text that came from users or engines from driving the terminal."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, line separators, those that reorder text, and halves of characters.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line. Colours are dropped, since engines log them, and anything else is spelt out."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", text))
