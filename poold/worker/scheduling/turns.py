"""Decides how a turn on a GPU ends: the victims finish their requests, are paused, or serve on in overtime."""

import math

from poold.domain.models.level import Level
from poold.worker.scheduling.decision import Decision
from poold.worker.scheduling.eviction import Eviction, outranks, protected_until
from poold.worker.scheduling.ledger import Occupant


class Turns:
    def __init__(self, decision: Decision, now: float) -> None:
        self.no_pauses: set[int] = set()
        """The devices on which an earlier plan needs the room that paused instances keep."""
        self._decision = decision
        self._now = now

    def have_yielded(self, target: Occupant, evictions: list[Eviction]) -> bool:
        """End the victims' turns when that is due. Return whether each is idle, or may be paused now."""
        victims, now = [eviction.victim for eviction in evictions], self._now
        due_at = max((protected_until(victim, now, target) for victim in victims), default=now)
        if due_at > now:
            self._decision.review_by(due_at)
            return False
        self._decision.yielding.update(victim.id for victim in victims)
        running = [eviction for eviction in evictions if eviction.victim.inflight]
        if stuck := [eviction.victim for eviction in running if not self._can_pause(eviction, target)]:
            if not any(outranks(target, victim) for victim in stuck):
                self.allow_overtime([victim for victim in victims if victim.asked is None], stuck)
            return False
        graces = (self._grace_ends(each.victim) for each in running if not outranks(target, each.victim))
        pause_at = max(graces, default=now)
        if pause_at > now:
            self._decision.review_by(pause_at)
        return pause_at <= now

    def _can_pause(self, eviction: Eviction, target: Occupant) -> bool:
        victim = eviction.victim
        # Neither an always_on model nor the victim's replacement is meant to give the GPU back.
        gets_it_back = not (target.always_on or replaces(target, victim))
        allowed = victim.policy.pause_after_s > 0 and eviction.level in victim.policy.pause_levels
        return allowed and gets_it_back and not victim.touches(self.no_pauses)

    def allow_overtime(self, victims: list[Occupant], stuck: list[Occupant]) -> None:
        """Only the stragglers count. Later requests would let a busy model keep its GPU for ever."""
        begins_at = min((self._grace_ends(each) for each in stuck if each.stragglers), default=math.inf)
        if begins_at <= self._now:
            self._decision.overtime.update(victim.id for victim in victims)
        else:
            self._decision.review_by(begins_at)

    def _grace_ends(self, victim: Occupant) -> float:
        return (victim.yielding_since if victim.yielding else self._now) + victim.policy.pause_after_s


def replaces(new: Occupant, old: Occupant) -> bool:
    return old.asked is Level.UNLOADED and new.asked is None and new.name == old.name and new.touches(old.shares)
