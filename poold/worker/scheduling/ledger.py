"""A snapshot of the memory that each instance of a host holds. The planner decides from this alone."""

import math
from collections.abc import Iterable, Iterator, Mapping

from attrs import define, evolve, field, frozen

from poold.domain.gpus import HOST_RAM
from poold.domain.models.level import Level
from poold.models.instance import Holdup

Bytes = Mapping[int, int]
"""By device."""


# A model waits at most so many times `priority_hold_s` for models of a higher priority.
_HOLDS = 3


def excess(sizes: Bytes, over: Bytes) -> Bytes:
    return {device: size - over.get(device, 0) for device, size in sizes.items() if size > over.get(device, 0)}


def larger_of(sizes: Bytes, others: Bytes) -> Bytes:
    return {device: max(size, others.get(device, 0)) for device, size in sizes.items()} if others else sizes


@frozen(kw_only=True)
class SleepPolicy:
    level1_after_s: float = 0
    level2_after_s: float = 0
    unload_after_s: float = 0
    min_awake_s: float = 0
    can_sleep: bool = True
    single_process: bool = False
    """It cannot sleep because of its GPU's compute mode."""
    can_level2: bool = True
    can_level1: bool = True
    pause_after_s: float = 0
    pause_levels: tuple[Level, ...] = ()
    """The levels at which it can sleep with its requests kept."""
    priority_hold_s: float = 0


@frozen(kw_only=True)
class Occupant:
    """An instance. While it is `moving`, `level` and `held` are what they will be afterwards."""

    id: str
    name: str
    shares: Bytes
    """Its share of each device while it is awake."""
    grown_to: Bytes = field(factory=dict)
    """What it last held while awake. An engine that has exceeded its share will do so again after a wake."""
    residue: Bytes
    """What it holds while asleep."""
    held: Bytes = field(factory=dict)
    releasing: Bytes = field(factory=dict)
    """What it holds beyond `held` until its move has ended."""
    ram: int = 0
    """The host RAM that level 1 takes."""
    holds_ram: bool = False

    level: Level = Level.UNLOADED
    moving: bool = False
    loading: bool = False
    """The move is a cold start."""
    unloading_start: bool = False
    """The move ends a cold start that has not finished."""
    measures: bool = True
    """Its start measures the free memory, which any other move on its devices would falsify."""
    gathering: bool = False
    """It has its room, but its engine does nothing until the other hosts of its group have theirs."""
    can_rise: bool = False
    """It can be woken or launched now: it is asleep, or its files are ready."""
    inflight: int = 0
    paused: int = 0
    """Those of the requests in flight that its engine keeps while it sleeps."""
    stragglers: int = 0
    """Those of them that were already running when it had to yield."""
    waiting_since: float | None = None
    """Since when it has waited for its GPUs, if requests are waiting."""
    queued: int = 0
    lost_gpu_at: float = float("-inf")
    why_waiting: str = "for a request"
    wanted: bool = False
    """It should start although no request waits."""
    has_batch: bool = False
    """Batch lines run on it or wait for it. They hold off its idle sleep and other batch work, and nothing else."""
    batch_quiet_s: float = 0
    asked: Level | None = None
    """The level that an operator has asked for."""
    why_asked: str = "on request"
    asked_to_pause: bool = False
    is_led: bool = False
    """It is a member of a group, and leaves its GPUs only once rank 0 has decided so."""
    yielding: bool = False
    yielding_since: float = 0
    overdue: bool = False
    """It had waited so long for its present turn that no priority cuts that turn short."""
    probation_until: float = float("-inf")
    """Its start has failed, so until then it starts only as if no request were waiting."""
    warm_start_at: float = float("-inf")
    """Its start has given way, so it is not begun again before then, unless a request waits."""

    awake_since: float = 0
    idle_since: float = 0
    last_used: float = float("-inf")
    in_use_for_s: float = 0
    """For so long after its last request, another is to be expected."""
    is_spare: bool = False
    priority: int = 0
    always_on: bool = False
    exclusive: bool = False
    policy: SleepPolicy = SleepPolicy()

    @property
    def awake(self) -> bool:
        return self.level is Level.ACTIVE

    @property
    def asleep(self) -> bool:
        return self.level in (Level.SLEEP_1, Level.SLEEP_2)

    @property
    def busy(self) -> bool:
        return bool(self.inflight) or self.waiting_since is not None or (self.moving and self.awake)

    @property
    def ram_to_sleep(self) -> int:
        """The host RAM without which it would be unloaded."""
        return self.ram if self.policy.can_sleep and not self.policy.can_level2 else 0

    @property
    def may_take_ram(self) -> bool:
        return self.policy.can_sleep and self.policy.can_level1 and not self.always_on

    @property
    def immovable(self) -> bool:
        return self.always_on and self.awake and self.asked is None

    @property
    def needs_stillness(self) -> bool:
        """Whether it can rise only while nothing else moves on its devices."""
        return (self.level is Level.UNLOADED or self.loading) and (self.measures or self.exclusive)

    @property
    def overdue_at(self) -> float:
        """From then on, no priority keeps it waiting."""
        return math.inf if self.waiting_since is None else self.waiting_since + _HOLDS * self.policy.priority_hold_s

    def is_waited_for(self, now: float) -> bool:
        return self.waiting_since is not None and now >= self.probation_until

    def is_in_line(self, before: float) -> bool:
        """Whether it began to wait for its GPUs before that time, and is waking or able to wake."""
        rising = self.can_rise or (self.moving and self.awake)
        return rising and self.waiting_since is not None and self.waiting_since < before

    def held_at(self, level: Level) -> Bytes:
        if level is Level.UNLOADED:
            return {}
        return larger_of(self.shares, self.grown_to) if level is Level.ACTIVE else self.residue

    def touches(self, devices: Iterable[int]) -> bool:
        return not self.shares.keys().isdisjoint(devices)


@define
class Ledger:
    room: Bytes
    """Each device's total, less the reserve and what other programs use."""
    ram_budget: int
    occupants: dict[str, Occupant]
    single_process: frozenset[int] = frozenset()
    """The devices whose compute mode admits one process. A neighbour there takes all the room, however small it is."""
    _active: dict[str, Occupant] = field(init=False, eq=False, repr=False)
    """The occupants that can affect another. A host may have hundreds more, which are unloaded and not asked for."""
    _near: dict[tuple[int, ...], list[Occupant]] = field(init=False, eq=False, repr=False, factory=dict)
    """Those of them that touch each set of devices, filled on demand."""

    def __attrs_post_init__(self) -> None:
        self._active = {
            each.id: each
            for each in self
            if each.level is not Level.UNLOADED
            or each.waiting_since is not None
            or each.holds_ram
            or each.moving
            or each.loading
        }

    def __iter__(self) -> Iterator[Occupant]:
        return iter(self.occupants.values())

    def neighbours(self, occupant: Occupant) -> list[Occupant]:
        """The other occupants that have a process on one of this occupant's devices."""
        return [other for other in self._sharers(occupant) if other.level is not Level.UNLOADED]

    def movers(self, occupant: Occupant) -> list[Occupant]:
        """The other occupants that are in a transition on one of this occupant's devices."""
        return [other for other in self._sharers(occupant) if other.moving]

    def obstacles(self, occupant: Occupant, level: Level) -> list[Occupant]:
        """The moves in progress that the occupant's move to `level` must not overlap."""
        movers = [other for other in self.movers(occupant) if not other.gathering]
        # vLLM fails a sleep if the whole GPU has less memory free after it than before.
        on_gpus = HOST_RAM not in occupant.shares
        rises, sleeps = on_gpus and level is Level.ACTIVE, on_gpus and level in (Level.SLEEP_1, Level.SLEEP_2)
        return [
            other
            for other in movers
            if (level is Level.ACTIVE and occupant.needs_stillness)
            or (other.measures and (other.loading or other.unloading_start))
            or (rises and other.asleep)
            or (sleeps and (other.awake or other.unloading_start))
        ]

    def _sharers(self, occupant: Occupant) -> list[Occupant]:
        if (devices := tuple(occupant.shares)) not in self._near:
            self._near[devices] = [each for each in self._active.values() if each.touches(devices)]
        return [other for other in self._near[devices] if other.id != occupant.id]

    def shortfall(self, occupant: Occupant) -> dict[int, int]:
        """The bytes to free on each device before the occupant can wake. A negative number is spare room."""
        others, needs = self.neighbours(occupant), occupant.shares
        if occupant.grown_to:
            # The engine has run with its grown size, so that size counts only as far as evictions can free it.
            needs = larger_of(
                needs, {at: min(size, self._most_room(at, others)) for at, size in occupant.grown_to.items()}
            )
        if self.single_process:
            needs = larger_of(needs, {at: self.room[at] for at in self.single_process})
        return {
            device: need + sum(other.held.get(device, 0) for other in others) - self.room.get(device, 0)
            for device, need in needs.items()
            if need
        }

    def fits(self, occupant: Occupant) -> bool:
        return all(missing <= 0 for missing in self.shortfall(occupant).values())

    def fits_now(self, occupant: Occupant) -> bool:
        """Whether it fits without the memory that others are still freeing."""
        movers = self.movers(occupant)
        return all(
            missing + sum(other.releasing.get(device, 0) for other in movers) <= 0
            for device, missing in self.shortfall(occupant).items()
        )

    def rivals(self, occupant: Occupant) -> tuple[str, ...]:
        """The ids of the awake neighbours, if the occupant does not fit beside them."""
        if occupant.awake or self.fits(occupant):
            return ()
        return tuple(other.id for other in self.neighbours(occupant) if other.awake)

    def head_start(self, waiter: Occupant) -> int:
        """The sleeper with the most requests wakes first. It passes each neighbour only once, so none starves."""
        requests = waiter.queued + waiter.paused
        if requests < 2 or not waiter.asleep:
            return 0
        waits = (other.waiting_since for other in self._sharers(waiter) if other.waiting_since is not None)
        return requests if waiter.lost_gpu_at < min(waits, default=math.inf) else 0

    def is_contested(self, waiter: Occupant) -> bool:
        """Whether other sleepers wait too, and there is no room for all."""
        others = [other for other in self._sharers(waiter) if other.asleep and other.waiting_since is not None]
        return waiter.asleep and self._must_take_turns(waiter, others)

    def _must_take_turns(self, occupant: Occupant, rising: list[Occupant]) -> bool:
        return bool(rising) and any(
            missing + sum(other.shares.get(device, 0) - other.held.get(device, 0) for other in rising) > 0
            for device, missing in self.shortfall(occupant).items()
        )

    def holdup(self, occupant: Occupant) -> Holdup:
        if occupant.awake and not occupant.yielding:
            return Holdup.NOTHING
        since = math.inf if occupant.waiting_since is None else occupant.waiting_since
        ahead = [
            other
            for other in self._sharers(occupant)
            if (other.loading or other.is_in_line(before=since))
            and not (other.loading and not other.measures and self.fits(occupant))
        ]
        starts = [other for other in ahead if other.loading or other.level is Level.UNLOADED]
        # A spare's start gives way at once, unless a request waits for it.
        if any(other.waiting_since is not None or not other.is_spare for other in starts):
            return Holdup.A_START
        if starts or occupant.awake or (occupant.moving and occupant.waiting_since is None):
            return Holdup.A_TURN
        return Holdup.A_TURN if self._must_take_turns(occupant, ahead) else Holdup.NOTHING

    def unfit_device(self, occupant: Occupant, *, beside_paused: bool = False) -> tuple[int, int] | None:
        """A device on which no eviction could make room for the occupant, with the most room that it offers."""
        others = self.neighbours(occupant)
        for device, share in occupant.shares.items():
            kept = sum(other.held.get(device, 0) for other in others if other.paused) if beside_paused else 0
            if share and share > (room := self._most_room(device, others) - kept):
                return device, room
        return None

    def _most_room(self, device: int, others: Iterable[Occupant]) -> int:
        kept = sum(other.held.get(device, 0) for other in others if other.immovable)
        return 0 if kept and device in self.single_process else self.room.get(device, 0) - kept

    def lightest_sleep(self, occupant: Occupant, at_least: Level = Level.SLEEP_1) -> Level | None:
        """The sleep level nearest to `at_least` that the occupant's policy and the host's RAM allow."""
        policy = occupant.policy
        if not policy.can_sleep:
            return None
        taken = sum(other.ram for other in self._active.values() if other.holds_ram)
        has_ram = occupant.holds_ram or not occupant.ram or taken + occupant.ram <= self.ram_budget
        level1_fits = has_ram and policy.can_level1 and not self.must_leave_ram(occupant)
        if policy.can_level2 and (at_least is Level.SLEEP_2 or not level1_fits):
            return Level.SLEEP_2
        return Level.SLEEP_1 if level1_fits else None

    def must_leave_ram(self, occupant: Occupant) -> bool:
        """Whether it is a spare whose level 1 would keep a replica, or a spare that holds RAM, from its own."""
        if not (occupant.is_spare and occupant.ram):
            return False

        def goes_first(other: Occupant) -> bool:
            if not other.is_spare:
                return other.holds_ram or (other.may_take_ram and other.ram <= self.ram_budget)
            is_fresher = (other.last_used, other.id) > (occupant.last_used, occupant.id)
            return other.holds_ram and (is_fresher or not occupant.holds_ram)

        return sum(each.ram for each in self._active.values() if goes_first(each)) + occupant.ram > self.ram_budget

    def move(self, occupant: Occupant, level: Level) -> None:
        """Record a transition that has just been granted."""
        self._near.clear()
        self.occupants[occupant.id] = self._active[occupant.id] = evolve(
            occupant,
            level=level,
            moving=True,
            loading=level is Level.ACTIVE and occupant.level is Level.UNLOADED,
            unloading_start=occupant.loading,
            can_rise=False,
            paused=occupant.inflight if level in (Level.SLEEP_1, Level.SLEEP_2) else 0,
            releasing=excess(occupant.held, occupant.held_at(level)),
            held=occupant.held_at(level),
            holds_ram=occupant.holds_ram or level is Level.SLEEP_1,
        )
