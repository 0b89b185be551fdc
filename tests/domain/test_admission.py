"""Who makes way when memory or places run out."""

from types import SimpleNamespace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from poold.domain.admission import Admission
from poold.domain.errors import PoolError
from poold.util.units import MIB

RUNNING = SimpleNamespace(is_queued=False, is_sent=False, drop_body=lambda: None)
SENT = SimpleNamespace(is_queued=False, is_sent=True, drop_body=lambda: None)


def ask(admission, key, mb=0, priority=0, relaying=None):
    ticket = admission.admit(key, priority, SimpleNamespace(evict=lambda error: setattr(ticket, "evicted", error)))
    ticket.evicted = None
    try:
        ticket.take(int(mb * MIB))
    except PoolError:
        ticket.close()
        raise
    ticket.relaying, ticket.body = relaying, SimpleNamespace(drop_body=lambda: None)
    return ticket


def test_a_lower_priority_makes_way_but_not_for_a_body_that_cannot_fit():
    admission = Admission(10, 1000)
    older, newer = ask(admission, "low", 4), ask(admission, "low", 4)
    for key, priority, mb, status in (("low", 0, 4, 429), ("lower", -1, 4, 429), ("high", 1, 11, 413)):
        with pytest.raises(PoolError, match="max_queued_mb") as refused:
            ask(admission, key, mb, priority)
        assert refused.value.status == status
    assert not older.evicted and not newer.evicted

    ask(admission, "high", 4, 1)
    assert (older.evicted, newer.evicted.status, admission.used) == (None, 429, 8 * MIB)


def test_among_equals_the_greediest_makes_way_until_the_two_are_even():
    admission = Admission(12, 1000)
    modest, greedy = ask(admission, "modest", 2), [ask(admission, "greedy", 2) for _ in range(5)]
    ask(admission, "new", 2), ask(admission, "new", 2)
    with pytest.raises(PoolError):
        ask(admission, "new", 2)
    assert [bool(each.evicted) for each in (modest, *greedy)] == [False] * 4 + [True] * 2


def test_a_running_request_gives_up_its_sent_body_and_never_its_reply():
    admission = Admission(10, 1000)
    sending, sent = ask(admission, "low", 4, relaying=RUNNING), ask(admission, "low", 4, relaying=SENT)
    ask(admission, "high", 4, 9)
    with pytest.raises(PoolError):
        ask(admission, "high", 4, 9)
    assert (sent.dropped, sending.dropped, sent.evicted, sending.evicted) == (True, False, None, None)


def test_a_reader_that_has_stalled_makes_way_even_while_it_runs():
    admission = Admission(1, 1000)
    stalled = ask(admission, "slow", relaying=RUNNING)
    stalled.set_unread(2 * MIB)
    ask(admission, "other", 0.5)
    assert stalled.evicted and admission.used == MIB // 2


def test_a_small_body_gets_past_the_large_ones_of_its_own_key():
    admission = Admission(10, 1000)
    ask(admission, "anonymous", 10)
    assert not ask(admission, "anonymous", 0.01).evicted


def test_keys_that_take_all_the_places_they_can_leave_some_for_the_next():
    admission, taken = Admission(1, 372), []
    for key in "abc":
        with pytest.raises(PoolError, match="ulimit"):
            for _ in range(400):
                taken.append(ask(admission, key, relaying=RUNNING))
    assert [each.account.key for each in taken].count("a") > 300
    assert ask(admission, "modest") and len(admission) <= 372


def test_as_a_last_resort_the_greediest_key_loses_its_newest_running_request():
    admission, taken = Admission(1, 372), []
    for key in "abcdefgh":
        with pytest.raises(PoolError):
            for _ in range(400):
                taken.append(ask(admission, key, relaying=RUNNING))
    assert {each.account.key for each in taken if each.evicted} == {"a"} and not taken[0].evicted
    assert [ask(admission, "modest") for _ in range(10)] and len(admission) <= 372


@seed(14)
@settings(max_examples=200, database=None, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.floats(0, 6), st.sampled_from([None, RUNNING, SENT]), st.booleans()),
        max_size=40,
    )
)
def test_the_limits_hold_and_everything_is_given_back(steps):
    admission, tickets = Admission(10, 12), []
    for key, mb, relaying, ends_one in steps:
        try:
            tickets.append(ask(admission, key, mb, int(key == "c"), relaying))
        except PoolError as error:
            assert error.status == 429
        if ends_one and tickets:
            tickets.pop(0).close()
        assert admission.used == sum(each.size for each in tickets if not each.evicted) <= 11.25 * MIB
        assert len(admission) <= 12
    for ticket in tickets:
        ticket.close()
    assert (admission.used, len(admission)) == (0, 0)
