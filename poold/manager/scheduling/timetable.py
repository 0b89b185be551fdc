"""Whether the models that must be awake at one time fit into the pool together."""

import time
from collections.abc import Callable, Collection, Iterable

from attrs import evolve

from poold.domain.models.hours import are_open, beginnings
from poold.manager.scheduling.groups import assignments_for
from poold.manager.scheduling.placement import Site, Survey, place
from poold.models.instance import Assignment, InstanceReport
from poold.models.spec import ModelSpec

_MOST_NAMED = 5


class Timetable:
    def __init__(
        self, specs: Iterable[ModelSpec], survey: Callable[[ModelSpec], Survey], sites: Collection[Site]
    ) -> None:
        self._specs = {each.alias: each for each in specs if each.always_on or each.awake_hours}
        self._survey = survey
        self._sites = sites
        self._packed: dict[frozenset[str], bool] = {}

    def clash(self, spec: ModelSpec, now: float) -> str | None:
        """A sentence about the first time at which the model cannot be awake beside the others."""
        if not (spec.always_on or spec.awake_hours) or not self._sites:
            return None
        specs = self._specs | {spec.alias: spec}
        moments = {at for each in specs.values() for at in beginnings(each.awake_hours, each.timezone, now)}
        for at in sorted(moments):
            awake = [each for each in specs.values() if each.always_on or are_open(each.awake_hours, each.timezone, at)]
            others = [each for each in awake if each is not spec]
            if others and len(others) < len(awake) and not self._fit(awake) and self._fit([spec]):
                names = ", ".join(repr(each.alias) for each in others[:_MOST_NAMED]) + " and more" * (
                    len(others) > _MOST_NAMED
                )
                when = time.strftime("%a %H:%M %Z", time.localtime(at))
                return (
                    f"{spec.alias!r} cannot be awake beside {names} from {when}, since the GPUs do not hold them all. "
                    "One of them will not serve then. Change their awake_hours, or give them less memory."
                )
        return None

    def _fit(self, specs: list[ModelSpec]) -> bool:
        if (key := frozenset(each.alias for each in specs)) not in self._packed:
            self._packed[key] = self._pack(specs)
        return self._packed[key]

    def _pack(self, specs: list[ModelSpec]) -> bool:
        """Places them on an empty pool: the pinned first, and then the largest."""
        sites = {site.id: site.emptied() for site in self._sites}

        def size(spec: ModelSpec) -> tuple[bool, float]:
            best = place(spec, self._survey(spec), sites.values(), only_best=True).best
            return bool(spec.gpu_id or spec.worker_id), best.allocation.fraction * len(best.fit.devices) if best else 0

        for spec in sorted(specs, key=size, reverse=True):
            for replica in range(spec.min_replicas or 1):
                if (offer := place(spec, self._survey(spec), sites.values(), only_best=True).best) is None:
                    return False
                whole = Assignment(
                    id=f"{spec.alias} {replica}".replace("/", " ")[-190:],
                    spec=evolve(spec, always_on=True),
                    allocation=offer.allocation,
                )
                for worker_id, part in assignments_for(whole, offer).items():
                    host = sites[worker_id].report
                    instances = host.instances | {part.id: InstanceReport.expected(part, worker_id)}
                    sites[worker_id] = Site(evolve(host, instances=instances))
        return True
