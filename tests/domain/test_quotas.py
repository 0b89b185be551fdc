from datetime import UTC, datetime

import pytest

from poold.domain.quotas import KEY, Quota, Tally
from poold.util.spreadsheet import csv_lines


@pytest.mark.parametrize(
    ("period", "tokens", "renews"),
    [("day", 100, "2031-01-02"), ("week", 110, "2031-01-06"), ("month", 100, "2031-02-01")],
)
def test_a_period_counts_only_its_own_days(period, tokens, renews):
    tally = Tally()
    for day, used in (("2030-12-29", 1), ("2030-12-30", 10), ("2031-01-01", 100)):
        tally.add(day, "a", None, used, 0)
    tally.forget_before("2031-01-01")
    state = tally.state((KEY, "a"), "a", Quota(tokens=105, period=period), "2031-01-01")
    assert (state.spent_tokens, state.tokens_left, state.share >= 1) == (tokens, max(105 - tokens, 0), tokens > 105)
    assert state.renews_at == datetime.fromisoformat(renews).replace(tzinfo=UTC).timestamp()


def test_ten_tenths_spend_a_budget_of_one_and_a_budget_of_nothing_is_spent():
    assert Quota(cost=1, period="day").share(0, sum([0.1] * 10)) == Quota(tokens=0, period="day").share(0, 0) == 1


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((name, f"'{name}") for name in ("=1+1", "+x", "-x", "@team", "007", "1e5", "3-4", "Mar-1", "true")),
        *((name, name) for name in ("qwen-3", "7b", "may", "marketing")),
        ('a, "b"', '"a, ""b"""'),
        (2e-07, "0.0000002"),
    ],
)
def test_a_cell_stays_what_it_is_in_a_spreadsheet(value, cell):
    assert csv_lines([{"day": "2030-01-01", "x": value}], ["day", "x"]).decode() == f"2030-01-01,{cell}\r\n"
