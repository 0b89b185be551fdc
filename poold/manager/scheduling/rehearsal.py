"""Plays the reconciler's steps on a copy of the pool, as if every engine started. Every dry run is made so."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count

from attrs import define, evolve, field

from poold.domain.errors import PoolError
from poold.domain.models.level import Level
from poold.manager.scheduling.groups import joined
from poold.manager.scheduling.placement import Offer, Placement, Site
from poold.manager.scheduling.plan import ModelSnapshot, Plan
from poold.manager.scheduling.reconciler import reconcile
from poold.models.instance import InstanceReport, Status

# Any will do, since it only tells that an instance has an engine.
_PID = 1


@define
class Forecast:
    """What becomes of one model."""

    snapshot: ModelSnapshot
    instances: list[InstanceReport]
    """Those that it has in the end."""
    offers: list[Offer] = field(factory=list)
    """The place of each new instance."""
    first_choice: Placement | None = None
    """Why the first of them goes there, or nowhere."""
    blocked: PoolError | None = None
    stops_first: bool = False
    """An engine has to stop before its replacement has room."""

    @property
    def doubts(self) -> Iterator[str]:
        for offer in self.offers:
            if offer.rank.strands:
                yield f"On {offer}, {offer.fit.spec.alias} would leave another model no room to wake."

    @property
    def gone(self) -> list[InstanceReport]:
        staying = {each.id for each in self.instances}
        return [each for each in self.snapshot.instances if not (each.leaving or each.id in staying)]


class Rehearsal:
    def __init__(self, sites: Mapping[str, Site], snapshots: Sequence[ModelSnapshot]) -> None:
        """The models take their steps in the order of `snapshots`."""
        self._sites = dict(sites)
        self._ids = (f"planned-{number}" for number in count())
        self._cold: set[str] = set()
        self._forecasts = [Forecast(each, [one for one in each.instances if not one.leaving]) for each in snapshots]

    async def play(self) -> list[Forecast]:
        is_over = False
        while not is_over:
            is_over = True
            for forecast in self._forecasts:
                is_over &= not self._carry_out(forecast, self._plan(forecast))
                await asyncio.sleep(0)
            # A start takes far longer than a step, so all that can be placed meanwhile is placed first.
            is_over = is_over and not sum(map(self._finish_starts, self._forecasts))
        return self._forecasts

    def remove(self, instances: Iterable[InstanceReport]) -> None:
        for part in (part for each in instances for part in each.parts):
            self._put(part.worker_id, part.id, None)

    def _plan(self, forecast: Forecast) -> Plan:
        now = evolve(
            forecast.snapshot,
            instances=forecast.instances,
            sites=self._sites,
            new_id=self._ids.__next__,
            may_place=True,
            may_improve=False,
            weighs_all_hosts=len(self._forecasts) == 1 and not forecast.first_choice,
        )
        return reconcile(now)

    def _carry_out(self, forecast: Forecast, plan: Plan) -> bool:
        forecast.first_choice = forecast.first_choice or plan.placement
        forecast.offers += plan.placement.offers[:1] if plan.placement else []
        forecast.blocked = plan.blocked
        stopped = [each.instance for each in plan.stop]
        forecast.instances = [each for each in forecast.instances if each not in stopped]
        self.remove(stopped)
        if place := plan.place:
            new = place.assignment
            forecast.stops_first |= any(each.id == new.replaces and each.pid for each in stopped)
            self._cold |= set() if new.warm else {new.id}
            parts = ({place.worker_id: new} | place.others).items()
            forecast.instances += self._joined([InstanceReport.expected(each, worker) for worker, each in parts])
        return bool(plan.stop or plan.place)

    def _finish_starts(self, forecast: Forecast) -> int:
        starting = [each for each in forecast.instances if each.status is Status.STARTING]
        for each in starting:
            parts = [self._started(part, is_cold=each.id in self._cold) for part in each.parts]
            forecast.instances.remove(each)
            forecast.instances += [evolve(one, status=Status.RUNNING) for one in self._joined(parts)]
        return len(starting)

    def _started(self, part: InstanceReport, *, is_cold: bool) -> InstanceReport:
        if is_cold:
            return evolve(part, status=Status.RUNNING)
        devices = (
            each for each in self._sites[part.worker_id].report.gpu_info if each.index in part.allocation.devices
        )
        held = max((each.share(part.allocation.fraction) for each in devices), default=0)
        return evolve(part, status=Status.RUNNING, sleep_level=Level.ACTIVE, pid=_PID, held_bytes=held, error=None)

    def _joined(self, parts: list[InstanceReport]) -> list[InstanceReport]:
        for each in parts:
            self._put(each.worker_id, each.id, each)
        return joined(parts)

    def _put(self, worker_id: str, instance_id: str, report: InstanceReport | None) -> None:
        site = self._sites[worker_id]
        instances = {key: each for key, each in (site.report.instances | {instance_id: report}).items() if each}
        self._sites[worker_id] = evolve(site, report=evolve(site.report, instances=instances))
