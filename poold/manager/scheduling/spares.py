"""Where a spare goes, and when it ends. It is a sleeping replica that serves while its model's usual GPU is taken.

A GPU has room for only a few sleepers, so models compete for those places. The factors here were chosen with the
simulator, on the first half of the trace in docs/developing/simulate.md.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from poold.manager.scheduling.lineup import Lineup, is_ready, is_unused
from poold.manager.scheduling.placement import Offer, Site
from poold.models.instance import UNUSED_AFTER_S, InstanceReport, Status
from poold.models.spec import ModelSpec
from poold.sizing.fitting import DeviceSpace
from poold.util.units import GIB

MOST_SPARES = 3
"""For a model without `max_replicas`."""
QUIET_HEAT = 0.01
# About the host RAM of an engine's processes for each GPU, without the weights.
_ENGINE_RAM = 4 * GIB
# A model's second replica is worth the model's heat, and each further one this share of the one before.
_NEXT_REPLICA = 0.2
# Without its last replica, even a quiet model's next request needs a cold start.
_LAST_REPLICA, _LAST_AT_LEAST = 12, 0.08
# A spare takes a sleeper's place only if it is worth this many times more, so that the two do not trade places.
_MARGIN = 2
# Other models' need for a GPU weighs at least this much, since a spare's start takes the GPU from them.
_START_COST = 0.3
# A GPU that is busier than this is hardly ever quiet for the length of a start.
_MOST_BUSY = 0.8
# A spare that has been unloaded stays this long, so that another is not tried at once.
_RETRY_S = 600
_MUST_START_WITHIN_S = 3600


class Opening(NamedTuple):
    """Devices of one host that could take a spare."""

    cost: float
    devices: tuple[int, ...]
    displaced: tuple[InstanceReport, ...]


class SpareFinder:
    def __init__(self, sites: Collection[Site], needed: Callable[[InstanceReport], float], now: float) -> None:
        """`needed` says how many replicas an instance's model must keep."""
        self._sites = sites
        self._needed = needed
        self._now = now
        self._heat: dict[str, float] = {}
        self._used_at: dict[str, float] = {}
        self._loaded: Counter[tuple[str, str]] = Counter()
        instances = [each for site in sites for each in site.staying if not each.follows]
        replaced = {each.replaces for each in instances}
        for each in instances:
            self._heat[each.model] = self._heat.get(each.model, 0) + each.heat
            self._used_at[each.model] = max(self._used_at.get(each.model, 0), each.last_used or each.created_at)
            self._loaded[_kind(each)] += bool(each.pid) and each.status is Status.RUNNING and each.id not in replaced

    def openings(
        self, spec: ModelSpec, like: InstanceReport, share: int, shunned: Collection[str]
    ) -> dict[str, Opening]:
        """By worker: its best devices for a spare that takes `share` of each."""
        worth, found = self._worth(spec.alias, self._loaded[_kind(like)] + 1), {}
        count = len(like.allocation.devices)
        sites = (each for each in self._sites if each.id not in shunned)
        for site in (each for each in sites if spec.max_replicas or _can_afford(each, spec, like)):
            spaces = (each for each in site.spaces if not spec.gpu_id or each.device.index in spec.gpu_id)
            single = (self._opening(each, share, worth) for each in spaces if spec.alias not in each.models)
            if len(best := sorted(filter(None, single))[:count]) == count:
                costs, devices, displaced = zip(*best, strict=True)
                found[site.id] = Opening(sum(costs), sum(devices, ()), sum(displaced, ()))
        return found

    def is_dispensable(self, instance: InstanceReport) -> bool:
        return not instance.member and self._loaded[_kind(instance)] > max(self._needed(instance), 1)

    def _may_unload(self, instance: InstanceReport) -> bool:
        is_forgotten = self._now - self._used_at.get(instance.model, self._now) >= UNUSED_AFTER_S
        is_idle = instance.status is Status.RUNNING and not (instance.load or instance.always_on)
        return is_idle and (is_forgotten or self.is_dispensable(instance))

    def _opening(self, space: DeviceSpace, share: int, worth: float) -> Opening | None:
        loss, displaced = 0.0, []
        tenants = [each for each in space.tenants if each.pid or each.status is Status.STARTING]
        if any(each.status is Status.STARTING for each in tenants):
            return None
        sleepless = (each for each in tenants if not (each.can_sleep or each.always_on or self._may_unload(each)))
        if share + space.device.share(sum(each.allocation.fraction for each in sleepless)) > space.room:
            return None
        if space.is_full_of_sleepers(share):
            displaced = sorted(filter(self._may_unload, tenants), key=self._loss)[:1]
            if not displaced or (loss := self._loss(displaced[0])) * _MARGIN > worth:
                return None
            tenants.remove(displaced[0])
        rivals = _turn_takers(space, share, tenants)
        if sum(each.busy_share for each in rivals) >= _MOST_BUSY:
            return None
        pressure = sum(map(self._pressure, rivals))
        return Opening(loss + pressure * max(worth, _START_COST), (space.device.index,), tuple(displaced))

    def _worth(self, model: str, nth: int) -> float:
        heat = self._heat.get(model, 0)
        return heat * _NEXT_REPLICA ** (nth - 2) if nth > 1 else heat * _LAST_REPLICA + _LAST_AT_LEAST

    def _loss(self, instance: InstanceReport) -> float:
        return self._worth(instance.model, self._loaded[_kind(instance)] if self.is_dispensable(instance) else 1)

    def _pressure(self, instance: InstanceReport) -> float:
        """How much its model needs this GPU. With other replicas, it comes less often, and can step aside."""
        return self._heat.get(instance.model, 0) / max(self._loaded[_kind(instance)], 1) ** 2


def _kind(instance: InstanceReport) -> tuple[str, str]:
    """A canary, or an instance with an older spec, cannot stand in for the others."""
    return instance.model, instance.spec_hash


def _can_afford(site: Site, spec: ModelSpec, like: InstanceReport) -> bool:
    """Whether the host has the RAM and the disk for one more spare that nobody has asked for."""
    if (room := site.report.spare_room) is None or not site.has_gpus:
        return False
    spares = spares_on([site])
    # A spare that is starting may yet have to take its RAM, and its weights to land on the disk.
    coming = [like, *(each for each in spares if each.status is Status.STARTING)]
    # A spare that cannot use level 2 is unloaded, unless all others could be at level 1 beside it.
    weights = sum(map(_level1_ram, (like, *site.staying))) if like.ram_to_sleep else 0
    if _process_ram([like, *spares]) + weights > room.ram_bytes or _process_ram(coming) > room.free_ram_bytes:
        return False
    if not spec.is_from_hub or spec.hub_id in site.report.cached_models:
        return True
    return max(sum(each.profile.weights_bytes for each in coming if each.profile), 1) <= room.disk_bytes


def _level1_ram(instance: InstanceReport) -> int:
    may_sleep = instance.pid and instance.can_sleep and not instance.always_on
    return instance.ram_to_sleep or (instance.profile.weights_bytes if instance.profile and may_sleep else 0)


def _process_ram(instances: Iterable[InstanceReport]) -> int:
    return sum(len(each.allocation.devices) for each in instances) * _ENGINE_RAM


def spares_on(sites: Iterable[Site]) -> list[InstanceReport]:
    return [each for site in sites for each in site.staying if each.spare and not each.member]


def tend_spares(lineup: Lineup) -> None:
    """A spare is never replaced or moved. It stops, or takes the place of a replica that has no engine."""
    for each in list(lineup.spares):
        if why := lineup.why_outdated(each):
            lineup.drop(each, why)
    for each in filter(_is_loaded, lineup.next_in_line(lineup.spares)):
        if len(lineup.current) >= max(lineup.replicas, 1):
            if not (unloaded := next(filter(is_unused, lineup.current), None)):
                break
            lineup.drop(unloaded, "a spare has taken its place")
        lineup.spares.remove(each)
        lineup.current.append(each)
    for each in list(lineup.spares):
        if why := why_unfit(each, lineup.snapshot.sites[each.worker_id]) or _why_useless(each, lineup.snapshot.now):
            lineup.drop(each, why)


def _is_loaded(instance: InstanceReport) -> bool:
    return is_ready(instance) and instance.pid is not None


def _why_useless(spare: InstanceReport, now: float) -> str | None:
    age_s = now - spare.created_at
    if is_unused(spare) and age_s >= _RETRY_S:
        return "the spare has been unloaded"
    if spare.status is Status.STARTING and not (spare.pid or spare.load) and age_s >= _MUST_START_WITHIN_S:
        return "the spare has found no time to start"
    return None


def why_unfit(spare: InstanceReport, site: Site) -> str | None:
    """Why the host should not keep this spare, and get no other of its model for some hours."""
    if spare.status is Status.ERROR or spare.stranded:
        return "the spare has failed"
    room = site.report.spare_room
    return f"{site.id} needs the spare's RAM" if room and room.free_ram_bytes < 0 else None


def shares_a_device(instance: InstanceReport, offer: Offer) -> bool:
    parts = (each for each in (offer, *offer.others) if each.site.id == instance.worker_id)
    return any(not set(each.fit.devices).isdisjoint(instance.allocation.devices) for each in parts)


def is_roomy(offer: Offer) -> bool:
    spaces = (each for each in offer.spaces if each.device.index in offer.fit.devices)
    return have_room_for_all(spaces, offer.fit.allocation.fraction)


def have_room_for_all(spaces: Iterable[DeviceSpace], new_fraction: float = 0, without: Collection[str] = ()) -> bool:
    """Whether all their tenants, and a new one, could be awake at once."""
    for space in spaces:
        fractions = (each.allocation.fraction for each in space.tenants if not (each.always_on or each.id in without))
        if sum(map(space.device.share, (new_fraction, *fractions))) > space.room:
            return False
    return True


def _turn_takers(space: DeviceSpace, share: int, tenants: Iterable[InstanceReport]) -> list[InstanceReport]:
    """The tenants that would take turns with a new one: none, if all that are in use fit beside it."""
    evictable = [each for each in tenants if not each.always_on]
    in_use = sum(each.allocation.fraction for each in evictable if each.heat >= QUIET_HEAT)
    return evictable if share + space.device.share(in_use) > space.room else []


def heat_at(offer: Offer) -> float:
    """The heat of the models that would take turns with the new instance.

    The offer's rank tells only who is awake at this moment, and between two turns nobody is.
    """
    rivals = {
        each.id: each.heat
        for space in offer.spaces
        if space.device.index in offer.fit.devices
        for each in _turn_takers(space, space.device.share(offer.fit.allocation.fraction), space.tenants)
    }
    return max(sum(rivals.values()), offer.rank.heat)
