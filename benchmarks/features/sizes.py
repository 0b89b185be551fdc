"""Simulated: the day of `benchmarks.savings`, with models of real sizes and with the times that follow from those.

    python -m benchmarks.features.sizes servegen-day.csv model-configs

The folder holds the config.json of public models, each as PUBLISHER--NAME.json. Each client of the trace gets one of
them at random. A config does not say how large the weights are, so that is worked out from the name.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from itertools import cycle
from pathlib import Path

from benchmarks import savings
from benchmarks.support.harness import RESULTS
from poold.engines.vllm.sizing.facts import facts_of
from poold.simulation import report
from poold.simulation.outcome import Goal
from poold.simulation.sizes import Bandwidth, with_sizes
from poold.simulation.study import study
from poold.simulation.tables import TraceError
from poold.simulation.traces import Sampling, read_trace
from poold.weights.files import ModelFiles

MOST_WEIGHTS_GB = 150
# With the scales, and the layers that stay in 16 bits.
BYTES_OF_A_WEIGHT = {"fp4": 0.6, "fp8": 1.05}


def weights_gb(name, config):
    """None unless the name counts all parameters, as "Qwen3-30B-A3B" does, and "8x7B" and "17B-16E" do not."""
    if not (billions := re.search(r"-([\d.]+)b(?!-\d+e)\b", name, re.IGNORECASE)):
        return None
    stored = f"{name} {config.get('quantization_config', {}).get('quant_method')}".lower()
    return float(billions[1]) * next((size for kind, size in BYTES_OF_A_WEIGHT.items() if kind in stored), 2)


def models_in(folder):
    """The facts of those whose size is known, and not above `MOST_WEIGHTS_GB`."""
    found = []
    for path in sorted(folder.glob("*.json")):
        config = json.loads(path.read_bytes())
        if (size := weights_gb(path.stem, config)) and size <= MOST_WEIGHTS_GB:
            facts = facts_of(ModelFiles(int(size * 1e9), {"config.json": config}), ())
            found += [] if facts.doubt else [facts]
    return found


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("configs", type=Path)
    parser.add_argument("--gpus", type=int, nargs="+", default=[], help="pool sizes to try, in place of a search")
    parser.add_argument("--hours", type=float, default=12, help="count only so many, from noon")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pcie-gb-per-s", type=float, default=Bandwidth().pcie_gb_per_s)
    parser.add_argument("--disk-gb-per-s", type=float, default=Bandwidth().disk_gb_per_s)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args(argv)
    if not (kinds := models_in(args.configs)):
        parser.error(f"{args.configs} has no config whose name gives a size, such as Qwen--Qwen3-8B.json")
    try:
        trace = read_trace([args.trace], Sampling(rate_scale=0.01, max_cv=4, seed=args.seed))
    except TraceError as error:
        parser.error(str(error))

    day = savings.day(trace, savings.HALF_DAY_S - savings.LEAD_IN_S, 1000)
    aliases = sorted(spec.alias for spec in day.models.values())
    random.Random(args.seed).shuffle(aliases)
    bandwidth = Bandwidth(pcie_gb_per_s=args.pcie_gb_per_s, disk_gb_per_s=args.disk_gb_per_s)
    scenario = with_sizes(day, dict(zip(aliases, cycle(kinds))), bandwidth)
    sizes = sorted(each.weights_bytes / 1e9 for each in scenario.facts.values())
    spread = dict(sorted(Counter(spec.fewest_gpus for spec in scenario.models.values()).items()))
    about = f"{len(kinds)} configs, of {sizes[0]:.0f} to {sizes[-1]:.0f} GB, with a median of"
    about += f" {sizes[len(sizes) // 2]:.0f}. Models by their number of GPUs: {spread}."

    def tell(name, outcome):
        print(f"{name}, {outcome.gpus} GPUs: {outcome.on_time_percent:.2f}% on time", file=sys.stderr, flush=True)

    goal = Goal(from_s=savings.LEAD_IN_S, until_s=savings.LEAD_IN_S + args.hours * 3600)
    print(text := f"{about}\n{report.as_text(study(scenario, goal, args.gpus, tell))}")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "sizes.txt").write_text(text + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
