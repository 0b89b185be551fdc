"""The admin operations on a model's canary."""

import secrets
import time
from collections.abc import Iterable

from attrs import evolve

from poold.domain.errors import Code, PoolError, invalid
from poold.domain.models.figures import MEASURES, Figures, confidence, quantile
from poold.domain.models.spec import ROUTER_FIELDS
from poold.manager.api.models import QUICK_SURVEY_S, Models
from poold.manager.api.plans import PLAN_SURVEY_S, Plans
from poold.manager.canaries.evidence import Evidence
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.placement import Survey, place
from poold.manager.state.definitions import name_clash
from poold.manager.state.records import Canary, ModelRecord
from poold.manager.state.registry import Change, Registry
from poold.models.instance import InstanceReport, Status
from poold.wire import messages as m
from poold.wire.access.roles import CALLER
from poold.wire.canaries.admin import AnswerPairs, CanaryRequest, CanaryView, SideView, Spread
from poold.wire.views import ChangePlan


class Canaries:
    def __init__(self, registry: Registry, controller: Controller, models: Models, evidence: Evidence) -> None:
        self._registry = registry
        self._controller = controller
        self._models = models
        self._evidence = evidence
        self._plans = Plans(registry, controller)

    async def start(self, request: CanaryRequest) -> CanaryView:
        """For a canary that runs already, this changes its share or its mode, and keeps its engines."""
        alias, spec = request.alias, self._wanted(request).spec
        survey = await self._controller.surveyor.within(spec, QUICK_SURVEY_S, fresh="loras" in request.changes)
        await self._models.edit(
            alias, "given a canary", lambda: [self._registry.models.change(alias, self._started(request, survey))]
        )
        warnings = self._plans.warnings(spec, survey) if request.changes else ()
        return evolve(await self.compare(m.ByAlias(alias)), warnings=warnings)

    async def plan(self, request: CanaryRequest) -> ChangePlan:
        spec = self._wanted(request).spec
        survey = await self._controller.surveyor.within(spec, PLAN_SURVEY_S, fresh="loras" in request.changes)
        return await self._plans.of_canary(self._models.record(request.alias), self._started(request, survey), survey)

    async def compare(self, request: m.ByAlias) -> CanaryView:
        alias, controller = request.alias, self._controller
        record, canary = self._running(alias)
        figures = self._evidence.figures(alias, canary)
        old, new = figures.stable, figures.canary
        stable = (*self._models.status(alias, record), controller.instances_of(alias))
        own = controller.canary_instances(alias)
        tried = stable if canary.shares_engines or record.stopped else (*self._status(alias, own), own)
        return CanaryView(
            alias=alias,
            percent=canary.percent,
            mirror=canary.mirror,
            started_at=canary.started_at,
            spec=canary.defined.without_secrets(),
            changed=canary.defined.differences_from(record.defined),
            stable=_side(old, *stable),
            canary=_side(new, *tried),
            confidence={"failed": confidence(old.outcomes, new.outcomes)}
            | {each: confidence(old.measured.get(each, {}), new.measured.get(each, {})) for each in MEASURES},
        )

    async def pairs(self, request: m.ByAlias) -> AnswerPairs:
        self._running(request.alias)
        return AnswerPairs(tuple(self._evidence.pairs.get(request.alias, ())))

    async def promote(self, request: m.ByAlias) -> m.ModelView:
        def promoted() -> ModelRecord:
            record, canary = self._running(request.alias)
            if files := " and ".join(self._registry.files_among(record.sources)):
                message = f"{request.alias!r} is defined in {files}. Make the canary's changes there, and reload."
                raise PoolError(Code.FORBIDDEN, f"{message} That promotes it, and keeps its engines.")
            by = f"{CALLER.get()}, from a canary"
            return evolve(record.redefined(canary.defined, by, time.time()), pin=canary.pin, canary=None)

        return await self._models.define("replaced by its canary", promoted)

    async def abort(self, request: m.ByAlias) -> m.Done:
        def plan() -> Iterable[Change]:
            record, canary = self._running(request.alias)
            aborted = evolve(record, canary=evolve(canary, ended="it was aborted."))
            yield self._registry.models.change(request.alias, aborted)

        audit = self._registry.audit
        with audit.caused_by(audit.cause._replace(verb="abort")):
            await self._models.edit(request.alias, "rid of its canary", plan)
        return m.Done(message=f"The canary of {request.alias} has ended. The stable version serves all requests.")

    def _wanted(self, request: CanaryRequest) -> ModelRecord:
        return self._models.changed(m.ModelChange(alias=request.alias, changes=request.changes))

    def _started(self, request: CanaryRequest, survey: Survey) -> ModelRecord:
        record, wanted = self._models.record(request.alias), self._wanted(request)
        canary = record.running_canary or self._new(record, wanted, survey)
        if request.changes and wanted.defined != canary.defined:
            raise PoolError(Code.ALIAS_EXISTS, f"{request.alias!r} has another canary. Promote or abort that first.")
        mirror = canary.mirror if request.mirror is None else request.mirror
        canary = evolve(canary, percent=request.percent or canary.percent, mirror=mirror)
        if record.canary and record.canary.ended:
            record = evolve(record, canary_replaced_at=canary.started_at)
        return evolve(record, canary=canary)

    def _running(self, alias: str) -> tuple[ModelRecord, Canary]:
        record = self._models.record(alias)
        if canary := record.running_canary:
            return record, canary
        last = f" The last one ended, since {record.canary.ended}" if record.canary else ""
        raise PoolError(Code.NOT_FOUND, f"{alias!r} has no canary.{last}")

    def _new(self, record: ModelRecord, wanted: ModelRecord, survey: Survey) -> Canary:
        alias, spec = record.spec.alias, wanted.spec
        if not (changed := spec.differences_from(record.spec)):
            raise invalid(f"A canary needs changes in which it differs from {alias!r}.", "changes")
        if record.stopped:
            raise invalid(f"{alias!r} is stopped. Load it first.")
        if record.fallback:
            raise invalid(f"No engine has run the last change of {alias!r} yet. Load it, or wait until it is ready.")
        if error := name_clash(self._registry, spec):
            raise error
        shares_engines = ROUTER_FIELDS.issuperset(changed)
        if not shares_engines:
            if error := self._plans.why_cannot_run(spec, survey):
                raise error
            # The engines of an earlier canary are about to go.
            leaving = [part.id for each in self._controller.canary_instances(alias) for part in each.parts]
            placement = place(spec, survey, self._controller.fleet.sites.values(), leaving)
            if placement.best is None:
                error = placement.why_none(spec)
                raise PoolError(error.code, f"A canary needs room beside the stable version. {error.message}")
        return Canary(
            id=secrets.token_hex(6),
            defined=wanted.defined,
            pin=wanted.pin,
            shares_engines=shares_engines,
            started_at=time.time(),
        )

    def _status(self, alias: str, instances: list[InstanceReport]) -> tuple[m.ModelStatus, str | None]:
        if any(each.status is Status.RUNNING for each in instances):
            return m.ModelStatus.RUNNING, None
        if blocked := self._controller.canary_shortage(alias):
            return m.ModelStatus.PENDING, blocked.message
        return m.ModelStatus.STARTING, next(filter(None, (each.error for each in instances)), None)


def _side(figures: Figures, status: m.ModelStatus, error: str | None, instances: list[InstanceReport]) -> SideView:
    counts = {each: figures.measured.get(each, {}) for each in MEASURES}
    return SideView(
        status=status,
        error=error,
        instances=tuple(instances),
        requests=figures.requests,
        failed=figures.failed,
        cost=figures.cost,
        **{each: Spread(quantile(counts[each], 0.5), quantile(counts[each], 0.95)) for each in MEASURES},
    )
