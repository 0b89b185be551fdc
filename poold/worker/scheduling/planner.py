"""Decides, from a ledger and the time, which transitions begin now.

Each waiting instance gets a full plan, in the order of the line. Its victims, and the room that they free, are reserved
against later waiters. Only a plan's first step is granted. The rest is planned again after that, from what the GPU then
really holds, so nothing has to be undone after a crash or when a client leaves.
"""

import math
from collections import Counter
from collections.abc import Iterable

from attrs import evolve

from poold.domain.gpus import label
from poold.domain.models.level import Level
from poold.models.instance import UNUSED_AFTER_S
from poold.worker.scheduling import ladder
from poold.worker.scheduling.decision import Decision, Step
from poold.worker.scheduling.eviction import Eviction, choose_victims, gives_way, held_until, outranks
from poold.worker.scheduling.ledger import Ledger, Occupant
from poold.worker.scheduling.turns import Turns, replaces

_IN_USE_S = 60
_BETWEEN_LINES_S = 1


def decide(ledger: Ledger, now: float) -> Decision:
    return _Planner(evolve(ledger, occupants=dict(ledger.occupants)), now).plan()


class _Planner:
    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger = ledger
        self._now = now
        self._decision = Decision()
        self._closed: set[int] = set()
        """The devices on which an earlier plan waits for moves to end, so that no further one may begin."""
        self._closed_to_starts: set[int] = set()
        """Those on which it waits for a start. Wakes and stops are short, and may go on meanwhile."""
        self._turns = Turns(self._decision, now)
        self._contested: set[int] = set()
        self._reserved: Counter[int] = Counter()
        self._claimed: set[str] = set()

    def plan(self) -> Decision:
        ledger, now = self._ledger, self._now
        for each in list(ledger):
            if not each.awake and (hopeless := ledger.unfit_device(each) or self._deadlock(each)):
                self._decision.hopeless[each.id] = hopeless
            if each.asked is not None:
                self._move_as_asked(each, each.asked)
            elif each.asked_to_pause and each.awake and each.inflight:
                self._pause_as_asked(each)
        candidates = [
            each for each in ledger if each.id not in self._decision.hopeless and (each.asked is None or each.paused)
        ]
        line = sorted((each for each in candidates if each.is_waited_for(now)), key=self._place_in_line)
        # Routers move the requests of those that have a replica elsewhere, which shortens the line for the rest.
        self._decision.contested.update(each.id for each in line if ledger.is_contested(each))
        for each in line:
            self._plan_wake(ledger.occupants[each.id])
        for each in candidates:
            if (each.wanted or each.waiting_since is not None) and not each.is_waited_for(now):
                self._plan_warm_start(ledger.occupants[each.id])
        for each in candidates:
            if each.has_batch and not each.wanted and each.waiting_since is None:
                self._plan_warm_start(ledger.occupants[each.id], for_batch=True)
        for each in [each for each in ledger if each.level is not Level.UNLOADED]:
            self._sleep_if_idle(each)
        return self._decision

    def _place_in_line(self, waiter: Occupant) -> tuple[float, int, float]:
        """The overdue go first, then the higher priorities. Then the head start decides, and then the age."""
        if waiter.overdue_at <= self._now:
            return -math.inf, 0, waiter.waiting_since or 0
        return -waiter.priority, -self._ledger.head_start(waiter), waiter.waiting_since or 0

    def _deadlock(self, occupant: Occupant) -> tuple[int, int] | None:
        """Paused instances are never unloaded, so a shrunken GPU can leave each without room beside the others."""
        if not occupant.paused:
            return None
        others = [each for each in self._ledger.neighbours(occupant) if each.paused]
        if any(
            each.id in self._decision.hopeless or not self._ledger.unfit_device(each, beside_paused=True)
            for each in others
        ):
            return None
        return self._ledger.unfit_device(occupant, beside_paused=True)

    def _move_as_asked(self, occupant: Occupant, goal: Level) -> None:
        self._decision.yielding.add(occupant.id)
        if occupant.awake and any(replaces(other, occupant) and not other.awake for other in self._ledger):
            self._turns.allow_overtime([occupant], [occupant])
        if occupant.moving or occupant.inflight:
            return
        level = ladder.step_towards(self._ledger, occupant, goal)
        if level is None:
            self._decision.settled.add(occupant.id)
        else:
            self._grant(occupant, Step(occupant.id, level, occupant.why_asked))

    def _pause_as_asked(self, occupant: Occupant) -> None:
        if (level := self._ledger.lightest_sleep(occupant)) and level in occupant.policy.pause_levels:
            self._grant(occupant, Step(occupant.id, level, "on request"))

    def _plan_wake(self, target: Occupant) -> None:
        if not target.can_rise:
            return
        ledger, now, waits = self._ledger, self._now, self._decision.waits
        self._contested.update(target.shares)
        self._claimed.add(target.id)
        evictions = self._make_room(target, ledger.neighbours(target))
        if evictions is None:
            waits[target.id] = f"waiting for its turn on {label(target.shares)}"
            if ledger.unfit_device(target, beside_paused=True):
                self._turns.no_pauses.update(device for each in ledger.neighbours(target) for device in each.shares)
            return
        victims = [eviction.victim for eviction in evictions]
        self._claimed.update(victim.id for victim in victims)
        if any(each.awake and (each.busy or now - each.last_used < _IN_USE_S) for each in victims):
            self._decision.colliding.add(target.id)
        if holders := [victim for victim in victims if held_until(victim, target) > now]:
            waits[target.id] = f"waiting for {_names(holders)}, of a higher priority, to yield {label(target.shares)}"
        elif busy := [victim for victim in victims if victim.awake and victim.busy]:
            self._decision.contested.update(victim.id for victim in busy)
            waits[target.id] = f"waiting for {_names(busy)} to yield {label(target.shares)}"
        if starts := self._starts_in_the_way(target, evictions):
            # The victims could not leave yet, so they serve on.
            waits[target.id] = f"waiting for {_names(starts)} to start"
            self._closed_to_starts.update(device for each in (target, *victims) for device in each.shares)
        elif self._turns.have_yielded(target, evictions):
            self._begin(target, evictions)
        self._reserve(ledger.occupants[target.id], evictions)

    def _starts_in_the_way(self, target: Occupant, evictions: list[Eviction]) -> list[Occupant]:
        """The starts that must end before an awake victim can leave, and that are not victims themselves."""
        victims = {each.victim.id for each in evictions}
        obstacles = {
            other.id: other
            for each in evictions
            if each.victim.awake and not each.victim.moving
            for other in self._ledger.obstacles(each.victim, each.level)
            if other.loading and other.id not in victims and not gives_way(other, target, self._now)
        }
        return list(obstacles.values())

    def _plan_warm_start(self, target: Occupant, *, for_batch: bool = False) -> None:
        """A start that no request waits for goes last, and evicts no model that is in use."""
        if target.waiting_since is not None:
            self._decision.review_by(target.probation_until)
        if not target.can_rise:
            return
        idle = []
        for other in self._ledger.neighbours(target):
            quiet_at = max(other.last_used + other.policy.min_awake_s, held_until(other, target))
            if target.is_spare:
                quiet_at = max(quiet_at, other.last_used + other.in_use_for_s)
            if for_batch:
                # The second term bridges the gap between two lines of another batch.
                between_lines = other.idle_since + _BETWEEN_LINES_S if other.awake else -math.inf
                quiet_at = max(quiet_at, other.last_used + target.batch_quiet_s, between_lines)
            if (other.awake or for_batch) and quiet_at > self._now:
                self._decision.review_by(quiet_at)
            elif not (other.busy or (for_batch and other.awake and other.has_batch)):
                idle.append(other)
        if is_early := target.warm_start_at > self._now:
            self._decision.review_by(target.warm_start_at)
        evictions = None if is_early or target.touches(self._contested) else self._make_room(target, idle)
        unloaded = (each.victim for each in evictions or () if each.level is Level.UNLOADED)
        used_at = max((each.last_used for each in unloaded if not each.is_spare), default=-math.inf)
        if target.is_spare and used_at + UNUSED_AFTER_S > self._now:
            self._decision.review_by(used_at + UNUSED_AFTER_S)
            evictions = None
        if evictions is None:
            self._decision.waits[target.id] = f"waiting for {label(target.shares)} to fall idle"
        else:
            self._begin(target, evictions)
            self._contested.update(target.shares)
            self._claimed.update(eviction.victim.id for eviction in evictions)

    def _sleep_if_idle(self, occupant: Occupant) -> None:
        if occupant.moving or occupant.has_batch or occupant.asked is not None or occupant.id in self._claimed:
            return
        self._decision.review_by(ladder.next_rung_at(occupant, self._now))
        if occupant.holds_ram and not occupant.busy and self._ledger.must_leave_ram(occupant):
            # A sleeper could reach level 2 only by waking, and some engines keep the RAM even there.
            lower = self._ledger.lightest_sleep(occupant) if occupant.awake else None
            self._grant(occupant, Step(occupant.id, lower or Level.UNLOADED, "since another model needs its RAM"))
            return
        goal = ladder.due_level(occupant, self._now)
        level = None if goal is None else ladder.step_towards(self._ledger, occupant, goal)
        if level is None or (level is Level.ACTIVE and occupant.touches(self._contested)):
            return
        detour = " on the way to level 2" if level is Level.ACTIVE else ""
        self._grant(occupant, Step(occupant.id, level, f"after {self._now - occupant.idle_since:.0f} s idle{detour}"))

    def _make_room(self, target: Occupant, neighbours: list[Occupant]) -> list[Eviction] | None:
        if any(target.exclusive or other.exclusive for other in self._ledger.neighbours(target)):
            # Placement never puts these together, so the neighbour is leaving. Wait until it is gone.
            return None
        shortfall = {
            device: missing + self._reserved[device] for device, missing in self._ledger.shortfall(target).items()
        }
        candidates = [
            other for other in neighbours if not (other.immovable or other.paused) and other.id not in self._claimed
        ]
        return choose_victims(self._ledger, shortfall, candidates, self._now, target)

    def _reserve(self, target: Occupant, evictions: list[Eviction]) -> None:
        """Keep from later plans the free memory that the target will need. The ledger has the granted steps already."""
        pending = [each for each in evictions if self._ledger.occupants[each.victim.id] is each.victim]
        for device, share in target.shares.items():
            freed = sum(eviction.frees(device) for eviction in pending)
            self._reserved[device] += max(share - target.held.get(device, 0) - freed, 0)

    def _begin(self, target: Occupant, evictions: list[Eviction]) -> None:
        """Grant the plan's first step, or clear the way for it."""
        now, verb = self._now, "start" if target.level is Level.UNLOADED else "wake"
        if evictions:
            mover, step = evictions[0].victim, self._eviction_step(evictions[0], target, f"to {verb} {target.name}")
        else:
            why = "" if target.waiting_since is None else target.why_waiting
            why = why or ("for a batch" if target.has_batch else "")
            mover, step = target, Step(target.id, Level.ACTIVE, why, overdue=target.overdue_at <= now)
        obstacles = self._ledger.obstacles(mover, step.level)
        for other in obstacles:
            if gives_way(other, target, now):
                self._abandon_start(other, f"to {verb} {target.name}")
        if gives_way(mover, target, now):
            self._abandon_start(mover, f"to {verb} {target.name}")
        elif self._grant(mover, step) and mover is target:
            return
        self._decision.waits.setdefault(target.id, f"waiting for its turn on {label(target.shares)}")
        if target.needs_stillness or obstacles:
            is_long = not target.needs_stillness and any(other.loading for other in obstacles)
            (self._closed_to_starts if is_long else self._closed).update(target.shares, mover.shares)

    def _eviction_step(self, eviction: Eviction, target: Occupant, purpose: str) -> Step:
        victim, policy = eviction.victim, eviction.victim.policy
        if victim.busy and outranks(target, victim):
            is_short = self._now < victim.awake_since + policy.min_awake_s + policy.pause_after_s
            why = f"{purpose}, which has a higher priority"
            return Step(victim.id, eviction.level, why, evicts=True, keeps_place=is_short)
        state = "it had its turn" if victim.busy else f"idle {self._now - victim.idle_since:.0f} s"
        if victim.asked is Level.UNLOADED is eviction.level:
            state = victim.why_asked
        return Step(victim.id, eviction.level, f"{purpose}; {state}", evicts=True)

    def _abandon_start(self, occupant: Occupant, purpose: str) -> None:
        self._decision.steps.append(Step(occupant.id, Level.UNLOADED, f"{purpose}; its start gave way", evicts=True))
        self._ledger.move(occupant, Level.UNLOADED)

    def _grant(self, occupant: Occupant, step: Step) -> bool:
        if occupant.is_led and occupant.awake and not occupant.moving:
            self._decision.yield_to[occupant.id] = step.level
            return False
        if occupant.moving or occupant.touches(self._closed) or self._ledger.obstacles(occupant, step.level):
            return False
        if occupant.level is Level.UNLOADED and occupant.touches(self._closed_to_starts):
            return False
        if step.level is Level.ACTIVE and not self._ledger.fits_now(occupant):
            return False
        self._decision.steps.append(step)
        self._ledger.move(occupant, step.level)
        return True


def _names(occupants: Iterable[Occupant]) -> str:
    return " and ".join(occupant.name for occupant in occupants)
