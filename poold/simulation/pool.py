"""Runs a scenario: the router's real pipeline sends each request to a simulated host, on a virtual clock."""

import asyncio
from typing import Any

from attrs import evolve

from poold.domain.access import KeySpec
from poold.domain.endpoints import CHAT
from poold.domain.errors import Code
from poold.router.admission.body import Body
from poold.router.allowances.leases import Leases
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.backends import Backends, LocalWorker
from poold.router.dispatch.request import ReplyWriter, Request
from poold.router.pipeline import Pipeline
from poold.router.stages.base import Context
from poold.simulation.loop import INSTANT_S, VirtualLoop
from poold.simulation.manager import SimulatedManager
from poold.simulation.outcome import REFUSED, Run
from poold.simulation.scenario import Scenario
from poold.util.tasks import Tasks
from poold.wire import operations as ops

_LONGEST_WARMING_S = 86_400


def simulate(scenario: Scenario, gpus: int) -> Run:
    """The pool starts warm: each model has been placed, and has started once, before the trace begins."""
    run = Run([REFUSED] * len(scenario.arrivals))

    def note_fault(_: object, context: dict[str, Any]) -> None:
        run.faults.append(repr(context.get("exception") or context["message"]))

    with asyncio.Runner(debug=False, loop_factory=VirtualLoop) as runner:
        runner.get_loop().set_exception_handler(note_fault)
        began = runner.run(_replay(scenario, gpus, run))
    if run.faults:
        raise RuntimeError(f"The simulation met a fault in poold: {run.faults[0]}.")
    moments = {name: [at - began for at in getattr(run, name)] for name in ("starts", "wakes", "found_cold")}
    return evolve(run, **moments)


async def _replay(scenario: Scenario, gpus: int, run: Run) -> float:
    """Return the moment at which the trace began."""
    now, tasks, manager = asyncio.get_running_loop().time, Tasks(), SimulatedManager(scenario, gpus, run)
    pipeline = _pipeline(scenario, manager, tasks)
    names = dict.fromkeys(each.key for each in scenario.arrivals)
    keys = {name: KeySpec(name=f"key-{number}") for number, name in enumerate(names)}

    async def ask(number: int) -> None:
        arrival = scenario.arrivals[number]
        spec, takes_s = scenario.models[arrival.model], scenario.takes_s(arrival)
        body = Body(b"%r" % takes_s, arrival.model if arrival.model in spec.loras else spec.alias)
        request = Request(id=str(number), endpoint=CHAT, key=keys[arrival.key], began=now(), body=body)
        outcome = await pipeline.dispatch(request, ReplyWriter())
        if outcome.answer:
            run.waits[number] = round(abs(now() - request.began - takes_s), 4)
            if outcome.model != body.model:
                run.fell_back.append(arrival.at)
        elif outcome.error and outcome.error.code is Code.INTERNAL_ERROR:
            run.faults.append(outcome.error.message)

    try:
        async with asyncio.TaskGroup() as background:
            improving = background.create_task(manager.keep_improving())
            await asyncio.sleep(INSTANT_S)
            while manager.is_starting and now() < _LONGEST_WARMING_S:
                await asyncio.sleep(max(scenario.timings.start_s / 4, 0.25))
            # The deepest first, so that a model which is to be awake finds its GPU free.
            for alias, level in sorted(scenario.first_levels.items(), key=lambda each: -each[1]):
                await manager.bring_to(alias, level)
            if scenario.first_levels:
                await asyncio.sleep(scenario.config.sleep.min_awake_s)
            began = now()
            async with asyncio.TaskGroup() as requests:
                for number, arrival in enumerate(scenario.arrivals):
                    await asyncio.sleep(max(began + arrival.at - now(), INSTANT_S))
                    requests.create_task(ask(number))
            improving.cancel()
    finally:
        await manager.close()
        await tasks.close()
    return began


def _pipeline(scenario: Scenario, manager: SimulatedManager, tasks: Tasks) -> Pipeline:
    # A trace has no prompts, so all requests would seem to share one prefix.
    config, table, service = evolve(scenario.config.router, prefix_affinity=False), manager.table, ops.Service()
    service.on(ops.DEMAND, manager.demand)
    workers = {name: LocalWorker(host, service) for name, host in manager.hosts.items()}
    leases, backends = Leases("router", lambda: table.policy), Backends(table, workers, None, lambda: 0, tasks)
    context = Context(
        config=lambda: config, table=table, leases=leases, backends=backends, manager=service, tasks=tasks
    )
    return Pipeline(context, Accounting(lambda *_: None, lambda _: None, backends, tasks, context.now))
