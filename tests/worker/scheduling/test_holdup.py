"""What a worker tells routers about the way to an instance's GPU."""

import pytest

from poold.domain.models.level import Level
from poold.models.instance import Holdup
from poold.worker.scheduling.ledger import Ledger, Occupant

ASLEEP = {"level": Level.SLEEP_1, "can_rise": True}
AWAKE = {"level": Level.ACTIVE}
FALLING = {"level": Level.SLEEP_1, "moving": True}
WAKING = {"level": Level.ACTIVE, "moving": True, "waiting_since": 1}
LOADING = {"level": Level.ACTIVE, "moving": True, "loading": True}


def occupant(name, share=60, gpu=0, **state):
    shares, residue = {gpu: share}, {gpu: 1}
    held = {Level.ACTIVE: shares, Level.UNLOADED: {}}.get(state["level"], residue)
    return Occupant(id=name, name=name, shares=shares, residue=residue, held=held, **state)


@pytest.mark.parametrize(
    ("own", "neighbour", "holdup"),
    [
        (AWAKE, ASLEEP | {"waiting_since": 1}, Holdup.NOTHING),
        (AWAKE | {"yielding": True}, ASLEEP | {"waiting_since": 1}, Holdup.A_TURN),
        (FALLING, ASLEEP, Holdup.A_TURN),
        (ASLEEP, AWAKE | {"inflight": 3}, Holdup.NOTHING),
        (ASLEEP, ASLEEP | {"waiting_since": 1}, Holdup.A_TURN),
        (ASLEEP, WAKING, Holdup.A_TURN),
        (ASLEEP | {"waiting_since": 0}, ASLEEP | {"waiting_since": 1}, Holdup.NOTHING),
        (ASLEEP, ASLEEP | {"waiting_since": 1, "share": 10}, Holdup.NOTHING),
        (ASLEEP, ASLEEP | {"waiting_since": 1, "gpu": 1}, Holdup.NOTHING),
        (ASLEEP, LOADING | {"share": 10}, Holdup.A_START),
        (ASLEEP, LOADING | {"is_spare": True}, Holdup.A_TURN),
        (ASLEEP, LOADING | {"is_spare": True, "waiting_since": 1}, Holdup.A_START),
        (ASLEEP, {"level": Level.UNLOADED, "can_rise": True, "waiting_since": 1}, Holdup.A_START),
        (ASLEEP, {"level": Level.UNLOADED, "waiting_since": 1}, Holdup.NOTHING),
    ],
)
def test_holdup(own, neighbour, holdup):
    mine = occupant("own", **own)
    ledger = Ledger({0: 80, 1: 80}, 0, {"own": mine, "other": occupant("other", **neighbour)})
    assert ledger.holdup(mine) is holdup
