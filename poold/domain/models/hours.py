"""Weekly hours, such as "Mon-Fri 08:00-18:00"."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from poold.domain.checks import FieldError, shown

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY = 24 * 60
_WEEK = 7 * _DAY
_TIME = r"([0-9]{1,2}):([0-5][0-9])"
_ENTRY = re.compile(rf"([a-z,-]*) ?(?:{_TIME}-{_TIME})?")
_MOST_ENTRIES = 100


@lru_cache(maxsize=1024)
def minutes_in(entry: str) -> tuple[range, ...]:
    """The entry's minutes, counted from the start of Monday. Hours that cross midnight belong to their first day."""
    text = re.sub(r" ?([,-]) ?", r"\1", " ".join(entry.lower().replace("\N{EN DASH}", "-").split()))
    if not (text and (found := _ENTRY.fullmatch(text))):
        raise ValueError('is not like "Mon-Fri 08:00-18:00"')
    start, end = (int(found[at]) * 60 + int(found[at + 1]) for at in (2, 4)) if found[2] else (0, _DAY)
    if start >= _DAY or end > _DAY:
        raise ValueError("has a time past 24:00")
    if start == end:
        raise ValueError("ends when it begins. For whole days, leave out the times")
    length = (end - start) % _DAY or _DAY
    return tuple(range(day * _DAY + start, day * _DAY + start + length) for day in set(_days_in(found[1] or "mon-sun")))


def _days_in(text: str) -> Iterator[int]:
    for span in text.split(","):
        first, dash, last = span.partition("-")
        start, end = _day_named(first), _day_named(last if dash else first)
        yield from ((start + step) % 7 for step in range((end - start) % 7 + 1))


def _day_named(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise ValueError(f"has {shown(word)}, which is not a day from Mon to Sun")


def check_hours(_: object, attribute: Any, entries: tuple[str, ...]) -> None:
    if len(entries) > _MOST_ENTRIES:
        raise FieldError(attribute.name, f"must have at most {_MOST_ENTRIES} entries")
    for entry in entries:
        try:
            minutes_in(entry)
        except ValueError as error:
            raise FieldError(attribute.name, f"holds {shown(entry)}, which {error}") from None


def is_timezone(name: str) -> bool:
    try:
        ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        return False
    return True


def are_open(entries: Iterable[str], timezone: str | None, at: float, lead_s: float = 0) -> bool:
    """Whether the hours hold at that Unix time, or begin within `lead_s`. With no timezone, this host's is used."""
    zone, spans = ZoneInfo(timezone) if timezone else None, [span for entry in entries for span in minutes_in(entry)]
    for ahead_s in (*range(0, int(lead_s), 60), lead_s):
        local = datetime.fromtimestamp(at + ahead_s, zone)
        minute = local.weekday() * _DAY + local.hour * 60 + local.minute
        if any(minute in span or minute + _WEEK in span for span in spans):
            return True
    return False


def beginnings(entries: Iterable[str], timezone: str | None, after: float) -> Iterator[float]:
    """The Unix times in the next week at which the hours begin, if the clocks do not change."""
    local = datetime.fromtimestamp(after, ZoneInfo(timezone) if timezone else None)
    now = local.weekday() * _DAY + local.hour * 60 + local.minute
    for span in (span for entry in entries for span in minutes_in(entry)):
        yield after + 60 * ((span.start - now) % _WEEK)
