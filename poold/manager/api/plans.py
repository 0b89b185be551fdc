"""Dry runs: where a model would go, and what a change would restart."""

import asyncio
from collections.abc import Iterator

from attrs import evolve

from poold.domain import codec
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.models.instance import Assignment, InstanceReport
from poold.domain.models.spec import LAUNCH_FIELDS, ModelSpec
from poold.domain.wire import messages as m
from poold.domain.wire.views import ChangePlan, FieldChange
from poold.manager.api.doubts import Doubts
from poold.manager.cluster.controller import Controller
from poold.manager.cluster.outcomes import adapter_problem
from poold.manager.scheduling.placement import Survey, never_fits, place
from poold.manager.state.definitions import check_names_free
from poold.manager.state.registry import Registry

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
        if plan.fits and spec.rules.has_files(spec) and not (survey.facts.weights_bytes or survey.warnings):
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
        restarting = (LAUNCH_FIELDS if relaunched else frozenset()) | ({"worker_id", "labels"} if moved else set())
        return ChangePlan(
            changes=tuple(_differences(old, new, restarting)),
            replaced=tuple(sorted(relaunched | moved)),
            plan=await self._placed(new, survey),
        )

    def warnings(self, spec: ModelSpec, survey: Survey) -> tuple[str, ...]:
        doubts = Doubts(self._registry, self._controller.fleet, self._controller.surveyor.last)
        return *survey.warnings, *doubts.about_fallbacks(spec), *doubts.about_price(spec), *doubts.about_hours(spec)

    def never_fits(self, spec: ModelSpec, survey: Survey) -> PoolError | None:
        sites = self._controller.fleet.sites
        all_known = self._registry.workers.keys() <= sites.keys()
        return never_fits(spec, survey, sites.values()) if all_known else None

    def own_ids(self, alias: str) -> list[str]:
        return [part.id for each in self._controller.fleet.instances_of(alias) for part in each.parts]

    async def _placed(self, spec: ModelSpec, survey: Survey) -> m.PlanView:
        if survey.problem and not survey.may_pass:
            return m.PlanView(fits=False, reason=survey.problem, code=Code.MODEL_NOT_FOUND)
        record = self._registry.models.get(spec.alias)
        placement = place(spec, survey, self._controller.fleet.sites.values(), self.own_ids(spec.alias))
        verdicts, warnings = tuple(placement.verdicts(spec)), self.warnings(spec, survey)
        refusal = self._controller.older.refusal()
        if why := adapter_problem(record.spec if record else None, spec, survey):
            refusal = invalid(why, "loras")
        if refusal or (best := placement.best) is None:
            error = refusal or self.never_fits(spec, survey) or placement.why_none(spec)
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
        try:
            check_names_free(self._registry, spec)
        except PoolError as error:
            return error.message
        return None


def _differences(old: ModelSpec, new: ModelSpec, restarting: frozenset[str]) -> Iterator[FieldChange]:
    shown_old, shown_new = codec.write(old.without_secrets()), codec.write(new.without_secrets())
    for name in shown_new:
        if getattr(old, name) != getattr(new, name):
            yield FieldChange(field=name, old=shown_old[name], new=shown_new[name], restarts=name in restarting)
