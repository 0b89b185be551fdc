"""Chooses the instance that can answer soonest."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum

from attrs import define, field

from poold.models.instance import Holdup
from poold.wire.routes import Readiness, Target

WITHDRAWALS_AT_MOST = 3
"""How often one request may be moved from a queue to another instance."""


class Wait(IntEnum):
    """What a request would have to wait for, from the least to the most."""

    NOTHING = 0
    NOTHING_BUT_SPARE = 1
    A_WAKE = 2
    NOTHING_BUT_CONTESTED = 3
    """The request would run at once, but would keep a waiting neighbour off the GPU for longer."""
    A_SLOT = 4
    A_BUSY_NEIGHBOUR = 5
    A_TURN = 6
    A_START_UNDER_WAY = 7
    A_COLD_START = 8
    A_RECOVERY = 9
    A_REPAIR = 10


# Looking up an enum's member is slow before Python 3.12.
_NOTHING, _AWAKE = Wait.NOTHING, Readiness.AWAKE


@define
class Loads:
    """What this router has sent to each instance, and what it has seen of them."""

    sent: Counter[str] = field(factory=Counter)
    """Requests under way, waiting or not."""
    waiting: Counter[str] = field(factory=Counter)
    ejected: Collection[str] = ()
    """Instances and workers that have just failed."""
    latency_ms: Mapping[str, int] = field(factory=dict)
    """By worker."""
    last_sent: dict[str, float] = field(factory=dict)
    """When each instance that was used lately got its last request."""


def wait_at(target: Target, loads: Loads) -> Wait:
    if target.readiness is Readiness.FAILED:
        return Wait.A_REPAIR
    if target.id in loads.ejected or target.worker_id in loads.ejected:
        return Wait.A_RECOVERY
    if target.holdup and target.readiness <= Readiness.ASLEEP:
        return Wait.A_TURN if target.holdup is Holdup.A_TURN else Wait.A_START_UNDER_WAY
    full = loads.sent[target.id] >= target.capacity
    if target.readiness is Readiness.AWAKE:
        # If requests wait although this router has not filled the instance, other routers have, or it is yielding.
        if full or loads.waiting[target.id]:
            return Wait.A_SLOT
        if target.contested:
            return Wait.NOTHING_BUT_CONTESTED
        return Wait.NOTHING_BUT_SPARE if target.spare else Wait.NOTHING
    if target.readiness is Readiness.ASLEEP:
        if target.contested or any(loads.sent[rival] for rival in target.rivals):
            return Wait.A_BUSY_NEIGHBOUR
        return Wait.A_SLOT if full else Wait.A_WAKE
    return Wait.A_START_UNDER_WAY if target.readiness is Readiness.STARTING else Wait.A_COLD_START


def soonest(targets: Sequence[Target], loads: Loads) -> tuple[Wait, list[Target]]:
    """The targets with the least to wait for, the best first. Equals keep their order."""
    waits = [wait_at(target, loads) for target in targets]
    least = min(waits)
    # Requests go to the instance that is already being woken or started, so that they do not wake several.
    sign = -1 if least in (Wait.A_WAKE, Wait.A_BUSY_NEIGHBOUR, Wait.A_TURN, Wait.A_COLD_START) else 1
    return least, sorted(
        (target for target, wait in zip(targets, waits, strict=True) if wait is least),
        key=lambda target: (
            sign * loads.sent[target.id] / target.capacity,
            len(target.rivals),
            target.sleeps_deeply,
            # The longer a rival has been quiet, the less likely it is to want its GPU back soon.
            max([loads.last_sent.get(rival, 0) for rival in target.rivals]) if target.rivals else 0,
            loads.latency_ms.get(target.worker_id, 0),
        ),
    )


def in_turn(targets: Sequence[Target], loads: Loads, turn: int) -> tuple[Wait, list[Target]]:
    """Like `soonest`, with round robin among equal awake targets. Round robin among sleepers would wake them all."""
    first = turn % len(targets)
    rotated = [*targets[first:], *targets[:first]]
    if free := _free(rotated, loads):
        return _NOTHING, free
    wait, best = soonest(rotated, loads)
    return soonest(targets, loads) if wait > Wait.NOTHING_BUT_SPARE else (wait, best)


def _free(targets: Sequence[Target], loads: Loads) -> list[Target]:
    """The usual answer of `soonest`, at a third of its cost: the targets with nothing to wait for, the best first."""
    ranked, sent, waiting, ejected = [], loads.sent, loads.waiting, loads.ejected
    for place, each in enumerate(targets):
        if each.readiness is not _AWAKE or each.holdup or each.contested or each.spare:
            continue
        if (waiting and waiting.get(each.id)) or (ejected and (each.id in ejected or each.worker_id in ejected)):
            continue
        if (used := sent.get(each.id, 0) / each.capacity) < 1:
            ranked.append((used, loads.latency_ms.get(each.worker_id, 0), place, each))
    return [each[-1] for each in sorted(ranked)]


def worth_leaving(targets: Sequence[Target], loads: Loads) -> tuple[set[str], int]:
    """The instances whose waiting requests would be answered sooner by others, and how many those can take."""
    wait, best = soonest(targets, loads)
    if wait <= Wait.NOTHING_BUT_CONTESTED:
        worse = {target.id for target in targets if wait_at(target, loads) > wait}
    elif wait is Wait.A_BUSY_NEIGHBOUR:
        worse = {target.id for target in targets if target.holdup}
    else:
        return set(), 0
    return worse, sum(target.capacity - loads.sent[target.id] for target in best)
