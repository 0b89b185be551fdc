"""How many replicas of a model the load calls for.

It never stops an engine. Replicas beyond its number are marked as spare, get no requests while the others have
slots, and so go down the idle ladder by themselves.
"""

import math
from collections.abc import Sequence

from attrs import evolve, frozen

from poold.config.schema import ManagerConfig
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec

# Scale down only if the remaining replicas would be at most this full, so that the count does not flap.
_SCALE_DOWN_BELOW = 0.7


@frozen(kw_only=True)
class Scale:
    replicas: int
    needed_at: float
    """The last time at which the load needed all these replicas."""
    over_since: float | None = None
    """Since when the awake replicas have had too few slots."""
    awake: int = 0
    """While the overload lasts, how many should be awake."""

    def is_settled(self, spec: ModelSpec) -> bool:
        """Whether the scale stays as it is until the load changes."""
        return self.replicas == spec.min_replicas and self.over_since is None


def rescale(
    before: Scale | None,
    spec: ModelSpec,
    instances: Sequence[InstanceReport],
    now: float,
    config: ManagerConfig,
) -> Scale:
    load = sum(each.load for each in instances)
    awake = sum(each.awake for each in instances)
    scale = before or Scale(replicas=awake, needed_at=now)
    replicas = min(max(scale.replicas, spec.min_replicas), spec.most_replicas)
    needed = min(math.ceil(load / spec.slots), spec.most_replicas)

    if needed > max(awake, 1) or needed > replicas:
        over_since = now if scale.over_since is None else scale.over_since
        lasting = now - over_since >= config.scale_up_after_s
        return Scale(
            replicas=max(replicas, needed) if lasting else replicas,
            needed_at=now,
            over_since=over_since,
            awake=needed if lasting else 0,
        )
    if replicas == spec.min_replicas or load > (replicas - 1) * spec.slots * _SCALE_DOWN_BELOW:
        return Scale(replicas=replicas, needed_at=now)
    if now - scale.needed_at >= config.scale_down_after_s:
        return Scale(replicas=replicas - 1, needed_at=now)
    return Scale(replicas=replicas, needed_at=scale.needed_at)


def on_demand(before: Scale | None, now: float) -> Scale:
    """A request waits for a model that has no instance."""
    scale = before or Scale(replicas=1, needed_at=now)
    return evolve(scale, replicas=max(scale.replicas, 1), needed_at=now)
