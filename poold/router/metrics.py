"""What this router has served: totals for Prometheus, and the last few minutes for the dashboard's plots."""

import asyncio
import operator
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from poold.router.dispatch.balancer import Loads
from poold.router.table import RouteTable
from poold.telemetry.metrics import Family, Histogram, Labels, counter, gauge, histogram
from poold.util.tasks import restart_on_error
from poold.wire.views import History, Point

_STEP_S = 2
_QUEUE_LOOK_S = 0.5
_WINDOW_S = 300
_NO_MODEL = ""
"""The label for all unknown model names, so that clients cannot create time series."""


class _Totals(NamedTuple):
    requests: int = 0
    failed: int = 0
    succeeded: int = 0
    ttft_s: float = 0
    duration_s: float = 0
    wait_s: float = 0
    tokens: int = 0


class _Tally:
    __slots__ = ("by_status", "completion_tokens", "duration", "points", "prompt_tokens", "sampled", "ttft", "wait")

    def __init__(self) -> None:
        self.by_status = {200: 0}
        self.prompt_tokens = self.completion_tokens = 0
        self.ttft, self.duration, self.wait = Histogram(), Histogram(), Histogram()
        self.points: deque[Point] = deque()
        self.sampled = _Totals()

    def step(self) -> _Totals | None:
        """What was added since the last call, if anything was."""
        before, requests = self.sampled, sum(self.by_status.values())
        if requests == before.requests:
            return None
        failed = sum(count for status, count in self.by_status.items() if status >= 500)
        times = self.ttft.sum, self.duration.sum, self.wait.sum
        self.sampled = _Totals(requests, failed, self.by_status[200], *times, self.completion_tokens)
        return _Totals._make(map(operator.sub, self.sampled, before))


def _extend(points: deque[Point], now: float, step: _Totals | None, waiting: int) -> None:
    while points and points[0].time < now - _WINDOW_S:
        points.popleft()
    if step or waiting:
        step = step or _Totals()
        point = Point(
            time=now,
            requests=step.requests,
            failed=step.failed,
            waiting=waiting,
            ttft_s=round(step.ttft_s / step.succeeded, 4) if step.succeeded else None,
            duration_s=round(step.duration_s / step.succeeded, 4) if step.succeeded else None,
            wait_s=round(step.wait_s / step.requests, 4) if step.requests else None,
            tokens=step.tokens,
        )
        points.append(point)


def _later(points: deque[Point], after: float) -> tuple[Point, ...]:
    return tuple(takewhile(lambda point: point.time > after, reversed(points)))[::-1]


class RouterMetrics:
    def __init__(self, table: RouteTable, loads: Loads) -> None:
        self._table = table
        self._loads = loads
        self._tallies: dict[str, _Tally] = {}
        self._total: deque[Point] = deque()
        self._uncounted: list[Mapping[str, Any]] = []
        self.count = self._uncounted.append
        """Takes an inference request's audit entry. Entries are counted many at a time, which is far cheaper."""

    @restart_on_error
    async def keep_history(self) -> None:
        """Steps end at multiples of their length, so that a plot's bins each hold the same number of them."""
        while True:
            deepest: Counter[str] = Counter()
            step = time.time() // _STEP_S
            while time.time() // _STEP_S == step:
                await asyncio.sleep(_QUEUE_LOOK_S - time.time() % _QUEUE_LOOK_S + 0.001)
                self._catch_up()
                deepest |= self._by_model(self._loads.waiting)
            self._drop_deleted()
            for alias in deepest:
                self._tally_for(alias)
            now, steps = (step + 1) * _STEP_S, {name: tally.step() for name, tally in self._tallies.items() if name}
            for name, each in steps.items():
                _extend(self._tallies[name].points, now, each, deepest[name])
            sums = [sum(column) for column in zip(*filter(None, steps.values()), strict=True)]
            _extend(self._total, now, _Totals._make(sums) if sums else None, deepest.total())

    def history(self, models: Iterable[str] | None = None, after: float = 0) -> History:
        names = self._tallies.keys() if models is None else self._tallies.keys() & models
        plotted = {name: points for name in names if (points := _later(self._tallies[name].points, after))}
        total = _later(self._total, after)
        return History(now=time.time(), step_s=_STEP_S, window_s=_WINDOW_S, models=plotted, total=total)

    def families(self) -> Iterator[Family]:
        self._catch_up()
        self._drop_deleted()
        tallies: dict[Labels, _Tally] = {(name,): tally for name, tally in self._tallies.items()}
        served = {model: tally for model, tally in tallies.items() if model != (_NO_MODEL,)}
        yield counter(
            "poold_requests_total",
            "Inference requests that have ended.",
            ("model", "status"),
            {(*model, str(status)): n for model, tally in tallies.items() for status, n in tally.by_status.items()},
        )
        yield counter(
            "poold_tokens_total",
            "Tokens read and written by engines.",
            ("model", "kind"),
            {(*model, "prompt"): tally.prompt_tokens for model, tally in served.items()}
            | {(*model, "completion"): tally.completion_tokens for model, tally in served.items()},
        )
        for name, help, part in (
            ("poold_ttft_seconds", "From a request's arrival to the first byte of its reply.", "ttft"),
            ("poold_request_duration_seconds", "From a request's arrival to the end of its reply.", "duration"),
            ("poold_request_wait_seconds", "Time spent waiting for a wake or a slot.", "wait"),
        ):
            yield histogram(name, help, ("model",), {model: getattr(tally, part) for model, tally in served.items()})
        sent = self._by_model(self._loads.sent)
        yield gauge(
            "poold_requests_in_flight",
            "Requests that this router has passed to an instance, running or queued.",
            ("model",),
            {(alias,): sent[alias] for alias in self._table.routes},
        )

    def _catch_up(self) -> None:
        for entry in self._uncounted:
            tally = self._tallies.get(entry["model"]) or self._tally_for(entry["model"])
            status, by_status = entry["status"], tally.by_status
            by_status[status] = by_status.get(status, 0) + 1
            tally.prompt_tokens += entry["prompt_tokens"]
            tally.completion_tokens += entry["completion_tokens"]
            tally.wait.add(entry["queue_s"])
            if status == 200:
                tally.ttft.add(entry["ttft_s"] or 0)
                tally.duration.add(entry["duration_s"])
        self._uncounted.clear()

    def _tally_for(self, name: str | None) -> _Tally:
        name = name if name and self._table.route_for(name) else _NO_MODEL
        if name not in self._tallies:
            self._tallies[name] = _Tally()
        return self._tallies[name]

    def _drop_deleted(self) -> None:
        for name in [name for name in self._tallies if name != _NO_MODEL and not self._table.route_for(name)]:
            del self._tallies[name]

    def _by_model(self, by_instance: Mapping[str, int]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for alias, route in self._table.routes.items() if by_instance else ():
            for target in route.targets:
                if target.id in by_instance:
                    counts[alias] += by_instance[target.id]
        return counts
