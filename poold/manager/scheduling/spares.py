"""Where a model that keeps colliding gets a spare: a sleeping replica that serves while its usual GPU is taken.

A GPU has room for only a few sleepers, so models compete for those places. The factors here were chosen with the
simulator, on the first half of the trace in docs/developing/simulate.md.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from poold.manager.scheduling.placement import Offer, Site
from poold.models.instance import InstanceReport, Status
from poold.models.spec import ModelSpec
from poold.sizing.fitting import DeviceSpace

QUIET_HEAT = 0.01
# A model's second replica is worth the model's heat, and each further one this share of the one before.
_NEXT_REPLICA = 0.25
# Without its last replica, even a quiet model's next request needs a cold start.
_LAST_REPLICA, _LAST_AT_LEAST = 12, 0.02
# A spare takes a sleeper's place only if it is worth this many times more, so that the two do not trade places.
_MARGIN = 2
# Other models' need for a GPU weighs at least this much, since a spare's start takes the GPU from them.
_START_COST = 0.3
# A GPU that is needed more than this is hardly ever quiet for the length of a start.
_MOST_PRESSURE = 0.8


class Opening(NamedTuple):
    """Devices of one host that could take a spare."""

    cost: float
    devices: tuple[int, ...]
    displaced: tuple[InstanceReport, ...]


class SpareFinder:
    def __init__(self, sites: Collection[Site], needed: Callable[[InstanceReport], float]) -> None:
        """`needed` says how many replicas an instance's model must keep."""
        self._sites = sites
        self._needed = needed
        self._heat: dict[str, float] = {}
        self._loaded: Counter[str] = Counter()
        for each in (each for site in sites for each in site.staying if not each.follows):
            self._heat[each.model] = self._heat.get(each.model, 0) + each.heat
            self._loaded[each.model] += bool(each.pid) and each.status is Status.RUNNING

    def openings(self, spec: ModelSpec, count: int, share: int) -> dict[str, Opening]:
        """By worker: its best `count` devices for a spare that takes `share` of each."""
        worth, found = self._worth(spec.alias, self._loaded[spec.alias] + 1), {}
        for site in self._sites:
            spaces = (each for each in site.spaces if not spec.gpu_id or each.device.index in spec.gpu_id)
            single = (self._opening(each, share, worth) for each in spaces if spec.alias not in each.models)
            if len(best := sorted(filter(None, single))[:count]) == count:
                costs, devices, displaced = zip(*best, strict=True)
                found[site.id] = Opening(sum(costs), sum(devices, ()), sum(displaced, ()))
        return found

    def is_spare(self, instance: InstanceReport) -> bool:
        return not instance.member and self._loaded[instance.model] > max(self._needed(instance), 1)

    def _opening(self, space: DeviceSpace, share: int, worth: float) -> Opening | None:
        loss, displaced = 0.0, []
        tenants = [each for each in space.tenants if each.pid or each.status is Status.STARTING]
        if space.is_full_of_sleepers(share):
            idle = [each for each in tenants if each.status is Status.RUNNING and not (each.load or each.always_on)]
            displaced = sorted(idle, key=self._loss)[:1]
            if not displaced or (loss := self._loss(displaced[0])) * _MARGIN > worth:
                return None
            tenants.remove(displaced[0])
        pressure = sum(map(self._pressure, _turn_takers(space, share, tenants)))
        if pressure >= _MOST_PRESSURE or any(each.status is Status.STARTING for each in tenants):
            return None
        return Opening(loss + pressure * max(worth, _START_COST), (space.device.index,), tuple(displaced))

    def _worth(self, model: str, nth: int) -> float:
        heat = self._heat.get(model, 0)
        return heat * _NEXT_REPLICA ** (nth - 2) if nth > 1 else heat * _LAST_REPLICA + _LAST_AT_LEAST

    def _loss(self, instance: InstanceReport) -> float:
        return self._worth(instance.model, self._loaded[instance.model] if self.is_spare(instance) else 1)

    def _pressure(self, instance: InstanceReport) -> float:
        """How much its model needs this GPU. A model with other replicas can step aside."""
        return self._heat.get(instance.model, 0) / max(self._loaded[instance.model], 1)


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
