"""Simulated: the GPUs that a day of production traffic needs, with poold and by stopping and starting engines.

    python -m benchmarks.savings servegen-day.csv [--small | --replay]

The trace is one day of request rates from ServeGen (github.com/alibaba/ServeGen, Apache-2.0).
"""

import argparse
import asyncio
import json
import math
import sys
from collections import Counter
from pathlib import Path

from attrs import evolve

from benchmarks.support.harness import RESULTS
from benchmarks.support.replay import compare
from poold.config.schema import Config, WorkerConfig
from poold.simulation import report
from poold.simulation.outcome import Goal
from poold.simulation.scenario import Scenario, models_for
from poold.simulation.study import study
from poold.simulation.tables import TraceError
from poold.simulation.traces import Sampling, read_trace

HALF_DAY_S = 12 * 3600
LEAD_IN_S = 3600
TARGET_GPUS = 15
SHARE = 0.85
SMALL_MODELS = 20
SMALL_GPUS = 4

STRETCH_S = 480
STRETCH_GPUS = 6
SPEED = 2


def day(trace, from_s, sleep_ram_gib=None, max_replicas=None):
    """The pool starts warm at `from_s`, with the models that are used from then on."""
    config = Config(worker=WorkerConfig(sleep_ram_gib=sleep_ram_gib))
    arrivals = [each._replace(at=each.at - from_s) for each in trace.arrivals if each.at >= from_s]
    models = models_for(sorted({each.model for each in arrivals}), config, SHARE, max_replicas)
    return Scenario(arrivals=arrivals, models=models, config=config)


def part_of(whole, step, until_s=math.inf, most=None):
    """Every third or fourth model, by their traffic, beginning with the third busiest."""
    arrivals = [each for each in whole.arrivals if each.at < until_s]
    names = sorted(name for name, _ in Counter(each.model for each in arrivals).most_common()[2::step][:most])
    return evolve(
        whole,
        arrivals=[each for each in arrivals if each.model in names],
        models={name: whole.models[name] for name in names},
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--gpus", type=int, nargs="+", default=[], help="pool sizes to try, in place of a search")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true", help="run the first twelve hours only")
    parser.add_argument("--max-replicas", type=int, help="for every model; with 1, there are no spares")
    parser.add_argument("--no-prefetch", action="store_true", help="as if reading the weights early saved nothing")
    parser.add_argument("--small", action="store_true", help=f"{SMALL_MODELS} of the models on {SMALL_GPUS} GPUs")
    parser.add_argument("--sleep-ram-gib", type=float, help="each host's RAM for sleepers, by default 1,000")
    parser.add_argument("--replay", action="store_true", help="compare with real daemons instead (5 minutes)")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args(argv)
    try:
        trace = read_trace([args.trace], Sampling(rate_scale=0.01, max_cv=4, seed=args.seed))
    except TraceError as error:
        parser.error(str(error))
    if not args.tune and trace.arrivals[-1].at < HALF_DAY_S:
        parser.error(f"{args.trace} ends before noon, and the second half of its day is what counts")
    args.out.mkdir(parents=True, exist_ok=True)

    if args.replay:
        # So few GPUs that the models have to compete, and RAM for all, so that every wake takes equally long.
        stretch = part_of(day(trace, HALF_DAY_S, 1e6, args.max_replicas), 3, STRETCH_S)
        figures = json.dumps(asyncio.run(compare(stretch, STRETCH_GPUS, SPEED)), indent=2)
        (args.out / "savings-replay.json").write_text(figures)
        print(figures)
        return 0

    def tell(name, outcome):
        print(f"{name}, {outcome.gpus} GPUs: {outcome.on_time_percent:.2f}% on time", file=sys.stderr, flush=True)

    from_s, goal = (0, Goal(until_s=HALF_DAY_S)) if args.tune else (HALF_DAY_S - LEAD_IN_S, Goal(from_s=LEAD_IN_S))
    scenario = evolve(day(trace, from_s, args.sleep_ram_gib, args.max_replicas), prefetches=not args.no_prefetch)
    if args.small:
        scenario = part_of(scenario, 4, goal.until_s, SMALL_MODELS)
    result = study(scenario, goal, args.gpus or [SMALL_GPUS] * args.small, tell)
    name, text = "savings" + "-tune" * args.tune + "-small" * args.small, report.as_text(result)
    met = args.small or (result.poold.fewest is not None and result.poold.fewest <= TARGET_GPUS)
    if not args.small:
        text += f"\nThe target of {TARGET_GPUS} GPUs or fewer is {'met' if met else 'MISSED'}."
    print(text)
    (args.out / f"{name}.txt").write_text(text + "\n")
    (args.out / f"{name}.json").write_text(report.as_json(result))
    report.plot(result, args.out / f"{name}.svg")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
