"""The simulated router: the real balancer chooses, and each request stands in its instance's real queue."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from attrs import define, field

from poold.domain.errors import Code, PoolError
from poold.router.dispatch.balancer import WITHDRAWALS_AT_MOST, Loads, in_turn, worth_leaving
from poold.simulation.clock import Clock
from poold.simulation.instance import SimulatedInstance
from poold.simulation.manager import SimulatedManager, SimulatedModel
from poold.simulation.outcome import Run
from poold.simulation.scenario import Scenario
from poold.worker.serving.lease import Lease


@define(eq=False)
class _Request:
    number: int
    model: SimulatedModel
    key: str
    began: float
    takes_s: float
    declined: set[str] = field(factory=set)
    withdrawals: int = 0
    has_deadline: bool = False
    place: "_Place | None" = None


@define(eq=False)
class _Place:
    """A request's place in a queue. It replaces the future that a real request awaits."""

    request: _Request
    instance: SimulatedInstance
    lease: Lease
    resolved: Callable[["_Place"], None]
    error: BaseException | None = None

    def cancelled(self) -> bool:
        return False

    def exception(self) -> BaseException | None:
        return self.error

    def set_result(self, _: None, /) -> None:
        self.resolved(self)

    def set_exception(self, error: BaseException, /) -> None:
        self.error = error
        self.resolved(self)


class SimulatedRouter:
    def __init__(self, scenario: Scenario, manager: SimulatedManager, clock: Clock, run: Run) -> None:
        self._scenario = scenario
        self._manager = manager
        self._clock = clock
        self._waits = run.waits
        self._loads = Loads()
        self._waiting: dict[SimulatedModel, dict[_Request, None]] = {}
        """The requests that are in a worker's queue, or wait here because the model has no instance."""
        self._due: set[SimulatedModel] = set()
        self._turn = self._running = 0
        manager.route_changed = self._reconsider

    @property
    def has_waiters(self) -> bool:
        """A running request counts, since it may yet be paused."""
        return bool(self._waiting or self._running)

    def arrive(self, number: int) -> None:
        arrival = self._scenario.arrivals[number]
        model = self._manager.models[self._scenario.models[arrival.model].alias]
        self._dispatch(_Request(number, model, arrival.key, self._clock.time, self._scenario.takes_s(arrival)))

    def _dispatch(self, request: _Request) -> None:
        model = request.model
        instance = self._choose(request)
        if instance is None:
            self._manager.demand(model)
            if not request.declined and not self._manager.route(model).refusal:
                self._wait(request)
            return
        self._loads.sent[instance.id] += 1
        self._loads.last_sent[instance.id] = self._clock.time
        lease = instance.slots.new_lease(request.key)
        if instance.slots.try_acquire(lease):
            self._serve(request, instance, lease)
            return
        place = request.place = _Place(request, instance, lease, self._resolved)
        self._loads.waiting[instance.id] += 1
        self._wait(request)
        try:
            instance.slots.enqueue(lease, place)
        except PoolError as error:
            place.set_exception(error)
        instance.view = None
        if self._loads.sent[instance.id] > instance.spec.slots:
            self._manager.touch(model)
        self._reconsider(model)

    def _choose(self, request: _Request) -> SimulatedInstance | None:
        instances = request.model.instances
        open_to_it = [
            each for each, _ in instances.values() if not (each.record.leaving or each.id in request.declined)
        ]
        if len(open_to_it) < 2:
            return next(iter(open_to_it), None)
        targets = [each for each in self._manager.route(request.model).targets if each.id not in request.declined]
        self._turn += 1
        return instances[in_turn(targets, self._loads, self._turn)[1][0].id][0]

    def _wait(self, request: _Request) -> None:
        self._waiting.setdefault(request.model, {})[request] = None
        if not request.has_deadline:
            request.has_deadline = True
            deadline = request.began + self._scenario.config.router.queue_timeout_s
            self._clock.at(deadline, lambda: self._withdraw(request))

    def _stop_waiting(self, request: _Request) -> None:
        line = self._waiting[request.model]
        del line[request]
        if not line:
            del self._waiting[request.model]
        if request.place:
            _decrement(self._loads.waiting, request.place.instance.id)
            request.place = None

    def _withdraw(self, request: _Request) -> None:
        if request in self._waiting.get(request.model, ()):
            place = request.place
            self._stop_waiting(request)
            if place:
                _decrement(self._loads.sent, place.instance.id)
                place.instance.view = None
                place.lease.release()

    def _resolved(self, place: _Place) -> None:
        request, instance = place.request, place.instance
        self._stop_waiting(request)
        if place.error is None:
            self._serve(request, instance, place.lease)
            return
        _decrement(self._loads.sent, instance.id)
        instance.view = None
        if not (isinstance(place.error, PoolError) and place.error.code is Code.MODEL_NOT_FOUND):
            request.declined.add(instance.id)
        self._clock.soon(lambda: self._dispatch(request))

    def _serve(self, request: _Request, instance: SimulatedInstance, lease: Lease) -> None:
        self._waits[request.number] = self._clock.time - request.began
        self._running += 1
        instance.stats.mark_busy(self._clock.time)
        instance.view = None
        instance.run_request(request.takes_s, partial(self._finish, request, instance, lease))

    def _finish(self, request: _Request, instance: SimulatedInstance, lease: Lease, paused_s: float) -> None:
        self._waits[request.number] += paused_s
        self._running -= 1
        instance.mark_used()
        instance.view = None
        lease.release()
        _decrement(self._loads.sent, instance.id)
        self._reconsider(request.model)

    def _reconsider(self, model: SimulatedModel) -> None:
        if model in self._waiting and model not in self._due:
            self._due.add(model)
            self._clock.soon(lambda: self._rebalance(model))

    def _rebalance(self, model: SimulatedModel) -> None:
        self._due.remove(model)
        line = self._waiting.get(model, {})
        moving = [each for each in line if each.place is None] if model.instances else []
        if line and len(model.instances) > 1 and len(targets := self._manager.route(model).targets) > 1:
            worse, room = worth_leaving(targets, self._loads)
            movable = [
                each
                for each in (line if worse else ())
                if each.place and each.place.instance.id in worse and each.withdrawals < WITHDRAWALS_AT_MOST
            ]
            moving += sorted(movable, key=lambda each: each.number)[:room]
        for request in moving:
            request.withdrawals += request.place is not None
            self._withdraw(request)
        for request in moving:
            self._dispatch(request)


def _decrement(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
