"""Times and lengths of time, as they are typed."""

import re
import time

WHEN = "A date or a time such as 2030-01-31T12:00 (UTC), or 12h or 30d ago."
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw]) ?"


def seconds_in(text: str) -> float | None:
    """Of a text such as 30m or 1h30m."""
    if not re.fullmatch(f"(?:{_PART})+", text := text.strip()):
        return None
    return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PART, text))


def time_from(when: str | None) -> float | str | None:
    if when and re.fullmatch(r"[0-9]{10}(\.[0-9]+)?", when):
        return float(when)
    span_s = seconds_in(when or "")
    return when if span_s is None else time.time() - span_s
