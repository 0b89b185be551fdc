"""Dry runs: where a model would go, and what a change would restart."""

import asyncio
from collections.abc import Iterator

from attrs import evolve

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.models.spec import LAUNCH_FIELDS
from poold.manager.api.doubts import Doubts
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.placement import Survey, place
from poold.manager.scheduling.trials import why_cannot_run
from poold.manager.state.definitions import name_clash
from poold.manager.state.registry import Registry
from poold.models.instance import Assignment, InstanceReport
from poold.models.spec import ModelSpec
from poold.wire import messages as m
from poold.wire.views import ChangePlan, FieldChange

PLAN_SURVEY_S = 15


class Plans:
    def __init__(self, registry: Registry, controller: Controller) -> None:
        self._registry = registry
        self._controller = controller

    async def of(self, spec: ModelSpec) -> m.PlanView:
        if record := self._registry.models.get(spec.alias):
            spec = spec.with_secrets_of(record.spec)
        survey = await self._controller.surveyor.within(spec, PLAN_SURVEY_S, fresh=True)
        plan = await self._placed(spec, survey)
        if plan.fits and spec.files.exists and not (survey.facts.weights_bytes or survey.warnings):
            doubt = f"The files of {spec.source} could not be read, so nothing shows that it exists or fits."
            plan = evolve(plan, warnings=(*plan.warnings, doubt))
        return evolve(plan, taken=self._why_taken(spec))

    async def of_change(self, old: ModelSpec, new: ModelSpec) -> ChangePlan:
        survey = await self._controller.surveyor.within(new, PLAN_SURVEY_S, fresh=old.loras != new.loras)
        rank, sites = max(survey.facts.adapter_rank, 1), self._controller.fleet.sites
        staying = [each for each in self._controller.instances_of(new.alias) if not each.leaving]
        relaunched = {
            each.id
            for each in staying
            if old.base_hash() != new.base_hash() or (old.loras != new.loras and each.adapter_rank < rank)
        }
        moved = {each.id for each in staying if any(sites[part.worker_id].mismatch(new) for part in each.parts)}
        outgrown = {each.id for each in staying if each.lacks_capacity_for(new)}
        restarting = (LAUNCH_FIELDS if relaunched else frozenset()) | ({"worker_id", "labels"} if moved else set())
        restarting |= {"capacity", "fake_capacity"} if outgrown else set()
        restarting |= {"sleep"} if old.sleep.enabled != new.sleep.enabled else set()
        return ChangePlan(
            changes=tuple(_differences(old, new, restarting)),
            replaced=tuple(sorted(relaunched | moved | outgrown)),
            plan=await self._placed(new, survey),
        )

    def warnings(self, spec: ModelSpec, survey: Survey) -> tuple[str, ...]:
        return *survey.warnings, *Doubts(self._registry, self._controller).about_model(spec)

    def why_cannot_run(self, spec: ModelSpec, survey: Survey) -> PoolError | None:
        """The reconciler asks the same of a change from a file, and rolls it back."""
        held, controller = self._registry.models.get(spec.alias), self._controller
        sites = controller.fleet.sites.values() if controller.knows_all_workers else ()
        return why_cannot_run(held.spec if held else None, spec, survey, sites)

    def own_ids(self, alias: str) -> list[str]:
        return [part.id for each in self._controller.fleet.instances_of(alias) for part in each.parts]

    async def _placed(self, spec: ModelSpec, survey: Survey) -> m.PlanView:
        if survey.problem and not survey.may_pass:
            return m.PlanView(fits=False, reason=survey.problem, code=Code.MODEL_NOT_FOUND)
        placement = place(spec, survey, self._controller.fleet.sites.values(), self.own_ids(spec.alias))
        verdicts, warnings = tuple(placement.verdicts(spec)), self.warnings(spec, survey)
        refusal = self._controller.older.refusal() or self.why_cannot_run(spec, survey)
        if refusal or (best := placement.best) is None:
            error = refusal or placement.why_none(spec)
            return m.PlanView(
                fits=False,
                reason=error.message,
                code=error.code,
                facts=survey.facts,
                verdicts=verdicts,
                warnings=warnings,
            )
        if spec.min_replicas > 1 and (fitting := await self._fitting_replicas(spec, survey)) < spec.min_replicas:
            warnings += (f"Only {fitting} of {spec.min_replicas} replicas fit now. The others will be pending.",)
        allocation = best.allocation
        sharing = " It would take turns with the models there." if best.rank.must_evict else ""
        return m.PlanView(
            fits=True,
            reason=f"{spec.alias} would go to {best}: {allocation.sums}.{sharing}",
            facts=survey.facts,
            worker_id=best.site.id,
            gpu_id=allocation.gpus or None,
            tensor_parallel_size=spec.tensor_parallel_on(len(allocation.gpus)),
            allocation=allocation,
            verdicts=verdicts,
            warnings=warnings,
        )

    async def _fitting_replicas(self, spec: ModelSpec, survey: Survey) -> int:
        """Places the replicas one by one on a copy of the pool."""
        sites, own = dict(self._controller.fleet.sites), self.own_ids(spec.alias)
        for placed in range(spec.min_replicas):
            if (offer := place(spec, survey, sites.values(), own, only_best=True).best) is None:
                return placed
            for part in (offer, *offer.others):
                assignment = Assignment(id=f"planned-{placed}", spec=spec, allocation=part.fit.allocation)
                instances = part.site.report.instances | {
                    assignment.id: InstanceReport.expected(assignment, part.site.id)
                }
                sites[part.site.id] = evolve(part.site, report=evolve(part.site.report, instances=instances))
            await asyncio.sleep(0)
        return spec.min_replicas

    def _why_taken(self, spec: ModelSpec) -> str | None:
        if record := self._registry.models.get(spec.alias):
            return f"{spec.alias!r} is already defined by {' and '.join(self._registry.describe(record.sources))}."
        clash = name_clash(self._registry, spec)
        return clash.message if clash else None


def _differences(old: ModelSpec, new: ModelSpec, restarting: frozenset[str]) -> Iterator[FieldChange]:
    shown_old, shown_new = codec.write(old.without_secrets()), codec.write(new.without_secrets())
    for name in shown_new:
        if getattr(old, name) != getattr(new, name):
            yield FieldChange(field=name, old=shown_old[name], new=shown_new[name], restarts=name in restarting)
