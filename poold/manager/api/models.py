"""The operations that define models, and those that show them."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from attrs import asdict, evolve, fields_dict

from poold.domain import codec
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.events import EventKind
from poold.domain.models.parts import SleepOverrides
from poold.domain.models.spec import is_absolute, is_hub_id
from poold.manager.api.doubts import Doubts
from poold.manager.api.plans import PLAN_SURVEY_S, Plans
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.placement import Survey, place
from poold.manager.scheduling.spares import spares_on
from poold.manager.state.definitions import check_not_from_a_file, check_version, merge, name_clash
from poold.manager.state.records import API, ModelRecord, Pin, with_api
from poold.manager.state.registry import Change, Registry
from poold.models.instance import InstanceReport, Status
from poold.models.spec import ModelSpec
from poold.telemetry.events import EventFeed
from poold.wire import messages as m
from poold.wire.access.roles import CALLER
from poold.wire.fleet import ModelHistory, RollbackRequest
from poold.wire.views import ChangePlan

# A registration waits this long for the model's size. If the Hub is slower, a model that is too large is accepted, and
# fails later.
QUICK_SURVEY_S = 3


class Models:
    def __init__(self, registry: Registry, controller: Controller, events: EventFeed) -> None:
        self._registry = registry
        self._table = registry.models
        self._controller = controller
        self._events = events
        self._plans = Plans(registry, controller)

    async def register(self, spec: ModelSpec) -> m.ModelView:
        def registered() -> ModelRecord:
            record = self._table.get(spec.alias)
            if record is None:
                self._check_new(spec)
                return ModelRecord(defined=spec, sources=(API,), created_at=time.time(), changed_by=str(CALLER.get()))
            if not record.is_defined_as(spec):
                sources = " and ".join(self._registry.describe(record.sources))
                message = f"{spec.alias!r} is already defined by {sources}, and this request to the API differs."
                raise PoolError(
                    Code.ALIAS_EXISTS, f"{message} Change that model, or choose another alias.", param="alias"
                )
            return evolve(record, sources=with_api(record.sources))

        return await self.define("registered", registered)

    async def change(self, request: m.ModelChange) -> m.ModelView:
        return await self.define("changed", lambda: self._changed(request))

    async def history(self, request: m.ByAlias) -> ModelHistory:
        record = self.record(request.alias)
        origin = " and ".join(self._registry.describe(record.sources))
        versions = (
            evolve(each, spec=each.spec.without_secrets(), changed_by=each.changed_by or origin)
            for each in record.history
        )
        return ModelHistory(alias=request.alias, history=tuple(versions))

    async def roll_back(self, request: RollbackRequest) -> m.ModelView:
        return await self.define("rolled back", lambda: self._restored(request))

    async def update(self, request: m.ByAlias) -> m.ModelView:
        alias, spec = request.alias, self.record(request.alias).spec
        if not spec.is_from_hub:
            raise invalid(f"{alias!r} is not loaded from the Hub, so it has no commit. Restart it instead.")
        newest = await self._controller.surveyor.newest_commit(spec)
        if newest and newest == self.record(alias).commit:
            return evolve(self.view(alias), warnings=(f"{alias} already has the newest commit, {newest[:10]}.",))
        await self._amend(alias, "updated", lambda record: record.updated(str(CALLER.get()), time.time()))
        return self.view(alias)

    async def delete(self, request: m.ByAlias) -> m.DoneWithWarnings:
        spec = self.record(request.alias).defined

        def plan() -> Iterable[Change]:
            check_not_from_a_file(self._registry, request.alias, self.record(request.alias).sources)
            yield self._table.change(request.alias, None)

        await self.edit(request.alias, "deleted", plan)
        # A file's definition of this name was refused until now, and can take effect.
        await self._registry.edit(lambda: merge(self._registry, self._registry.submissions, time.time())[0])
        message = f"{request.alias} is deleted. Its engines stop once their requests have finished."
        return m.DoneWithWarnings(
            message=message, warnings=() if spec.alias in self._table else tuple(self._doubts().about_removal(spec))
        )

    async def stop(self, request: m.ByAlias) -> m.Done:
        await self._amend(request.alias, "stopped", lambda record: evolve(record, stopped=True))
        return m.Done(message=f"{request.alias} stays stopped until it is loaded.")

    async def restart(self, request: m.ByAlias) -> m.Done:
        def restarted(record: ModelRecord) -> ModelRecord:
            if record.stopped:
                raise invalid(f"{request.alias!r} is stopped. Load it instead.")
            return evolve(record, generation=record.generation + 1)

        await self._amend(request.alias, "restarted", restarted)
        return m.Done(message=f"The engines of {request.alias} are being replaced, one at a time.")

    async def load(self, request: m.LoadRequest) -> m.ModelView:
        alias = request.model_id
        if request != m.LoadRequest(model_id=alias) and not CALLER.get().is_admin:
            raise CALLER.get().refusal("choose a model's GPUs")

        def loaded(record: ModelRecord) -> ModelRecord:
            record = evolve(record, pin=None) if request.unpin else record
            if request.gpu_id is None and request.exclusive is None:
                return evolve(record, stopped=False)
            gpu_id = request.gpu_id or (record.pin.gpu_id if record.pin else None)
            return evolve(record, stopped=False, pin=Pin(gpu_id, request.exclusive is not False))

        survey = await self._controller.surveyor.within(loaded(self.record(alias)).spec, QUICK_SURVEY_S)

        def checked(record: ModelRecord) -> ModelRecord:
            self._check_can_run(loaded(record).spec, survey)
            return loaded(record)

        await self._amend(alias, "loaded", checked)
        self._controller.demand(alias)
        self._controller.reconcile_model(alias)
        launch_hash = self.record(alias).launch_hash
        for each in self._controller.instances_of(alias):
            if each.launch_hash == launch_hash and not (each.leaving or each.spare):
                await self._controller.load(each)
        return self.view(alias)

    async def plan(self, spec: ModelSpec) -> m.PlanView:
        return await self._plans.of(spec)

    async def plan_change(self, request: m.ModelChange) -> ChangePlan:
        return await self._plan_for(self._changed(request))

    async def plan_rollback(self, request: RollbackRequest) -> ChangePlan:
        return await self._plan_for(self._restored(request))

    async def get(self, request: m.ByAlias) -> m.ModelView:
        view = self.view(request.alias)
        return evolve(view, warnings=tuple(self._doubts().about_fallbacks(view))) if view.fallbacks else view

    async def list_models(self, _: m.Nothing) -> m.ModelList:
        aliases = sorted({*self._table, *self._controller.fleet.models()})
        return m.ModelList(
            tuple(self.view(each) for each in aliases if each in self._table or self._controller.instances_of(each))
        )

    def record(self, alias: str) -> ModelRecord:
        if record := self._table.get(alias):
            return record
        if alias in self._table.set_aside:
            raise PoolError(Code.FORBIDDEN, self._table.set_aside[alias])
        if unmanaged := self._controller.instances_of(alias):
            message = f"{alias!r} was started on {unmanaged[0].worker_id} directly. Use that worker's routes."
            raise PoolError(Code.FORBIDDEN, message)
        hint = did_you_mean(alias, self._table)
        raise PoolError(Code.MODEL_NOT_FOUND, f"There is no model {shown(alias)}.{hint}", param="model")

    def shown_record(self, alias: str) -> ModelRecord:
        """Unlike `record`, this also stands in for a model that was started on a worker directly."""
        unmanaged = alias not in self._table and self._controller.instances_of(alias)
        return _record_of_unmanaged(unmanaged[0]) if unmanaged else self.record(alias)

    def view(self, alias: str) -> m.ModelView:
        instances = self._controller.instances_of(alias)
        first = instances[0] if instances else None
        record = self.shown_record(alias)
        status, error = self.status(alias, record)
        sites = self._controller.fleet.sites
        fields = asdict(record.spec.without_secrets(), recurse=False)
        if first:
            fields["worker_id"] = first.worker_id
        return m.ModelView(
            **fields,
            status=status,
            error=error,
            created_at=record.created_at,
            sources=self._registry.describe(record.sources),
            instances=tuple(instances),
            misplaced=tuple(
                each.id for each in instances if (site := sites.get(each.worker_id)) and site.mismatch(record.spec)
            ),
            wanted_launch_hash=record.launch_hash if record.sources or not first else first.launch_hash,
            pinned_worker_id=record.spec.worker_id,
            worker_url=self._controller.fleet.members[first.worker_id].report.worker_url if first else None,
            vllm_port=first.port if first else None,
            version=record.version,
            is_on_trial=record.fallback is not None,
            rolled_back=record.rolled_back,
            canary_note=_canary_note(record),
        )

    def status(self, alias: str, record: ModelRecord) -> tuple[m.ModelStatus, str | None]:
        if record.stopped:
            return m.ModelStatus.STOPPED, None
        instances = [each for each in self._controller.instances_of(alias) if not each.leaving]
        short = self._controller.shortage_of(alias)
        errors = (each.error or each.adapter_error for each in instances if not each.spare)
        error = next(filter(None, errors), short.message if short else None)
        for status in (Status.RUNNING, Status.STARTING, Status.ERROR):
            if any(each.status is status for each in instances):
                return m.ModelStatus(status), error
        if short is None:
            if record.spec.min_replicas:
                return m.ModelStatus.STARTING, None
            return m.ModelStatus.PENDING, "It waits for its first request, since min_replicas is 0."
        never_fits_anywhere = short.code in (
            Code.RESOURCE_INSUFFICIENT,
            Code.INVALID_REQUEST,
        ) and self._plans.why_cannot_run(record.spec, self._controller.surveyor.known(record.spec) or Survey())
        return m.ModelStatus.ERROR if never_fits_anywhere else m.ModelStatus.PENDING, error

    async def _plan_for(self, new: ModelRecord) -> ChangePlan:
        if clash := name_clash(self._registry, new.spec):
            raise clash
        _check_spares_canary(old := self.record(new.spec.alias), new)
        return await self._plans.of_change(old, new)

    def _restored(self, request: RollbackRequest) -> ModelRecord:
        alias, record = request.alias, self.record(request.alias)
        known = {each.version: each for each in record.earlier}
        if not known:
            raise invalid(f"{alias!r} has never been changed, so there is nothing to go back to.")
        if (old := known.get(max(known) if request.version is None else request.version)) is None:
            raise invalid(f"The earlier versions of {alias!r} are {', '.join(map(str, known))}.", "version")
        return record.rolled_back_to(old, f"{CALLER.get()}, back to version {old.version}", time.time(), None)

    def _changed(self, request: m.ModelChange) -> ModelRecord:
        check_not_from_a_file(self._registry, request.alias, self.record(request.alias).sources)
        return self.changed(request)

    def changed(self, request: m.ModelChange) -> ModelRecord:
        record = self.record(request.alias)
        check_version(request.alias, record, request.changes.get("version"))
        if "gpu_id" in request.changes:
            record = evolve(record, pin=None)
        elif request.changes.keys() & {"exclusive", "tensor_parallel_size"}:
            # The caller sees the pinned GPUs as part of the spec, so they become part of it.
            record = evolve(record, defined=record.spec, pin=None)
        changes = {name: value for name, value in request.changes.items() if name != "version"}
        return record.redefined(_patched(record.defined, changes), str(CALLER.get()), time.time())

    async def define(self, verb: str, defined: Callable[[], ModelRecord]) -> m.ModelView:
        """Every spec from the API comes this way. `defined` is called again once no other edit can come between."""
        spec = defined().spec
        before = self._table.get(spec.alias)
        # New adapters are always read afresh, and waited for.
        fresh = bool(spec.loras.items() - (before.spec.loras if before else {}).items())
        survey = await self._controller.surveyor.within(spec, PLAN_SURVEY_S if fresh else QUICK_SURVEY_S, fresh=fresh)

        def plan() -> Iterable[Change]:
            held, record = self._table.get(spec.alias), defined()
            if clash := name_clash(self._registry, record.spec):
                raise clash
            if held is None or held.launch_hash != record.launch_hash:
                self._check_can_run(record.spec, survey)
            yield self._table.change(spec.alias, record)

        await self.edit(spec.alias, verb, plan)
        return evolve(self.view(spec.alias), warnings=self._plans.warnings(self.record(spec.alias).spec, survey))

    async def _amend(self, alias: str, verb: str, amend: Callable[[ModelRecord], ModelRecord]) -> None:
        await self.edit(alias, verb, lambda: [self._table.change(alias, amend(self.record(alias)))])

    async def edit(self, alias: str, verb: str, plan: Callable[[], Iterable[Change]]) -> None:
        def after_earlier_edits() -> Iterable[Change]:
            # The instances of earlier edits must be placed before this edit is checked against the pool.
            self._controller.reconcile_due()
            for change in plan():
                _check_spares_canary(self._table.get(alias), change.row)
                yield change

        await self._registry.edit(after_earlier_edits)
        self._events.emit(EventKind.MODEL_CHANGED, f"{alias} was {verb} through the API", model=alias)
        self._controller.reconcile_model(alias)

    def _doubts(self) -> Doubts:
        return Doubts(self._registry, self._controller)

    def _check_new(self, spec: ModelSpec) -> None:
        self._table.check_room()
        for other in self._controller.instances_of(spec.alias):
            if not other.leaving and other.launch_hash != spec.launch_hash():
                message = (
                    f"Another model was started as {spec.alias!r} on {other.worker_id} directly. Stop it there first."
                )
                raise PoolError(Code.ALIAS_EXISTS, message, param="alias")

    def _check_can_run(self, spec: ModelSpec, survey: Survey) -> None:
        """Refuse a spec that can never run. One that only lacks room now is accepted as pending."""
        if error := self._plans.why_cannot_run(spec, survey):
            raise error
        if spec.gpu_id:
            sites = self._controller.fleet.sites.values()
            would_go = [*self._plans.own_ids(spec.alias), *(each.id for each in spares_on(sites))]
            placement = place(spec, survey, sites, would_go)
            if placement.best is None and (error := placement.why_none(spec)).code is Code.GPU_CONFLICT:
                raise error


def _canary_note(record: ModelRecord) -> str | None:
    if (canary := record.running_canary) is None:
        return None
    return f"A canary gets {'copies of ' * canary.mirror}{canary.percent:g}% of the sessions."


def _check_spares_canary(old: ModelRecord | None, new: object) -> None:
    """The two sides could no longer be compared, and a promotion would undo the edit."""
    if not (old and old.running_canary and isinstance(new, ModelRecord) and new.canary):
        return
    if (old.version, old.pin) != (new.version, new.pin):
        raise PoolError(Code.ALIAS_EXISTS, f"{old.spec.alias!r} has a canary. Promote or abort that first.")


def _record_of_unmanaged(instance: InstanceReport) -> ModelRecord:
    """Only the worker has the spec of an instance that was started on it directly."""
    source = instance.model_name or ""
    model_name, model_path = source if is_hub_id(source) else None, source if is_absolute(source) else None
    spec = ModelSpec(
        alias=instance.model,
        model_name=model_name,
        model_path=model_path,
        gpu_id=instance.gpu_id,
        fake=instance.is_fake or not (model_name or model_path),
    )
    return ModelRecord(defined=spec, sources=(), created_at=instance.created_at)


def _patched(spec: ModelSpec, changes: dict[str, Any]) -> ModelSpec:
    if changes.get("alias", spec.alias) != spec.alias:
        raise invalid("alias cannot change. Register the new name, and point a split at it.", "alias")
    old = codec.write_briefly(spec)
    fields = old | changes
    # Both fields set the share, so setting one clears the other.
    for given, other in (("memory_gib", "gpu_memory_utilization"), ("gpu_memory_utilization", "memory_gib")):
        if changes.get(given) is not None and other not in changes:
            fields.pop(other, None)
    if isinstance(sleep := changes.get("sleep"), dict):
        fields["sleep"] = _without_nulls(old.get("sleep", {}) | sleep, SleepOverrides)
    return codec.read_strictly(_without_nulls(fields, ModelSpec), ModelSpec).with_secrets_of(spec)


def _without_nulls(fields: dict[str, Any], cls: type[Any]) -> dict[str, Any]:
    """A null restores a field's default. An unknown field stays, to be refused."""
    return {name: value for name, value in fields.items() if value is not None or name not in fields_dict(cls)}
