"""Dry runs: where a model would go, and what a change would restart."""

from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.models.spec import LAUNCH_FIELDS
from poold.manager.api.doubts import Doubts
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.canaries import canary_snapshot
from poold.manager.scheduling.placement import Site, Survey
from poold.manager.scheduling.rehearsal import Forecast, Rehearsal
from poold.manager.scheduling.trials import why_cannot_run
from poold.manager.state.definitions import name_clash
from poold.manager.state.records import ModelRecord
from poold.manager.state.registry import Registry
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.wire import messages as m
from poold.wire.views import ChangePlan, FieldChange

PLAN_SURVEY_S = 15


class Plans:
    def __init__(self, registry: Registry, controller: Controller) -> None:
        self._registry = registry
        self._controller = controller

    async def of(self, spec: ModelSpec) -> m.PlanView:
        """For a model of the pool, this is planned as a change."""
        held = self._registry.models.get(spec.alias)
        spec = spec.with_secrets_of(held.spec) if held else spec
        survey = await self._controller.surveyor.within(spec, PLAN_SURVEY_S, fresh=True)
        new = ModelRecord(defined=spec, sources=(), created_at=0)
        plan, forecast = await self._rehearsed(evolve(held.redefined(spec, "", 0), pin=None) if held else new, survey)
        if plan.fits and not forecast.offers and (anew := (await self._rehearsed(new, survey, anew=True))[0]).fits:
            plan = evolve(anew, reason=f"{plan.reason} If it were placed anew, {anew.reason}")
        if plan.fits and spec.files.exists and not (survey.facts.weights_bytes or survey.warnings):
            doubt = f"The files of {spec.source} could not be read, so nothing shows that it exists or fits."
            plan = evolve(plan, warnings=(*plan.warnings, doubt))
        return evolve(plan, taken=self._why_taken(spec))

    async def of_change(self, old: ModelRecord, new: ModelRecord) -> ChangePlan:
        survey = await self._controller.surveyor.within(new.spec, PLAN_SURVEY_S, fresh=old.spec.loras != new.spec.loras)
        plan, forecast = await self._rehearsed(new, survey)
        gone = sorted(forecast.gone, key=lambda each: (bool(each.spare), each.pid is None))
        replaced, removed = gone[: len(forecast.offers)], gone[len(forecast.offers) :]
        return ChangePlan(
            changes=tuple(_differences(old.spec, new.spec, replaced, self._controller.fleet.sites)),
            replaced=tuple(sorted(each.id for each in replaced)),
            removed=tuple(sorted(each.id for each in removed)),
            plan=plan,
        )

    async def of_canary(self, old: ModelRecord, new: ModelRecord, survey: Survey) -> ChangePlan:
        """`new` has the canary. The model's own instances stay as they are."""
        assert new.canary and new.candidate
        controller, spec = self._controller, new.candidate.spec
        held = controller.canary_instances(spec.alias)
        own = [each for each in held if new.is_canary(each)]
        shared = f"The canary would use the engines of {spec.alias}."
        plan = m.PlanView(fits=True, reason=shared, engine=spec.engine, warnings=self.warnings(spec, survey))
        if snapshot := canary_snapshot(controller.snapshot_of(old, survey), new, own, lambda _: survey):
            rehearsal = Rehearsal(controller.fleet.sites, [snapshot])
            rehearsal.remove(each for each in held if each not in own)
            (forecast,) = await rehearsal.play()
            plan = self._explained(_view_of(forecast, spec, "The canary"), forecast, spec, survey)
        if refusal := controller.older.refusal():
            plan = m.PlanView(fits=False, reason=refusal.message, code=refusal.code)
        return ChangePlan(changes=tuple(_differences(old.defined, new.canary.defined, (), {})), replaced=(), plan=plan)

    def warnings(self, spec: ModelSpec, survey: Survey) -> tuple[str, ...]:
        return *survey.warnings, *Doubts(self._registry, self._controller).about_model(spec)

    def why_cannot_run(self, spec: ModelSpec, survey: Survey) -> PoolError | None:
        """The reconciler asks the same of a change from a file, and rolls it back."""
        held, controller = self._registry.models.get(spec.alias), self._controller
        sites = controller.fleet.sites.values() if controller.knows_all_workers else ()
        return why_cannot_run(held.spec if held else None, spec, survey, sites)

    def own_ids(self, alias: str) -> list[str]:
        return [part.id for each in self._controller.fleet.instances_of(alias) for part in each.parts]

    async def _rehearsed(
        self, record: ModelRecord, survey: Survey, *, anew: bool = False
    ) -> tuple[m.PlanView, Forecast]:
        """A model that is stopped or waits for its first request is planned as if it were asked for."""
        controller, spec = self._controller, record.spec
        is_placed = not anew and any(not each.leaving for each in controller.instances_of(spec.alias))
        snapshot = controller.snapshot_of(evolve(record, stopped=False), survey, is_asked_for=not is_placed)
        if survey.problem and not survey.may_pass:
            missing = m.PlanView(fits=False, reason=survey.problem, code=Code.MODEL_NOT_FOUND, engine=spec.engine)
            return missing, Forecast(snapshot, list(snapshot.instances))
        rehearsal = Rehearsal(controller.fleet.sites, [evolve(snapshot, instances=()) if anew else snapshot])
        rehearsal.remove(snapshot.instances if anew else ())
        (forecast,) = await rehearsal.play()
        view = _view_of(forecast, spec, spec.alias)
        if refusal := controller.older.refusal() or self.why_cannot_run(spec, survey):
            view = m.PlanView(fits=False, reason=refusal.message, code=refusal.code)
            forecast = evolve(forecast, instances=list(snapshot.instances))
        elif view.fits and not is_placed and (record.stopped or not spec.min_replicas):
            when = "it is loaded" if record.stopped else "its first request comes"
            view = evolve(view, reason=f"{view.reason} That is decided anew when {when}.")
        return self._explained(view, forecast, spec, survey), forecast

    def _explained(self, view: m.PlanView, forecast: Forecast, spec: ModelSpec, survey: Survey) -> m.PlanView:
        verdicts = tuple(forecast.first_choice.verdicts(spec)) if forecast.first_choice else ()
        warnings = *self.warnings(spec, survey), *view.warnings
        return evolve(view, engine=spec.engine, facts=survey.facts, verdicts=verdicts, warnings=warnings)

    def _why_taken(self, spec: ModelSpec) -> str | None:
        if record := self._registry.models.get(spec.alias):
            return f"{spec.alias!r} is already defined by {' and '.join(self._registry.describe(record.sources))}."
        clash = name_clash(self._registry, spec)
        return clash.message if clash else None


def _view_of(forecast: Forecast, spec: ModelSpec, subject: str) -> m.PlanView:
    offers, blocked, warnings = forecast.offers, forecast.blocked, list(forecast.doubts)
    if blocked and not offers:
        serving = f" What runs of {spec.alias} serves on." if any(each.pid for each in forecast.instances) else ""
        return m.PlanView(fits=False, reason=blocked.message + serving, code=blocked.code)
    if not offers:
        return m.PlanView(fits=True, reason=f"{subject} needs no new instance.")
    if blocked:
        fitting = len([each for each in forecast.instances if each.launch_hash == spec.launch_hash()])
        wanted = max(forecast.snapshot.scale.replicas, fitting + 1)
        warnings.append(f"Only {fitting} of {wanted} replicas fit now. The others will be pending. {blocked.message}")
    if forecast.stops_first:
        warnings.append("There is no room for the new engine beside the old one, which therefore stops first.")
    first, allocation = offers[0], offers[0].allocation
    sharing = " It would take turns with the models there." if first.rank.must_evict else ""
    further = f" Its other replicas would go to {'; '.join(map(str, offers[1:]))}." if offers[1:] else ""
    return m.PlanView(
        fits=True,
        reason=f"{subject} would go to {first}: {allocation.sums}.{sharing}{further}",
        worker_id=first.site.id,
        gpu_id=allocation.gpus or None,
        tensor_parallel_size=spec.tensor_parallel_on(len(allocation.gpus)),
        allocation=allocation,
        warnings=tuple(warnings),
    )


def _differences(
    old: ModelSpec, new: ModelSpec, replaced: Sequence[InstanceReport], sites: Mapping[str, Site]
) -> Iterator[FieldChange]:
    """Marks the fields that are the cause of a replacement."""
    restarting: set[str] = set()
    for each in replaced:
        restarting |= LAUNCH_FIELDS
        restarting |= {"worker_id", "labels"} if any(sites[at.worker_id].mismatch(new) for at in each.parts) else set()
        restarting |= {"capacity", "fake_capacity"} if each.lacks_capacity_for(new) else set()
        restarting |= {"sleep"} if old.sleep.enabled != new.sleep.enabled else set()
    shown_old, shown_new = codec.write(old.without_secrets()), codec.write(new.without_secrets())
    for name in shown_new:
        if getattr(old, name) != getattr(new, name):
            yield FieldChange(field=name, old=shown_old[name], new=shown_new[name], restarts=name in restarting)
