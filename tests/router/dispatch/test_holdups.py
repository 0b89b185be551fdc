"""Requests go round an instance that has to wait its turn for its GPU."""

from collections import Counter

import pytest

from poold.models.instance import Holdup
from poold.router.dispatch.balancer import Loads, in_turn, worth_leaving
from poold.wire.routes import Readiness, Target


def target(name, readiness=Readiness.ASLEEP, **fields):
    return Target(id=name, worker_id="w", readiness=readiness, capacity=8, **fields)


@pytest.mark.parametrize("rivals", [(), ("busy",)])
@pytest.mark.parametrize(
    "held",
    [
        target("held", Readiness.AWAKE, holdup=Holdup.A_TURN),
        target("held", holdup=Holdup.A_TURN),
        target("held", holdup=Holdup.A_START),
    ],
)
def test_a_sleeper_that_is_next_in_line_beats_one_that_is_held_up(held, rivals):
    targets, loads = [held, target("next", rivals=rivals)], Loads(sent=Counter(busy=1))
    assert in_turn(targets, loads, 0)[1][0].id == "next"
    assert worth_leaving(targets, loads) == ({"held"}, 8)


def test_a_turn_comes_sooner_than_a_start_and_is_not_left_for_another_turn():
    targets = [target("start", holdup=Holdup.A_START), target("turn", holdup=Holdup.A_TURN)]
    assert in_turn(targets, Loads(), 0)[1][0].id == "turn"
    assert worth_leaving([targets[1], target("too", holdup=Holdup.A_TURN)], Loads()) == (set(), 0)
