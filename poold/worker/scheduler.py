"""Runs the planner after each change, and at the time that the planner asks for. It never polls."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from poold.config.schema import Config
from poold.domain.errors import PoolError
from poold.domain.gpus import Device
from poold.domain.models.level import Level
from poold.sizing.fitting import too_little_room
from poold.util.units import GIB, gib
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.scheduling.decision import Decision
from poold.worker.scheduling.ledger import Ledger, Occupant, SleepPolicy
from poold.worker.scheduling.planner import decide
from poold.worker.views import Footprint, footprint_of, occupant_of, sleep_policy

log = logging.getLogger(__name__)

_RETRY_S = 1
_STEADY = (Phase.ASLEEP, Phase.ACTIVE, Phase.UNLOADED)


class Hardware(Protocol):
    @property
    def devices(self) -> Mapping[int, Device]: ...

    @property
    def ram_bytes(self) -> int: ...


class _View(NamedTuple):
    """An instance's footprint and occupant, each with what it was made from."""

    recorded: object
    footprint: Footprint
    at_rest: object
    occupant: Occupant


class Scheduler:
    def __init__(
        self,
        instances: Mapping[str, Instance],
        hardware: Hardware,
        config: Callable[[], Config],
        now: Callable[[], float],
        decided: Callable[[], None],
    ) -> None:
        self.decision = Decision()
        self.contended = False
        """Some instance waits for a GPU, so the planner must run when any request ends."""
        self.standby_bytes = 0
        """The standbys' RAM, which the sleepers cannot have."""
        self.is_ram_short = False
        self.live: dict[str, Instance] = {}
        """The instances in the ledger. The others are dormant: unloaded and left alone, so that they cost nothing."""
        self.roster = 0
        """Rises when an instance comes, goes, or ceases to be dormant."""
        self.always_on: list[str] = []
        """The instances that no eviction can move, as of the last plan."""
        self.ram_held = 0
        """The host RAM that its sleepers hold or have been granted, as of the last plan."""
        self._instances = instances
        self._added = 0
        self._places: dict[str, int] = {}
        """The order in which the instances came, which breaks the planner's ties."""
        self._hardware = hardware
        self._config = config
        self._now = now
        self._decided = decided
        self._collided: set[str] = set()
        self._views: dict[str, _View] = {}
        self._soon: asyncio.Handle | None = None
        self._later: asyncio.TimerHandle | None = None
        self._stopped = False

    def add(self, instance: Instance) -> None:
        self._places[instance.id] = self._added = self._added + 1
        self.stir(instance.id)

    def remove(self, instance: Instance) -> None:
        for each in (self.live, self._places, self._views):
            each.pop(instance.id, None)
        self._collided.discard(instance.id)
        self.roster += 1
        self.kick()

    def stir(self, instance_id: str) -> None:
        """The instance has changed."""
        if instance_id not in self.live and instance_id in self._places:
            ids = sorted([*self.live, instance_id], key=self._places.__getitem__)
            self.live = {each: self._instances[each] for each in ids}
            self.roster += 1
        self.kick()

    def kick(self) -> None:
        if self._soon is None and not self._stopped:
            self._soon = asyncio.get_running_loop().call_soon(self._run)

    def resume(self) -> None:
        if self._stopped:
            self._stopped, self._soon = False, None
            self.kick()

    def stop(self) -> None:
        self._stopped = True
        for handle in (self._soon, self._later):
            if handle:
                handle.cancel()

    @property
    def ram_budget(self) -> int:
        given = self._config().worker.sleep_ram_gib
        return max((self._hardware.ram_bytes // 2 if given is None else int(given * GIB)) - self.standby_bytes, 0)

    def ledger(self) -> Ledger:
        config, devices = self._config(), self._hardware.devices
        reserve = int(config.worker.reserve_gib * GIB)
        return Ledger(
            room={index: device.total_bytes - reserve - device.foreign_bytes for index, device in devices.items()},
            ram_budget=self.ram_budget,
            occupants={key: self.view_of(instance) for key, instance in self.live.items()},
            single_process=frozenset(index for index, device in devices.items() if device.single_process),
        )

    def view_of(self, instance: Instance) -> Occupant:
        """Most instances of a host are at rest, so their views are kept and not built each time."""
        record, devices, config = instance.record, self._hardware.devices, self._config()
        own = [devices[index] for index in record.assignment.allocation.devices]
        recorded = record.assignment, record.engine, record.sleep, record.adapters, own, config, self.is_ram_short
        at_rest = None
        if self.is_at_rest(instance):
            at_rest = instance.change_count, instance.idle_since, dict(instance.driver.measured)
        kept = self._views.get(instance.id)
        if kept is None or kept.recorded != recorded:
            footprint = footprint_of(instance, devices, config.sleep, is_ram_short=self.is_ram_short)
        elif at_rest and kept.at_rest == at_rest:
            return kept.occupant
        else:
            footprint = kept.footprint
        kept = self._views[instance.id] = _View(recorded, footprint, at_rest, occupant_of(instance, footprint))
        return kept.occupant

    def is_at_rest(self, instance: Instance) -> bool:
        return instance.record.phase in _STEADY and instance.is_left_alone

    def policy_of(self, instance: Instance) -> SleepPolicy:
        return sleep_policy(instance, self._hardware.devices, self._config().sleep, is_ram_short=self.is_ram_short)

    def no_room_for(self, instance: Instance) -> PoolError | None:
        unfit = self.decision.hopeless.get(instance.id)
        return unfit and self.too_little_room(instance, *unfit)

    def too_little_room(self, instance: Instance, index: int, room: int) -> PoolError:
        device = self._hardware.devices[index]
        always_on = [
            other.spec.alias
            for other in self.live.values()
            if other.spec.always_on and other is not instance and index in other.record.assignment.allocation.devices
        ]
        needs = f"{instance.spec.alias!r} needs {gib(device.share(instance.record.assignment.allocation.fraction))}"
        return too_little_room(needs, room, device, always_on, self._config().node.id)

    def act(self, ledger: Ledger, now: float) -> float | None:
        """Run the planner, and pass its decisions to the instances. Return when to run it again."""
        self.decision = decision = decide(ledger, now)
        self.contended = any(
            each.waiting_since is not None
            or each.wanted
            or each.asked is not None
            or (each.has_batch and not each.awake)
            for each in ledger
        )
        self.always_on = [each.id for each in ledger if each.immovable]
        pinning = [step.instance for step in decision.steps if step.level is Level.SLEEP_1]
        self.ram_held = sum(each.ram for each in ledger if each.holds_ram or each.id in pinning)
        self._collided |= decision.colliding
        for step in decision.steps:
            instance = self._instances[step.instance]
            instance.grant(step)
            if step.level is Level.ACTIVE and instance.id in self._collided:
                self._collided.remove(instance.id)
                instance.stats.collisions.add(1, now)
                instance.stats.turn_waits_s.add(now - (ledger.occupants[instance.id].waiting_since or now), now)
        for instance in map(self._instances.__getitem__, ledger.occupants):
            if instance.id in decision.settled and instance.asked is not None:
                instance.settle(ledger.occupants[instance.id].level)
            instance.set_yielding(instance.id in decision.yielding, overtime=instance.id in decision.overtime)
            instance.span.planned(decision.yield_to.get(instance.id))
            # Requests are refused only after the files have been read, since those may give the instance a share that
            # fits.
            if ledger.occupants[instance.id].can_rise and (error := self.no_room_for(instance)):
                instance.slots.revoke_held(error)
                if instance.asked is None:
                    instance.slots.refuse_all(error)
                    instance.changes.announce()
            if instance.record.phase is Phase.UNLOADED and instance.is_left_alone:
                del self.live[instance.id]
        return decision.review_at

    def _run(self) -> None:
        self._soon = None
        now = self._now()
        try:
            review_at = self.act(self.ledger(), now)
        except Exception:
            log.exception("Scheduling failed, and runs again in %d s.", _RETRY_S)
            review_at = now + _RETRY_S
        if self._later:
            self._later.cancel()
        if review_at is not None:
            # Timers have a resolution of a millisecond, and may fire that much early.
            self._later = asyncio.get_running_loop().call_later(review_at - now + 0.001, self.kick)
        self._decided()
