"""The simulated manager: the real autoscaler, reconciler and routes, asked only when something can have changed."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from itertools import count

from attrs import define, field

from poold.domain.errors import PoolError
from poold.domain.models.level import Level
from poold.manager.cluster.routing import route_of
from poold.manager.scheduling import autoscaler
from poold.manager.scheduling.placement import Site, Survey
from poold.manager.scheduling.plan import ModelSnapshot, Plan
from poold.manager.scheduling.reconciler import reconcile
from poold.manager.state.records import API, ModelRecord
from poold.models.instance import InstanceReport, Status
from poold.router.table import RouteTable
from poold.simulation.host import Replica, SimulatedHost, reports_of
from poold.simulation.loop import INSTANT_S
from poold.simulation.outcome import Run
from poold.simulation.scenario import Scenario
from poold.wire.messages import ByAlias, Done
from poold.wire.routes import Route, RouteUpdate
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase

_STORE = "simulation"
_TICK_S = 0.5
# A real manager looks for better places every few seconds, which would take most of a simulation's time.
_IMPROVE_EVERY_S = 30
_IMPROVE_ALL_EVERY = 20


@define(eq=False)
class _Model:
    record: ModelRecord
    replicas: dict[str, Replica] = field(factory=dict)
    scale: autoscaler.Scale | None = None
    blocked: PoolError | None = None
    ticking: bool = False

    @property
    def replicas_needed(self) -> int:
        return self.scale.replicas if self.scale else 0

    def reports(self) -> list[InstanceReport]:
        return reports_of(self.replicas.values())


class _LazyTable(RouteTable):
    """Most changes of a route are undone before a request needs it, so it is built only then."""

    def __init__(self) -> None:
        super().__init__()
        self.stale: dict[str, _Model] = {}

    def route_for(self, name: str) -> Route | None:
        route = super().route_for(name)
        self.refresh(route.alias if route else name)
        return super().route_for(name)

    def refresh(self, alias: str) -> None:
        if model := self.stale.pop(alias, None):
            reports = reports_of(model.replicas.values(), with_load=False)
            route = route_of(alias, model.record, reports, model.replicas_needed, model.blocked)
            if route != self.routes.get(alias):
                self.apply(RouteUpdate(epoch="", version=0, routes={alias: route}, settled=True))


class SimulatedManager:
    def __init__(self, scenario: Scenario, gpus: int, run: Run) -> None:
        self.table = _LazyTable()
        machines = scenario.hosts or scenario.like_hosts(gpus)
        self.hosts = {each.worker_id: SimulatedHost(each, scenario, run, self) for each in machines}
        self._models = {
            spec.alias: _Model(ModelRecord(defined=spec, sources=(API,), created_at=0))
            for spec in scenario.models.values()
        }
        self._config = scenario.config.manager
        self._facts_of = scenario.facts_of
        self._loop = asyncio.get_running_loop()
        self._sites: dict[str, Site] = {}
        self._sites_at: dict[str, float] = {}
        self._replaced: set[str] = set()
        self._due: set[_Model] = set()
        self._awaited: dict[str, None] = {}
        """The models whose new routes may move a waiting request."""
        self._recently_changed: dict[_Model, None] = {}
        """The models that have changed since they last looked for better places."""
        self._ids = map(str, count(1))
        self._is_closed = False
        self._visit_hosts()
        for model in self._models.values():
            self._touch(model)

    @property
    def is_starting(self) -> bool:
        return any(each.status is Status.STARTING for model in self._models.values() for each in model.reports())

    async def bring_to(self, alias: str, level: Level) -> None:
        for replica in list(self._models[alias].replicas.values()):
            with suppress(PoolError):
                await replica.group.supervisor.sleep(replica.instance, level)

    async def keep_improving(self) -> None:
        for number in count(1):
            await asyncio.sleep(_IMPROVE_EVERY_S)
            if not number % _IMPROVE_ALL_EVERY:
                self._recently_changed.update(dict.fromkeys(self._models.values()))
            changed, self._recently_changed = self._recently_changed, {}
            if changed:
                self._visit_hosts()
            for model in changed:
                self._reconcile(model, may_improve=True)

    async def close(self) -> None:
        self._is_closed = True
        for host in self.hosts.values():
            await host.close()

    async def demand(self, request: ByAlias) -> Done:
        model = self._models[request.alias]
        model.scale = autoscaler.on_demand(model.scale, self._loop.time())
        if not model.blocked:
            self._touch(model)
        self._recently_changed[model] = None
        return Done()

    def overloaded(self, instance: Instance) -> None:
        self._touch(self._models[instance.spec.alias])

    def planned(self, replicas: Iterable[Replica]) -> None:
        for replica in replicas:
            instance, left = replica.instance, replica.seen_in
            model, replica.seen_in = self._models[instance.spec.alias], instance.phase
            if instance.phase is not left:
                self._recently_changed[model] = None
                if instance.phase is Phase.STOPPED:
                    del model.replicas[instance.id]
                    self._replaced.discard(instance.id)
                if left in (Phase.LAUNCHING, Phase.EXITING) or instance.phase is Phase.STOPPED:
                    self._touch(model)
            self._route_changed(model, is_awaited=any(each.instance.slots.queued for each in model.replicas.values()))

    def _route_changed(self, model: _Model, *, is_awaited: bool) -> None:
        alias = model.record.defined.alias
        self.table.stale[alias] = model
        if is_awaited:
            if not self._awaited:
                self._loop.call_later(INSTANT_S, self._publish)
            self._awaited[alias] = None

    def _publish(self) -> None:
        awaited, self._awaited = self._awaited, {}
        for alias in awaited:
            self.table.refresh(alias)

    def _touch(self, model: _Model) -> None:
        if model not in self._due:
            self._due.add(model)
            self._loop.call_soon(lambda: self._reconcile(model, may_improve=False))

    def _survey(self, alias: str) -> Survey:
        self._visit_hosts()
        return Survey(self._facts_of(alias))

    def _visit_hosts(self) -> None:
        for name, host in self.hosts.items():
            if self._sites_at.get(name) != self._loop.time():
                self._sites[name], self._sites_at[name] = Site(host.report()), self._loop.time()

    def _reconcile(self, model: _Model, *, may_improve: bool) -> None:
        if self._is_closed:
            return
        self._due.discard(model)
        spec, reports = model.record.spec, model.reports()
        staying = [each for each in reports if not each.leaving]
        model.scale = autoscaler.rescale(model.scale, spec, staying, self._loop.time(), self._config)
        plan = reconcile(
            ModelSnapshot(
                record=model.record,
                instances=reports,
                scale=model.scale,
                sites=self._sites,
                store_id=_STORE,
                new_id=lambda: next(self._ids),
                survey=lambda: self._survey(spec.alias),
                replaced=self._replaced,
                may_improve=may_improve,
                replicas_needed=lambda alias: self._models[alias].replicas_needed,
                now=self._loop.time(),
            )
        )
        model.blocked = plan.blocked
        self._carry_out(model, plan)
        self._route_changed(model, is_awaited=True)
        if model.blocked:
            self._recently_changed[model] = None
        elif not model.scale.is_settled(spec) and not model.ticking:
            model.ticking = True
            self._loop.call_later(_TICK_S, self._tick, model)

    def _tick(self, model: _Model) -> None:
        model.ticking = False
        self._touch(model)

    def _carry_out(self, model: _Model, plan: Plan) -> None:
        for stop in plan.stop:
            self._models[stop.instance.model].replicas[stop.instance.id].instance.retire(stop.why)
            self._sites_at.pop(stop.instance.worker_id, None)
        for report, assignment in plan.update:
            model.replicas[report.id].instance.update(assignment)
            self._sites_at.pop(report.worker_id, None)
        if place := plan.place:
            model.replicas[place.assignment.id] = self.hosts[place.worker_id].add(place.assignment)
            self._sites_at.pop(place.worker_id, None)
            if place.assignment.replaces:
                self._replaced.add(place.assignment.replaces)
            self._touch(model)
        for report in plan.wake:
            model.replicas[report.id].instance.load()
