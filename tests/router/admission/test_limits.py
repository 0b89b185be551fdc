"""The limits of a key, on a clock that the test holds."""

from poold.domain.access import KeySpec
from poold.router.admission.limits import Limits


def admitted(limits, key, moments, tokens=0):
    return sum(limits.admit(key, tokens, now)[1] is None for now in moments)


def test_a_minutes_allowance_can_go_at_once_and_comes_back_evenly():
    limits, key = Limits(), KeySpec(name="k", rpm=60)
    assert admitted(limits, key, [0] * 100) == 60
    assert admitted(limits, key, [tick / 8 for tick in range(1, 81)]) == 10
    assert admitted(limits, key, [9999] * 100) == 60


def test_an_overdraft_of_tokens_is_paid_off_before_the_next_request():
    limits, key = Limits(), KeySpec(name="k", tpm=600)
    assert admitted(limits, key, [0], tokens=100) == 1
    limits.correct(key, 1099, now=0)
    headers, refusal = limits.admit(key, 1, 0)
    assert refusal.retry_after_s == 60
    assert b"x-ratelimit-remaining-tokens: 0\r\nx-ratelimit-reset-tokens: 119.900s\r\n" in headers
    assert admitted(limits, key, [59]) == 0
    assert admitted(limits, key, [60]) == 1


def test_a_request_that_one_limit_refuses_takes_nothing_from_the_other():
    limits, key = Limits(), KeySpec(name="k", rpm=1, tpm=1000)
    assert admitted(limits, key, [0] * 5, tokens=100) == 1
    assert b"x-ratelimit-remaining-tokens: 900\r\n" in limits.admit(key, 100, 0)[0]


def test_the_wait_that_is_named_is_long_enough_for_both_limits():
    limits, key = Limits(), KeySpec(name="k", rpm=1, tpm=600)
    admitted(limits, key, [0], tokens=610)
    assert limits.admit(key, 1, 0)[1].retry_after_s == 60


def test_a_moment_from_before_the_last_takes_no_allowance_away():
    limits, key = Limits(), KeySpec(name="k", rpm=60)
    assert all(limits.admit(key, 1, now=100)[1] is None for _ in range(46))

    assert b"remaining-requests: 13\r\n" in limits.admit(key, 1, now=80)[0]


def test_what_a_reply_did_not_use_of_its_reservation_comes_back():
    limits, key = Limits(), KeySpec(name="k", tpm=1000)
    headers, _ = limits.admit(key, 10, 0, reserve=32_000)
    assert b"remaining-tokens: 990\r\n" in headers and limits.must_wait(key, 0)
    assert "Lower their max_tokens" in limits.admit(key, 10, 0)[1].message

    limits.correct(key, 40, 0, reserved=32_000)
    assert not limits.must_wait(key, 0)
    assert b"remaining-tokens: 940\r\n" in limits.admit(key, 10, 0)[0]
