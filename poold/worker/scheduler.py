"""Runs the planner after each change, and at the time that the planner asks for. It never polls."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Protocol

from poold.config.schema import Config, SleepConfig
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
from poold.worker.views import occupant_of, sleep_policy

log = logging.getLogger(__name__)

_RETRY_S = 1


class Hardware(Protocol):
    @property
    def devices(self) -> Mapping[int, Device]: ...

    @property
    def ram_bytes(self) -> int: ...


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
        self._instances = instances
        self._hardware = hardware
        self._config = config
        self._now = now
        self._decided = decided
        self._collided: set[str] = set()
        self._resting: dict[str, tuple[object, Occupant]] = {}
        self._soon: asyncio.Handle | None = None
        self._later: asyncio.TimerHandle | None = None
        self._stopped = False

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

    def ledger(self) -> Ledger:
        config, devices = self._config(), self._hardware.devices
        reserve, sleep_ram_gib = int(config.worker.reserve_gib * GIB), config.worker.sleep_ram_gib
        ram = self._hardware.ram_bytes // 2 if sleep_ram_gib is None else int(sleep_ram_gib * GIB)
        return Ledger(
            room={index: device.total_bytes - reserve - device.foreign_bytes for index, device in devices.items()},
            ram_budget=max(ram - self.standby_bytes, 0),
            occupants=self._occupants(devices, config.sleep),
            single_process=frozenset(index for index, device in devices.items() if device.single_process),
        )

    def _occupants(self, devices: Mapping[int, Device], defaults: SleepConfig) -> dict[str, Occupant]:
        """Most instances of a host are at rest, so their views are kept and not built each time."""
        occupants, earlier, self._resting = {}, self._resting, {}
        for instance_id, instance in self._instances.items():
            inputs = _inputs_at_rest(instance, devices, defaults)
            kept = earlier.get(instance_id)
            if inputs is None or kept is None or kept[0] != inputs:
                kept = inputs, occupant_of(instance, devices, defaults)
            self._resting[instance_id], occupants[instance_id] = kept, kept[1]
        return occupants

    def policy_of(self, instance: Instance) -> SleepPolicy:
        return sleep_policy(instance, self._hardware.devices, self._config().sleep)

    def no_room_for(self, instance: Instance) -> PoolError | None:
        if instance.id not in self.decision.hopeless:
            return None
        index, room = self.decision.hopeless[instance.id]
        device = self._hardware.devices[index]
        always_on = [
            other.spec.alias
            for other in self._instances.values()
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
        self._collided = {each for each in self._collided if each in self._instances} | decision.colliding
        for step in decision.steps:
            instance = self._instances[step.instance]
            instance.grant(step)
            if step.level is Level.ACTIVE and instance.id in self._collided:
                self._collided.remove(instance.id)
                instance.stats.collisions.add(1, now)
                instance.stats.turn_waits_s.add(now - (ledger.occupants[instance.id].waiting_since or now), now)
        for instance in self._instances.values():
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


def _inputs_at_rest(instance: Instance, devices: Mapping[int, Device], defaults: SleepConfig) -> object:
    """All that can change the view of an instance of which nothing is asked. None for any other instance."""
    record, slots, driver = instance.record, instance.slots, instance.driver
    if record.phase is not Phase.ASLEEP:
        return (record.assignment, instance.idle_since, defaults) if instance.is_dormant else None
    is_asked = instance.needed or instance.step or instance.asked is not None or record.leaving or instance.turn.urgent
    if is_asked or slots.held or slots.background or slots.batch.has_work or driver.exited or record.assignment.member:
        return None
    own = [devices[index] for index in record.assignment.allocation.devices]
    since = instance.entered_at, instance.idle_since
    asked = instance.why_asked, instance.asked_to_pause, instance.turn.yielding, slots.batch.quiet_s
    return record.assignment, record.sleep, since, asked, dict(driver.measured), own, defaults
