"""Lengths of time, as they are typed."""

import re

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw]) ?"


def seconds_in(text: str) -> float | None:
    """Of a text such as 30m or 1h30m."""
    if not re.fullmatch(f"(?:{_PART})+", text := text.strip()):
        return None
    return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PART, text))
