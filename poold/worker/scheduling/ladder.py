"""The idle ladder: the longer an instance goes unused, the deeper it sleeps."""

from poold.domain.models.level import Level
from poold.worker.scheduling.ledger import Ledger, Occupant


def _deeper_levels(occupant: Occupant) -> list[tuple[Level, float]]:
    """The deeper levels that the occupant may reach, each with the idle time after which it is due."""
    policy = occupant.policy
    levels = (
        (Level.SLEEP_1, policy.level1_after_s if policy.can_sleep else 0),
        (Level.SLEEP_2, policy.level2_after_s if policy.can_sleep and policy.can_level2 else 0),
        (Level.UNLOADED, policy.unload_after_s),
    )
    return [(level, after) for level, after in levels if after and level > occupant.level and not occupant.always_on]


def due_level(occupant: Occupant, now: float) -> Level | None:
    if occupant.busy:
        return None
    return max((level for level, after in _deeper_levels(occupant) if occupant.idle_since + after <= now), default=None)


def next_rung_at(occupant: Occupant, now: float) -> float | None:
    """When the next level is due.

    A busy occupant counts as idle from now, so that a request's end need not run the planner.
    """
    since = now if occupant.busy else occupant.idle_since
    return min((since + after for _, after in _deeper_levels(occupant) if since + after > now), default=None)


def step_towards(ledger: Ledger, occupant: Occupant, goal: Level) -> Level | None:
    """The next level on the way to `goal`, or None if the occupant cannot get nearer."""
    if occupant.level >= goal:
        return None
    if goal is Level.UNLOADED:
        return goal
    if occupant.awake:
        return ledger.lightest_sleep(occupant, goal)
    # vLLM ignores level 2 while it sleeps at level 1, so the way down leads through waking.
    return Level.ACTIVE if occupant.policy.can_level2 and ledger.fits(occupant) else None
