"""`poold simulate --pool`: replays the pool's own traffic, first as it was and then with changes."""

import asyncio
import math
from typing import Any

from attrs import asdict, evolve

from poold.cli.client import Pool
from poold.cli.durations import time_from
from poold.cli.output.screen import Cell, Screen, table
from poold.domain import codec
from poold.simulation import replay
from poold.simulation.outcome import Goal, RunSummary
from poold.simulation.pool import simulate
from poold.simulation.scenario import Scenario, Timings
from poold.wire import operations as ops
from poold.wire.history.requests import PastRequest, RequestsQuery
from poold.wire.messages import Nothing
from poold.wire.views import EventSearch

_MOST_REQUESTS = 200_000
_PAGE = 1000
_TRUSTED_POINTS = 3
_ONLY_SIMULATED = ("cold_starts", "wakes", "fell_back")
_TITLES = {"real": "really", "reproduced": "simulated", "what_if": "simulated, with the changes"}


async def what_if(pool: Pool, screen: Screen, goal: Goal, assumed: Timings, options: dict[str, Any]) -> None:
    times = {"since": time_from(options["since"] or "1d"), "until": time_from(options["until"]), "limit": _PAGE}
    recording = replay.Recording(
        requests=await _requests(pool, screen, codec.read_strictly(times, RequestsQuery)),
        models=(await pool.call(ops.LIST_MODELS, Nothing())).models,
        workers=(await pool.call(ops.LIST_WORKERS, Nothing())).workers,
        events=(await pool.call(ops.SEARCH_EVENTS, EventSearch(limit=5000))).events,
        tuning=await pool.call(ops.GET_TUNING, Nothing()),
    )
    past = replay.replay_of(recording, assumed, options["share"])
    for note in past.notes:
        screen.note(note)
    changed = _changed(past.scenario, options)
    results = {"real": RunSummary.of(past.scenario.gpus, past.scenario.arrivals, past.real, goal)}
    for name, scenario in {"reproduced": past.scenario, "what_if": changed}.items():
        if scenario:
            run = await asyncio.to_thread(simulate, scenario, scenario.gpus)
            results[name] = RunSummary.of(scenario.gpus, scenario.arrivals, run, goal)
    _show(screen, goal, results)


async def _requests(pool: Pool, screen: Screen, query: RequestsQuery) -> list[PastRequest]:
    found: dict[int, PastRequest] = {}
    while len(found) < _MOST_REQUESTS:
        page, before = (await pool.call(ops.LIST_REQUESTS, query)).requests, len(found)
        found |= {each.number: each for each in page}
        if len(page) < _PAGE or len(found) == before:
            return list(found.values())
        query = evolve(query, until=page[-1].ended)
    screen.note(f"Only the last {len(found):,} requests of that time are replayed. Give --until for earlier ones.")
    return list(found.values())


def _changed(scenario: Scenario, options: dict[str, Any]) -> Scenario | None:
    changed = scenario
    for like in options["add_model"]:
        changed = replay.with_model_like(changed, like)
    if options["add_hosts"] or options["without_host"]:
        changed = replay.with_hosts(changed, options["add_hosts"], options["without_host"])
    if options["rate_scale"] != 1:
        changed = replay.with_traffic(changed, options["rate_scale"], options["seed"])
    return None if changed is scenario else changed


def _show(screen: Screen, goal: Goal, results: dict[str, RunSummary]) -> None:
    gap = abs(results["real"].on_time_percent - results["reproduced"].on_time_percent)
    doubt = " That is too far off to trust a simulated change." if gap > _TRUSTED_POINTS else ""
    data = {name: asdict(each) | {"late_percent": 100 - each.on_time_percent} for name, each in results.items()}
    data["real"] = {name: value for name, value in data["real"].items() if name not in _ONLY_SIMULATED}
    headings = ("", "GPUS>", "REQUESTS>", "LATE>", "MEDIAN WAIT>", "P95>", "REFUSED>", "MOST OFTEN LATE")
    screen.result(
        {"simulated": True, "wait_s": goal.wait_s, "difference_points": gap, **codec.parse_json(codec.to_json(data))},
        f"The simulation reproduces the share of late requests within {gap:.1f} points.{doubt}",
        f"A request is late if it waits for more than {goal.wait_s:g} s, or is refused.",
        "",
        table(headings, [_row(_TITLES[name], each) for name, each in results.items()]),
    )


def _row(title: str, result: RunSummary) -> list[Cell]:
    waits = ("never" if each == math.inf else f"{each:.1f} s" for each in (result.median_s, result.p95_s))
    late = f"{100 - result.on_time_percent:.1f}%"
    return [title, result.gpus, f"{result.requests:,}", late, *waits, result.refused, ", ".join(result.most_late)]
