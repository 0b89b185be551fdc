"""The simulated manager: the real autoscaler, reconciler and routes, asked only when something can have changed."""

from collections.abc import Callable, Iterable
from itertools import count

from attrs import define, field

from poold.domain.errors import PoolError
from poold.domain.models.instance import InstanceReport, Status
from poold.domain.wire.routes import Route
from poold.manager.cluster.routing import route_of
from poold.manager.scheduling import autoscaler
from poold.manager.scheduling.placement import Site, Survey
from poold.manager.scheduling.reconciler import ModelSnapshot, Plan, reconcile
from poold.manager.state.records import API, ModelRecord
from poold.simulation.clock import Clock
from poold.simulation.host import GpuGroup, SimulatedHost
from poold.simulation.instance import SimulatedInstance
from poold.simulation.outcome import Run
from poold.simulation.scenario import Scenario
from poold.worker.instance.lifecycle import Phase

_STORE = "simulation"
_TICK_S = 0.5
# A real manager looks for better places every few seconds, which would take most of a simulation's time.
_IMPROVE_EVERY_S = 30
_IMPROVE_ALL_EVERY_S = 600


@define(eq=False)
class SimulatedModel:
    record: ModelRecord
    instances: dict[str, tuple[SimulatedInstance, GpuGroup]] = field(factory=dict)
    scale: autoscaler.Scale | None = None
    blocked: PoolError | None = None
    route: Route | None = None
    """Cached until the route may have changed."""
    ticking: bool = False

    @property
    def replicas(self) -> int:
        return self.scale.replicas if self.scale else 0

    def reports(self) -> list[InstanceReport]:
        return [bay.report(instance) for instance, bay in self.instances.values()]


class SimulatedManager:
    def __init__(self, scenario: Scenario, gpus: int, clock: Clock, run: Run) -> None:
        self.models = {
            spec.alias: SimulatedModel(ModelRecord(defined=spec, sources=(API,), created_at=0))
            for spec in scenario.models.values()
        }
        self.route_changed: Callable[[SimulatedModel], None] = lambda _: None
        self._config = scenario.config.manager
        self._clock = clock
        self._run = run
        self._hosts: dict[str, SimulatedHost] = {}
        for number, first in enumerate(range(0, gpus, scenario.gpus_per_host), 1):
            size = min(scenario.gpus_per_host, gpus - first)
            host = SimulatedHost(f"host-{number}", size, scenario, clock, self._entered, self._planned)
            self._hosts[host.id] = host
        self._sites: dict[str, Site] = {}
        self._sites_at: dict[str, float] = {}
        self._replaced: set[str] = set()
        self._due: set[SimulatedModel] = set()
        self._recently_changed: dict[SimulatedModel, None] = {}
        """The models that have changed since they last looked for better places."""
        self._ids = map(str, count(1))
        self._survey()
        for model in self.models.values():
            self.touch(model)
        clock.every(_IMPROVE_EVERY_S, self._improve)
        clock.every(_IMPROVE_ALL_EVERY_S, lambda: self._recently_changed.update(dict.fromkeys(self.models.values())))

    @property
    def is_starting(self) -> bool:
        return any(each.status is Status.STARTING for model in self.models.values() for each in model.reports())

    def route(self, model: SimulatedModel) -> Route:
        if model.route is None:
            model.route = route_of(
                model.record.spec.alias, model.record, model.reports(), model.replicas, model.blocked
            )
            assert model.route
        return model.route

    def touch(self, model: SimulatedModel) -> None:
        if model not in self._due:
            self._due.add(model)
            self._clock.soon(lambda: self._reconcile(model, may_improve=False))

    def demand(self, model: SimulatedModel) -> None:
        model.scale = autoscaler.on_demand(model.scale, self._clock.time)
        if not model.blocked:
            self.touch(model)
        self._recently_changed[model] = None

    def _entered(self, instance: SimulatedInstance, left: Phase) -> None:
        model, phase = self.models[instance.spec.alias], instance.phase
        self._recently_changed[model] = None
        if phase in (Phase.LAUNCHING, Phase.WAKING):
            (self._run.starts if phase is Phase.LAUNCHING else self._run.wakes).append(self._clock.time)
        elif phase is Phase.STOPPED:
            _, bay = model.instances.pop(instance.id)
            del bay.instances[instance.id]
            self._replaced.discard(instance.id)
        if left in (Phase.LAUNCHING, Phase.EXITING) or phase is Phase.STOPPED:
            self.touch(model)

    def _planned(self, instances: Iterable[SimulatedInstance]) -> None:
        for instance in instances:
            self._forget_route(self.models[instance.base.model])

    def _forget_route(self, model: SimulatedModel) -> None:
        model.route = None
        self.route_changed(model)

    def _improve(self) -> None:
        changed, self._recently_changed = self._recently_changed, {}
        if changed:
            self._survey()
        for model in changed:
            self._reconcile(model, may_improve=True)

    def _survey(self) -> Survey:
        for name, host in self._hosts.items():
            if self._sites_at.get(name) != self._clock.time:
                self._sites[name], self._sites_at[name] = Site(host.report()), self._clock.time
        return Survey()

    def _reconcile(self, model: SimulatedModel, *, may_improve: bool) -> None:
        self._due.discard(model)
        spec, reports = model.record.spec, model.reports()
        staying = [each for each in reports if not each.leaving]
        model.scale = autoscaler.rescale(model.scale, spec, staying, self._clock.time, self._config)
        plan = reconcile(
            ModelSnapshot(
                record=model.record,
                instances=reports,
                scale=model.scale,
                sites=self._sites,
                store_id=_STORE,
                new_id=lambda: next(self._ids),
                survey=self._survey,
                replaced=self._replaced,
                may_improve=may_improve,
                replicas_needed=lambda alias: self.models[alias].replicas,
            )
        )
        model.blocked = plan.blocked
        self._carry_out(model, plan)
        self._forget_route(model)
        if model.blocked:
            self._recently_changed[model] = None
        elif not model.scale.is_settled(spec) and not model.ticking:
            model.ticking = True
            self._clock.after(_TICK_S, lambda: self._tick(model))

    def _tick(self, model: SimulatedModel) -> None:
        model.ticking = False
        self.touch(model)

    def _carry_out(self, model: SimulatedModel, plan: Plan) -> None:
        for stop in plan.stop:
            self.models[stop.instance.model].instances[stop.instance.id][0].retire(stop.why)
            self._sites_at.pop(stop.instance.worker_id, None)
        if place := plan.place:
            model.instances[place.assignment.id] = self._hosts[place.worker_id].add(place.assignment)
            self._sites_at.pop(place.worker_id, None)
            if place.assignment.replaces:
                self._replaced.add(place.assignment.replaces)
            self.touch(model)
        for report in plan.wake:
            model.instances[report.id][0].load()
