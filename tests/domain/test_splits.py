"""How a split shares out requests."""

from collections import Counter

import pytest

from poold.domain.splits import Split

USERS = [f"user-{number}" for number in range(5000)]


@pytest.mark.parametrize("sessions", [USERS, [None] * len(USERS)], ids=["sticky", "random"])
def test_shares_follow_the_weights(sessions):
    shares = Counter(map(Split(name="s", targets={"a": 70, "b": 20, "c": 10, "off": 0}).choose, sessions))
    percent = {target: 100 * count / len(sessions) for target, count in shares.items()}
    assert percent == pytest.approx({"a": 70, "b": 20, "c": 10}, abs=4)


def test_a_growing_canary_keeps_the_users_that_it_has():
    small, large = (Split(name="s", targets={"old": 100 - weight, "new": weight}) for weight in (10, 30))
    assert {large.choose(user) for user in USERS if small.choose(user) == "new"} == {"new"}
