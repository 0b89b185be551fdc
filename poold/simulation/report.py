"""A study as text, as JSON and as a plot."""

import json
import math
from pathlib import Path
from typing import Any

from attrs import asdict

from poold.simulation.outcome import RunSummary
from poold.simulation.study import Curve, Study
from poold.util.units import plural

PLOT_FORMATS = (".svg", ".png", ".pdf")


def as_json(study: Study) -> str:
    """A wait that never ended, or a time without a limit, is null."""
    scenario = study.scenario

    def plain(value: Any) -> dict[str, Any]:
        return asdict(value, value_serializer=lambda _, __, each: None if each == math.inf else each)

    def curve(each: Curve) -> dict[str, Any]:
        return {"fewest_gpus": each.fewest, "runs": [plain(outcome) for outcome in each.outcomes]}

    return json.dumps(
        {
            "simulated": True,
            "models": len(scenario.models),
            "goal": plain(study.goal),
            "settings": {
                "gpu_gib": scenario.gpu_gib,
                "gpus_per_host": scenario.gpus_per_host,
                "sleep_ram_gib": scenario.sleep_ram_gib,
                "timings": plain(scenario.timings),
                "sleep": plain(scenario.config.sleep),
            },
            "poold": curve(study.poold),
            "stop_and_start": curve(study.baseline),
            "dedicated_gpus": study.dedicated_gpus,
        },
        indent=2,
    )


def as_text(study: Study) -> str:
    scenario, goal = study.scenario, study.goal
    settings = asdict(scenario.config.sleep).items()
    sleep = ", ".join(f"{name} = {value:g}" for name, value in settings if value is not None)
    header = ["", "GPUs", f"within {goal.wait_s:g} s", "median", f"p{goal.percent:g}", "longest"]
    rows = [[*header, "refused", "found cold", "cold starts", "wakes"]]
    rows += [_row(curve.name, each) for curve in (study.poold, study.baseline) for each in curve.outcomes]
    if any(spec.fallbacks for spec in scenario.models.values()):
        counts = [f"{each.fell_back:,}" for curve in (study.poold, study.baseline) for each in curve.outcomes]
        rows = [[*row, cell] for row, cell in zip(rows, ["fell back", *counts], strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join(
        [
            f"Simulated: {plural(study.poold.outcomes[0].requests, 'request')} "
            f"for {plural(len(scenario.models), 'model')}, "
            f"on GPUs of {scenario.gpu_gib:g} GiB.",
            f"Each host has {scenario.sleep_ram_gib:,g} GiB of RAM for sleepers (sleep_ram_gib under [worker]).",
            f"[sleep] {sleep}",
            "",
            *table,
            "",
            f"Simulated GPUs with which {goal.percent:g}% of requests wait {goal.wait_s:g} s or less:",
            *(f"  {curve.name}: {_verdict(curve)}" for curve in (study.poold, study.baseline)),
            f"  GPUs of its own for each model: {study.dedicated_gpus}",
        ]
    )


def _row(name: str, outcome: RunSummary) -> list[str]:
    waits = (outcome.median_s, outcome.goal_percentile_s, outcome.longest_s)
    return [
        name,
        str(outcome.gpus),
        # Rounded down, so that a miss never reads as the goal.
        f"{math.floor(outcome.on_time_percent * 100 + 1e-6) / 100:.2f}%",
        *("never" if wait == math.inf else f"{wait:.1f} s" for wait in waits),
        *(f"{count:,}" for count in (outcome.refused, outcome.found_cold, outcome.cold_starts, outcome.wakes)),
    ]


def _verdict(curve: Curve) -> str:
    if curve.fewest is None:
        largest = curve.outcomes[-1]
        return f"not met with {largest.gpus}; most often late are {', '.join(map(repr, largest.most_late))}"
    bounded = curve.fewest == 1 or any(each.gpus == curve.fewest - 1 for each in curve.outcomes)
    return str(curve.fewest) if bounded else f"{curve.fewest} or fewer"


def plot(study: Study, path: Path) -> None:
    """Needs the extra `plot`."""
    from matplotlib.figure import Figure

    goal, figure = study.goal, Figure(figsize=(9, 3.6), layout="constrained")
    waits, shares = figure.subplots(1, 2, sharex=True)
    for curve in (study.poold, study.baseline):
        label = curve.name if curve.fewest is None else f"{curve.name}: {plural(curve.fewest, 'GPU')}"
        sizes = [each.gpus for each in curve.outcomes]
        waits.plot(sizes, [each.goal_percentile_s for each in curve.outcomes], marker="o", markersize=4, label=label)
        shares.plot(sizes, [100 - each.on_time_percent for each in curve.outcomes], marker="o", markersize=4)
    waits.set_ylabel(f"Wait of {goal.percent:g}% of requests (s)")
    shares.set_ylabel(f"Requests that wait over {goal.wait_s:g} s (%)")
    for axes, limit in ((waits, goal.wait_s), (shares, 100 - goal.percent)):
        axes.axhline(limit, color="grey", linestyle="--", linewidth=1, label="goal")
        axes.set(xlabel="GPUs", xlim=(0, None), ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.25)
    figure.legend(*waits.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Simulated waiting time against GPUs ({plural(len(study.scenario.models), 'model')})")
    figure.savefig(path, dpi=120)
