"""Keeps each model's instances supplied with lines, from all batches.

A worker decides when a line may run or wake a model. The feeder decides which lines wait there, and for which instance.
"""

import asyncio
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from poold.batch.backlog import Backlog, Line, LineSource
from poold.batch.room import LineRoom
from poold.config.schema import BatchConfig
from poold.domain.errors import Code, PoolError, as_pool_error
from poold.models.instance import InstanceReport
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.request import Background, Outcome, ReplyWriter
from poold.router.pipeline import Pipeline
from poold.router.table import RouteTable
from poold.util.tasks import Tasks, restart_on_error, set_within
from poold.wire.routes import Readiness, Route, Target

_TICK_S = 0.25
# After a line has been turned away at once.
_SHORTEST_REST_S = 0.05
_LONGEST_PAUSE_S = 600
# For so long, a cancellation or a stop waits for the lines that a paid service works on.
_PAID_PATIENCE_S = 10
# So that sending does not hold up the event loop.
_LINES_AT_A_TIME = 16
# A model keeps a GPU from another key's batch for so many times quiet_s, and at least for so long.
_TURN_IN_QUIET_TIMES = 5
_SHORTEST_TURN_S = 10


class Replicas(Protocol):
    """The manager, as the feeder sees it."""

    def instances_of(self, alias: str, /) -> Sequence[InstanceReport]: ...

    def set_batch_replicas(self, alias: str, count: int, /) -> None: ...


class _GivenUp(PoolError):
    def __init__(self) -> None:
        super().__init__(Code.REQUEST_TIMEOUT, "The line's batch was cancelled, or the daemon stopped.")


class _Attempt(ReplyWriter):
    """One try of a line."""

    def __init__(self, line: Line, target: Target | None, *, is_paid: bool) -> None:
        super().__init__()
        self.line, self.target = line, target
        self.instance = target.id if target else ""
        self.costs_money = False
        self._is_paid = is_paid

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self.costs_money = self._is_paid


class _Lane:
    """The work for one model or adapter."""

    def __init__(self, now: float) -> None:
        self.backlog = Backlog()
        self.attempts: dict[asyncio.Task[None], _Attempt] = {}
        self.sent: Counter[str] = Counter()
        self.resting_until: dict[str, float] = {}
        """By instance, after an error that was not the line's."""
        self.last_error = ""
        self.is_awake = False
        self.since = now
        """When `is_awake` or `yields_to` last changed, or when it last had lines under way after yielding."""
        self.yields_to: _Lane | None = None

    @property
    def keys(self) -> set[str]:
        return self.backlog.keys | {each.line.source.key.name for each in self.attempts.values()}


class Feeder:
    def __init__(
        self,
        pipeline: Pipeline,
        table: RouteTable,
        controller: Replicas,
        config: Callable[[], BatchConfig],
        tasks: Tasks,
    ) -> None:
        self._pipeline = pipeline
        self._table = table
        self._now = asyncio.get_running_loop().time
        self._controller = controller
        self._config = config
        self._tasks = tasks
        self._lanes: dict[str, _Lane] = {}
        self._replicas: dict[str, int] = {}
        # Lines that wait for a wake may do so for long, and must not keep those for awake models back.
        self._room_awake, self._room_asleep = LineRoom(), LineRoom()
        self._leaving: set[LineSource] = set()
        self._has_room = asyncio.Event()
        self._sending = tasks.spawn(self._run())

    def add(self, source: LineSource, spans: dict[str, "array[int]"]) -> None:
        for name, each in spans.items():
            self._lane(name).backlog.add(source, each)
        self._has_room.set()

    async def remove(self, source: LineSource) -> None:
        """Return once none of its lines is under way."""
        self._leaving.add(source)
        try:
            await _end({task: each for task, each in self._attempts() if each.line.source is source})
        finally:
            self._leaving.remove(source)
            for lane in self._lanes.values():
                lane.backlog.remove(source)

    async def close(self) -> None:
        self._sending.cancel()
        await _end(dict(self._attempts()))

    def why_waiting(self, names: Iterable[str]) -> str:
        for name, lane in ((name, self._lanes[name]) for name in names if name in self._lanes):
            route = self._table.route_for(name)
            instances = self._controller.instances_of(route.alias) if route else []
            if lane.yields_to:
                return f"{name} has left its GPU to another key's batch."
            if lane.is_awake:
                return lane.last_error or f"The free slots of {name} are taken."
            told = [each.error or (each.detail and f"{name} is {each.detail}.") for each in instances]
            return next(
                filter(None, [*told, route.why_none if route else None, lane.last_error]),
                f"{name} waits for a GPU that is quiet.",
            )
        return ""

    def is_running(self, source: LineSource) -> bool:
        return any(
            each.line.source is source
            for lane in self._lanes.values()
            if lane.is_awake
            for each in lane.attempts.values()
        )

    def is_paying_for(self, source: LineSource) -> bool:
        return any(each.costs_money and each.line.source is source for _, each in self._attempts())

    def _attempts(self) -> Iterable[tuple[asyncio.Task[None], _Attempt]]:
        return (each for lane in self._lanes.values() for each in lane.attempts.items())

    def _lane(self, name: str) -> _Lane:
        return self._lanes.get(name) or self._lanes.setdefault(name, _Lane(self._now()))

    @restart_on_error
    async def _run(self) -> None:
        review_at = 0.0
        while True:
            await set_within(self._has_room, _TICK_S if self._lanes else None)
            self._has_room.clear()
            if (now := self._now()) >= review_at:
                review_at = now + _TICK_S
                self._review(now)
            # The lane with the fewest lines under way goes first, since a key has one room for all its lanes.
            for name, lane in sorted(self._lanes.items(), key=lambda each: len(each[1].attempts)):
                if lane.backlog.size and not lane.yields_to:
                    self._fill(name, lane, now)
            await asyncio.sleep(0)

    def _fill(self, name: str, lane: _Lane, now: float) -> None:
        route = self._table.route_for(name)
        targets = [each for each in _targets_of(name, route) if lane.resting_until.get(each.id, 0) <= now]

        def may_go(source: LineSource) -> bool:
            return not source.is_held and source not in self._leaving and room.has_any_for(source.key.name)

        for _ in range(_LINES_AT_A_TIME):
            target = _choose(targets, lane)
            if not target and (route or lane.resting_until.get("", 0) > now):
                return
            room = self._room_awake if target and target.readiness is Readiness.AWAKE else self._room_asleep
            line = lane.backlog.take(now, may_go)
            if line is None:
                return
            self._start(lane, _Attempt(line, target, is_paid=bool(route and is_remote(route))), room)
        self._has_room.set()

    def _start(self, lane: _Lane, attempt: _Attempt, room: LineRoom) -> None:
        key, size = attempt.line.source.key.name, attempt.line.span.size

        def ended(task: asyncio.Task[None]) -> None:
            del lane.attempts[task]
            lane.sent[attempt.instance] -= 1
            room.give_back(key, size)
            self._has_room.set()

        lane.sent[attempt.instance] += 1
        room.take(key, size)
        task = self._tasks.spawn(self._send(lane, attempt))
        lane.attempts[task] = attempt
        task.add_done_callback(ended)

    async def _send(self, lane: _Lane, attempt: _Attempt) -> None:
        line, source, began = attempt.line, attempt.line.source, self._now()
        try:
            background = Background(attempt.instance, self._config().quiet_s, line.failures)
            request = await source.request_for(line.span, background)
        except Exception as failure:
            lane.backlog.put_back(line)
            source.hold((error := as_pool_error(failure)).retry_after_s, error.message)
            return
        if request is None:
            return
        outcome = await self._pipeline.dispatch(request, attempt)
        if isinstance(outcome.error, _GivenUp):
            source.charge(outcome)
        elif outcome.is_postponed:
            if outcome.charge:
                source.charge(outcome)
            self._postpone(lane, attempt, outcome, began)
        else:
            lane.last_error = ""
            source.finish(request, outcome)

    def _postpone(self, lane: _Lane, attempt: _Attempt, outcome: Outcome, began: float) -> None:
        line, instance, error, now = attempt.line, attempt.instance, outcome.error, self._now()
        assert error
        # A split may have been changed, so that another model serves the line now.
        (self._lane(outcome.model) if outcome.model else lane).backlog.put_back(line)
        if outcome.failures != line.failures:
            line.failures, line.due_at = outcome.failures, now + error.retry_after_s
        elif error.code is Code.RATE_LIMIT_EXCEEDED:
            line.source.hold(max(error.retry_after_s, _SHORTEST_REST_S), error.message)
        elif error.code is not Code.MODEL_NOT_READY:
            if not lane.last_error:
                # Others have just passed, so the cause may be this line, as if it is larger than a service's rate.
                line.due_at, line.refusals = now + min(2**line.refusals - 1, _LONGEST_PAUSE_S), line.refusals + 1
            lane.last_error = error.message
            lane.resting_until[instance] = now + max(error.retry_after_s, _SHORTEST_REST_S)
        elif now - began <= _SHORTEST_REST_S:
            lane.last_error, lane.resting_until[instance] = "", now + _SHORTEST_REST_S

    def _review(self, now: float) -> None:
        self._lanes = {name: lane for name, lane in self._lanes.items() if lane.backlog.size or lane.attempts}
        keys = {key for lane in self._lanes.values() for key in lane.keys}
        self._room_awake.keys = self._room_asleep.keys = max(len(keys), 1)
        table, lines = self._table, Counter[str]()
        targets = {name: _targets_of(name, table.route_for(name)) for name in self._lanes}
        for name, lane in self._lanes.items():
            awake = {each.id for each in targets[name] if each.readiness is Readiness.AWAKE}
            if bool(awake) != lane.is_awake:
                lane.is_awake, lane.since = bool(awake), now
            if awake and not any(lane.sent[each] for each in awake):
                _recall(lane, awake)
            if route := table.route_for(name):
                lines[route.alias] += lane.backlog.size + len(lane.attempts)
        self._take_turns(targets, now)
        wanted = {alias: math.ceil(count / _capacity(table.routes[alias])) for alias, count in lines.items()}
        for alias in self._replicas.keys() | wanted.keys():
            self._controller.set_batch_replicas(alias, wanted.get(alias, 0))
        self._replicas = wanted

    def _take_turns(self, targets: dict[str, list[Target]], now: float) -> None:
        """A worker never evicts a model for a batch while it has lines, so a lane yields by sending no more.

        It does so only for another key. One key's work goes model by model, with the fewest swaps.
        """
        turn_s = max(_TURN_IN_QUIET_TIMES * self._config().quiet_s, _SHORTEST_TURN_S)
        overdue = [
            (name, lane) for name, lane in self._lanes.items() if not lane.is_awake and now - lane.since > turn_s
        ]
        for name, lane in self._lanes.items():
            if other := lane.yields_to:
                # The other may be kept out by clients too, and then yielding would only leave the GPU idle.
                if (
                    other.is_awake
                    or other not in self._lanes.values()
                    or (not lane.attempts and lane.is_awake and now - lane.since > turn_s / 4)
                ):
                    lane.yields_to, lane.since = None, now
                elif lane.attempts:
                    lane.since = now
            elif lane.is_awake and now - lane.since > turn_s:
                own = {each.id for each in targets[name]}
                blocked = (each for rival, each in overdue if any(own.intersection(at.rivals) for at in targets[rival]))
                if other := next((each for each in blocked if each.keys - lane.keys), None):
                    lane.yields_to, lane.since = other, now


def _targets_of(name: str, route: Route | None) -> list[Target]:
    return [each for each in route.targets if name in (route.alias, *each.loras)] if route else []


def _capacity(route: Route) -> int:
    return route.targets[0].capacity if route.targets else 1 << 30


def _choose(targets: list[Target], lane: _Lane) -> Target | None:
    """An awake instance gets a few lines more than it runs, so that no slot waits for the next.

    Any other gets one, which wakes it when its GPU allows, if there is work enough for it.
    """
    awake = [each for each in targets if each.readiness is Readiness.AWAKE]
    if not awake or lane.backlog.size > sum(each.capacity for each in awake):
        asleep = [each for each in targets if each not in awake]
        enough = asleep[: max(math.ceil(lane.backlog.size / asleep[0].capacity), 1)] if asleep else []
        if unasked := next((each for each in enough if not lane.sent[each.id]), None):
            return unasked
    with_room = (each for each in awake if lane.sent[each.id] < each.capacity + each.capacity // 8 + 1)
    return min(with_room, key=lambda each: lane.sent[each.id] / each.capacity, default=None)


def _recall(lane: _Lane, awake: set[str]) -> None:
    """The last lines must not wait for a GPU that may never be quiet, while another instance has nothing to do."""
    for attempt in lane.attempts.values():
        if attempt.target and attempt.instance not in awake and not attempt.costs_money:
            attempt.scope.cancel(PoolError(Code.MODEL_NOT_READY, "Another instance is awake."))


async def _end(attempts: dict[asyncio.Task[None], _Attempt]) -> None:
    """A line that is being paid for may finish. If it takes too long, it is given up, and charged all the same."""
    for task, attempt in attempts.items():
        if not attempt.costs_money:
            task.cancel()
    if attempts:
        for task in (await asyncio.wait(attempts, timeout=_PAID_PATIENCE_S))[1]:
            attempts[task].scope.cancel(_GivenUp())
        await asyncio.wait(attempts)
