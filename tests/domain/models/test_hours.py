from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from poold.domain import codec
from poold.domain.errors import PoolError
from poold.domain.models.hours import are_open, minutes_in
from poold.models.spec import ModelSpec


def at(text, zone="UTC"):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp()


@pytest.mark.parametrize(
    ("entry", "when", "is_open"),
    [
        ("Mon-Fri 08:00-18:00", "2026-03-06 08:00", True),
        ("Mon-Fri 08:00-18:00", "2026-03-06 18:00", False),
        ("Mon-Fri 08:00-18:00", "2026-03-07 12:00", False),
        (" monday \N{EN DASH} FRIDAY\N{NO-BREAK SPACE} 8:00 - 18:00 ", "2026-03-06 17:59", True),
        ("Fri 22:00-06:00", "2026-03-07 05:59", True),
        ("Fri 22:00-06:00", "2026-03-06 05:59", False),
        ("Sun 22:00-06:00", "2026-03-09 01:00", True),
        ("Fri-Mon", "2026-03-09 23:59", True),
        ("Sat, Sun 00:00-24:00", "2026-03-08 23:59", True),
        ("09:00-10:00", "2026-03-08 09:30", True),
    ],
)
def test_hours(entry, when, is_open):
    assert are_open([entry], "UTC", at(when)) is is_open


def test_hours_follow_daylight_saving_and_begin_early_by_the_lead():
    hours = ["08:00-09:00"]
    assert are_open(hours, "Europe/Berlin", at("2026-03-28 07:30"))
    assert not are_open(hours, "Europe/Berlin", at("2026-03-29 07:30"))
    assert are_open(hours, "Europe/Berlin", at("2026-03-29 06:30"))
    assert are_open(hours, "UTC", at("2026-03-29 07:58"), lead_s=130)
    assert not are_open(hours, "UTC", at("2026-03-29 07:57"), lead_s=130)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"awake_hours": ["Mo-Fr 08:00-18:00"]}, "'mo', which is not a day"),
        ({"awake_hours": ["Mon 8am-6pm"]}, 'is not like "Mon-Fri 08:00-18:00"'),
        ({"awake_hours": ["25:00-26:00"]}, "past 24:00"),
        ({"awake_hours": ["08:00-08:00"]}, "ends when it begins"),
        ({"timezone": "Berlin"}, "Europe/Berlin"),
        ({"timezone": "../../etc/passwd"}, "Europe/Berlin"),
    ],
)
def test_bad_hours_are_named(fields, says):
    with pytest.raises(PoolError, match=says):
        codec.read_strictly({"alias": "m", "fake": True, **fields}, ModelSpec)


@seed(1)
@given(st.text() | st.from_regex(r"(?i)((mon|sun|fri|x)[,-]?){0,3} ?(\d\d?:\d\d-\d\d:\d\d)?", fullmatch=True))
def test_any_text_is_refused_or_gives_spans_of_at_most_a_day(text):
    try:
        spans = minutes_in(text)
    except ValueError:
        return
    assert spans
    assert all(0 < len(span) <= 1440 for span in spans)
