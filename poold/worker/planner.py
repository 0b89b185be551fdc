"""Decides, from a ledger and the time, which transitions begin now.

Each waiter gets a whole plan, the oldest first: its victims, and the room that they leave, are closed to all
younger ones. Only a plan's first step is granted. The rest is planned again once that step has ended, with
what the GPU then really holds, so that a crash or a client who leaves needs no undoing.
"""

from collections import Counter
from collections.abc import Iterable

from attrs import define, evolve, field, frozen

from poold.domain.gpus import label
from poold.domain.instance import Level
from poold.worker import ladder
from poold.worker.eviction import Eviction, choose_victims, protected_until
from poold.worker.ledger import Ledger, Occupant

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
    """These admit no more requests."""
    waits: dict[str, str] = field(factory=dict)
    """Why an instance cannot be awake yet."""
    colliding: set[str] = field(factory=set)
    """These displace a neighbour that is in use."""
    hopeless: dict[str, tuple[int, int]] = field(factory=dict)
    """These would not fit whoever was evicted: the device, and the room on it."""
    settled: set[str] = field(factory=set)
    """These are as near as they can get to the level that was asked for."""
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
        """Devices with a transition under way, or owed to an earlier plan."""
        self._awaited: set[int] = set()
        self._reserved: Counter[int] = Counter()
        self._spoken_for: set[str] = set()

    def plan(self) -> Decision:
        ledger = self._ledger
        for each in list(ledger):
            if not each.awake and (hopeless := ledger.hopeless_on(each)):
                self._decision.hopeless[each.id] = hopeless
            if each.asked is not None:
                self._obey(each, each.asked)
        risers = [each for each in ledger if each.id not in self._decision.hopeless and each.asked is None]
        waiters = [each for each in risers if each.waiting_since is not None]
        for each in sorted(waiters, key=lambda each: each.waiting_since or 0):
            self._raise(ledger.occupants[each.id])
        for each in risers:
            if each.wanted and each.waiting_since is None:
                self._raise_unasked(ledger.occupants[each.id])
        for each in list(ledger):
            self._sink(each)
        return self._decision

    def _obey(self, occupant: Occupant, goal: Level) -> None:
        self._decision.yielding.add(occupant.id)
        if occupant.moving or occupant.inflight:
            return
        level = ladder.step_towards(self._ledger, occupant, goal)
        if level is None:
            self._decision.settled.add(occupant.id)
        else:
            self._grant(occupant, level, "on request")
            self._closed.update(occupant.shares)

    def _raise(self, target: Occupant) -> None:
        if not target.can_rise:
            return
        self._awaited.update(target.shares)
        self._spoken_for.add(target.id)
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

    def _raise_unasked(self, target: Occupant) -> None:
        """A start that nobody awaits goes last, and disturbs no model that is in use."""
        if not target.can_rise:
            return
        idle = []
        for other in self._ledger.neighbours(target):
            quiet_at = other.last_used + other.policy.min_awake_s
            if other.awake and quiet_at > self._now:
                self._review_at(quiet_at)
            elif not other.busy:
                idle.append(other)
        evictions = None if target.touches(self._awaited) else self._make_room(target, idle)
        if evictions is None:
            self._decision.waits[target.id] = f"waiting for {label(target.shares)} to fall idle"
        else:
            self._begin(target, evictions)

    def _sink(self, occupant: Occupant) -> None:
        if occupant.moving or occupant.asked is not None or occupant.id in self._spoken_for:
            return
        self._review_at(ladder.next_rung_at(occupant, self._now))
        goal = ladder.due_level(occupant, self._now)
        level = None if goal is None else ladder.step_towards(self._ledger, occupant, goal)
        if level is None or (level is Level.ACTIVE and occupant.touches(self._awaited)):
            return
        detour = " on the way to level 2" if level is Level.ACTIVE else ""
        self._grant(occupant, level, f"after {self._now - occupant.idle_since:.0f} s idle{detour}")

    def _make_room(self, target: Occupant, neighbours: list[Occupant]) -> list[Eviction] | None:
        if any(target.exclusive or other.exclusive for other in self._ledger.neighbours(target)):
            # Such a neighbour is on its way out, or the two would not have been placed together.
            return None
        shortfall = {
            device: missing + self._reserved[device] for device, missing in self._ledger.shortfall(target).items()
        }
        candidates = [other for other in neighbours if not other.immovable and other.id not in self._spoken_for]
        return choose_victims(self._ledger, shortfall, candidates, self._now)

    def _reserve(self, target: Occupant, evictions: list[Eviction]) -> None:
        self._spoken_for.update(eviction.victim.id for eviction in evictions)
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
