"""Decides, from a ledger and the time, which transitions begin now.

Each waiting instance gets a full plan, the oldest first. Its victims, and the room that they free, are reserved against
later waiters. Only a plan's first step is granted. The rest is planned again after that step, from what the GPU then
really holds, so nothing has to be undone after a crash or when a client leaves.
"""

from collections import Counter
from collections.abc import Iterable

from attrs import define, evolve, field, frozen

from poold.domain.gpus import label
from poold.domain.models.instance import Level
from poold.worker.scheduling import ladder
from poold.worker.scheduling.eviction import Eviction, choose_victims, protected_until
from poold.worker.scheduling.ledger import Ledger, Occupant

_IN_USE_S = 60


@frozen
class Step:
    instance: str
    level: Level
    why: str
    evicts: bool = False


@define
class Decision:
    steps: list[Step] = field(factory=list)
    yielding: set[str] = field(factory=set)
    """The instances that must stop admitting requests."""
    waits: dict[str, str] = field(factory=dict)
    """Why an instance cannot be awake yet."""
    colliding: set[str] = field(factory=set)
    """The instances that evict a neighbour which is in use."""
    hopeless: dict[str, tuple[int, int]] = field(factory=dict)
    """The instances that no eviction can make room for, each with the device and its room."""
    settled: set[str] = field(factory=set)
    """The instances that are as near as they can get to the level that an operator asked for."""
    review_at: float | None = None
    """When to decide again, even if nothing has happened."""


def decide(ledger: Ledger, now: float) -> Decision:
    return _Planner(evolve(ledger, occupants=dict(ledger.occupants)), now).plan()


class _Planner:
    def __init__(self, ledger: Ledger, now: float) -> None:
        self._ledger = ledger
        self._now = now
        self._decision = Decision()
        self._closed = {device for each in ledger if each.moving for device in each.shares}
        """The devices that have a transition in progress, or are reserved for an earlier plan."""
        self._contested: set[int] = set()
        self._reserved: Counter[int] = Counter()
        self._claimed: set[str] = set()

    def plan(self) -> Decision:
        ledger = self._ledger
        for each in list(ledger):
            if not each.awake and (hopeless := ledger.unfit_device(each)):
                self._decision.hopeless[each.id] = hopeless
            if each.asked is not None:
                self._move_as_asked(each, each.asked)
        candidates = [each for each in ledger if each.id not in self._decision.hopeless and each.asked is None]
        waiters = [each for each in candidates if each.waiting_since is not None]
        for each in sorted(waiters, key=lambda each: each.waiting_since or 0):
            self._plan_wake(ledger.occupants[each.id])
        for each in candidates:
            if each.wanted and each.waiting_since is None:
                self._plan_warm_start(ledger.occupants[each.id])
        for each in [each for each in ledger if each.level is not Level.UNLOADED]:
            self._sleep_if_idle(each)
        return self._decision

    def _move_as_asked(self, occupant: Occupant, goal: Level) -> None:
        self._decision.yielding.add(occupant.id)
        if occupant.moving or occupant.inflight:
            return
        level = ladder.step_towards(self._ledger, occupant, goal)
        if level is None:
            self._decision.settled.add(occupant.id)
        else:
            self._grant(occupant, level, "on request")
            self._closed.update(occupant.shares)

    def _plan_wake(self, target: Occupant) -> None:
        if not target.can_rise:
            return
        self._contested.update(target.shares)
        self._claimed.add(target.id)
        evictions = self._make_room(target, self._ledger.neighbours(target))
        if evictions is None:
            self._decision.waits[target.id] = f"waiting for its turn on {label(target.shares)}"
            return
        victims = [eviction.victim for eviction in evictions]
        self._reserve(target, evictions)
        if any(each.awake and (each.busy or self._now - each.last_used < _IN_USE_S) for each in victims):
            self._decision.colliding.add(target.id)
        if busy := [victim for victim in victims if victim.awake and victim.busy]:
            self._decision.waits[target.id] = f"waiting for {_names(busy)} to yield {label(target.shares)}"
        due_at = max((protected_until(victim, self._now) for victim in victims), default=self._now)
        if due_at > self._now:
            self._review_at(due_at)
            return
        self._decision.yielding.update(victim.id for victim in victims)
        if not any(victim.inflight for victim in victims):
            self._begin(target, evictions)
            self._closed.update(device for each in (target, *victims) for device in each.shares)

    def _plan_warm_start(self, target: Occupant) -> None:
        """A start that no request waits for goes last, and evicts no model that is in use."""
        if not target.can_rise:
            return
        idle = []
        for other in self._ledger.neighbours(target):
            quiet_at = other.last_used + other.policy.min_awake_s
            if other.awake and quiet_at > self._now:
                self._review_at(quiet_at)
            elif not other.busy:
                idle.append(other)
        evictions = None if target.touches(self._contested) else self._make_room(target, idle)
        if evictions is None:
            self._decision.waits[target.id] = f"waiting for {label(target.shares)} to fall idle"
        else:
            self._begin(target, evictions)

    def _sleep_if_idle(self, occupant: Occupant) -> None:
        if occupant.moving or occupant.asked is not None or occupant.id in self._claimed:
            return
        self._review_at(ladder.next_rung_at(occupant, self._now))
        goal = ladder.due_level(occupant, self._now)
        level = None if goal is None else ladder.step_towards(self._ledger, occupant, goal)
        if level is None or (level is Level.ACTIVE and occupant.touches(self._contested)):
            return
        detour = " on the way to level 2" if level is Level.ACTIVE else ""
        self._grant(occupant, level, f"after {self._now - occupant.idle_since:.0f} s idle{detour}")

    def _make_room(self, target: Occupant, neighbours: list[Occupant]) -> list[Eviction] | None:
        if any(target.exclusive or other.exclusive for other in self._ledger.neighbours(target)):
            # Placement never puts these together, so the neighbour is leaving. Wait until it is gone.
            return None
        shortfall = {
            device: missing + self._reserved[device] for device, missing in self._ledger.shortfall(target).items()
        }
        candidates = [other for other in neighbours if not other.immovable and other.id not in self._claimed]
        return choose_victims(self._ledger, shortfall, candidates, self._now)

    def _reserve(self, target: Occupant, evictions: list[Eviction]) -> None:
        self._claimed.update(eviction.victim.id for eviction in evictions)
        for device, share in target.shares.items():
            freed = sum(eviction.frees(device) for eviction in evictions)
            self._reserved[device] += max(share - target.held.get(device, 0) - freed, 0)

    def _begin(self, target: Occupant, evictions: list[Eviction]) -> None:
        if not target.touches(self._closed):
            if evictions:
                victim, level = evictions[0].victim, evictions[0].level
                state = "it had its turn" if victim.busy else f"idle {self._now - victim.idle_since:.0f} s"
                verb = "start" if target.level is Level.UNLOADED else "wake"
                self._grant(victim, level, f"to {verb} {target.name}; {state}", evicts=True)
            else:
                self._grant(
                    target, Level.ACTIVE, "" if target.waiting_since is None or target.always_on else "for a request"
                )
                return
        self._decision.waits.setdefault(target.id, f"waiting for its turn on {label(target.shares)}")

    def _grant(self, occupant: Occupant, level: Level, why: str, *, evicts: bool = False) -> None:
        if not occupant.touches(self._closed):
            self._decision.steps.append(Step(occupant.id, level, why, evicts))
            self._ledger.move(occupant, level)
            self._closed.update(occupant.shares)

    def _review_at(self, moment: float | None) -> None:
        if moment is not None and moment < (self._decision.review_at or float("inf")):
            self._decision.review_at = moment


def _names(occupants: Iterable[Occupant]) -> str:
    return " and ".join(occupant.name for occupant in occupants)
