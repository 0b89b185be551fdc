"""Chooses which instances to evict, and to which level, so that another can wake."""

import math
from collections.abc import Iterable

from attrs import frozen

from poold.domain.models.level import Level
from poold.worker.scheduling.ledger import Bytes, Ledger, Occupant


@frozen
class Eviction:
    victim: Occupant
    level: Level

    def frees(self, device: int) -> int:
        return self.victim.held.get(device, 0) - self.victim.held_at(self.level).get(device, 0)


def outranks(target: Occupant | None, victim: Occupant) -> bool:
    """Whether the target takes the victim's GPU at once."""
    return target is not None and target.priority > victim.priority and not victim.overdue


def gives_way(victim: Occupant, target: Occupant | None, now: float) -> bool:
    """Whether the victim is a start that is abandoned for the target."""
    if not (victim.loading and target and target.is_waited_for(now)):
        return False
    return not victim.is_waited_for(now) or (outranks(target, victim) and now < victim.overdue_at)


def held_until(victim: Occupant, target: Occupant | None) -> float:
    """The time until which the victim's priority keeps the target off its GPU."""
    if target is None or victim.priority <= target.priority or not victim.awake:
        return -math.inf
    return min(math.inf if victim.busy else victim.last_used + victim.policy.priority_hold_s, target.overdue_at)


def protected_until(victim: Occupant, now: float, target: Occupant | None = None) -> float:
    """The time until which the victim may admit requests although another instance waits for its GPU."""
    if not victim.awake or gives_way(victim, target, now):
        return now
    if victim.moving:
        # An instance that is still waking must first serve the requests that woke it.
        return now if victim.yielding else math.inf
    if victim.yielding or outranks(target, victim):
        return now
    return max(victim.awake_since + victim.policy.min_awake_s if victim.busy else now, held_until(victim, target))


def choose_victims(
    ledger: Ledger, shortfall: Bytes, candidates: Iterable[Occupant], now: float, target: Occupant | None = None
) -> list[Eviction] | None:
    """The cheapest evictions that free `shortfall`, or None if all of them together would not.

    It starts from unloading everyone, then takes back each step that is not needed, the dearest first. So no
    dearer step is taken where cheaper ones would do, and none is taken in vain.
    """
    plan: dict[str, Eviction] = {}
    reprieves: list[tuple[Eviction, Eviction | None]] = []
    for victim in candidates:
        plan[victim.id] = unload = Eviction(victim, Level.UNLOADED)
        level = ledger.lightest_sleep(victim) if victim.awake and not gives_way(victim, target, now) else None
        sleep = Eviction(victim, level) if level else None
        reprieves.append((unload, sleep))
        if sleep:
            reprieves.append((sleep, None))
    spare = {device: sum(step.frees(device) for step in plan.values()) - need for device, need in shortfall.items()}
    if min(spare.values(), default=0) < 0:
        return None

    for step, lighter in sorted(reprieves, key=lambda reprieve: _cost(reprieve[0], now, target), reverse=True):
        if plan.get(step.victim.id) is not step:
            continue
        lost = {device: step.frees(device) - (lighter.frees(device) if lighter else 0) for device in spare}
        if all(lost[device] <= spare[device] for device in spare):
            spare = {device: spare[device] - lost[device] for device in spare}
            if lighter:
                plan[step.victim.id] = lighter
            else:
                del plan[step.victim.id]
    return sorted(plan.values(), key=lambda step: _cost(step, now, target))


def _cost(
    step: Eviction, now: float, target: Occupant | None
) -> tuple[bool, bool, bool, bool, bool, bool, int, float, str]:
    victim = step.victim
    # Spares are unloaded first, but not for another's start: the manager stops those that are worth less.
    starts_a_spare = target is not None and target.is_spare and target.level is Level.UNLOADED
    return (
        held_until(victim, target) > now,
        victim.busy and not gives_way(victim, target, now),
        step.level is Level.UNLOADED,
        # A victim that is already draining is preferred, so that its drain is not wasted.
        victim.busy and not victim.yielding,
        protected_until(victim, now, target) > now,
        step.level is Level.UNLOADED and victim.is_spare == starts_a_spare,
        victim.priority,
        victim.last_used,
        victim.id,
    )
