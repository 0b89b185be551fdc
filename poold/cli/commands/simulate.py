"""`poold simulate`: how many GPUs a workload needs."""

import asyncio
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from attrs import fields
from click.core import ParameterSource

from poold.cli.client import Pool
from poold.cli.command import with_pool
from poold.cli.commands.reports.what_if import what_if
from poold.cli.durations import WHEN
from poold.cli.exits import Exit, Failed
from poold.cli.output.screen import Screen
from poold.config.loading import load_config
from poold.config.schema import Config
from poold.domain.checks import shown
from poold.domain.errors import PoolError, StartupError
from poold.domain.models.spec import MAX_REPLICAS
from poold.simulation import report
from poold.simulation.outcome import Goal, RunSummary
from poold.simulation.scenario import Scenario, Timings, models_for, past_splits
from poold.simulation.sizes import Bandwidth, facts_in, with_sizes
from poold.simulation.study import study
from poold.simulation.tables import TraceError
from poold.simulation.traces import Sampling, read_trace
from poold.util.units import DAY_S, plural

_MOST_GPUS = 4096
_FOR_POOL = ("since", "until", "add_hosts", "without_host", "add_model", "url", "admin_key")
_FOR_REAL_SIZES = ("pcie_gb_per_s", "disk_gb_per_s")
_FOR_TRACES = (
    "traces",
    "gpus",
    "plot",
    "gpu_gib",
    "gpus_per_host",
    "max_replicas",
    "from_hour",
    "until_hour",
    "max_cv",
    "window_s",
    "real_sizes",
)


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{shown(value)} is not a finite number.", param, ctx)
        return number


def _number(name: str, default: float | None, text: str, **limits: Any) -> Callable[[Any], Any]:
    return click.option(
        name, type=_Number(limits.pop("min", 0), **limits), default=default, show_default=True, help=text
    )


def _step(name: str, text: str) -> Callable[[Any], Any]:
    return _number(f"--{name.replace('_', '-')}", getattr(Timings(), name), text, max=DAY_S)


def _sizes(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    words = (text or "").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 9 and 0 < int(word) <= _MOST_GPUS for word in words):
        raise click.BadParameter(f"must list numbers from 1 to {_MOST_GPUS}, such as 8,12,16, not {shown(text)}.")
    return list(map(int, words))


def _plot_file(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    """Checked at once, since the plot comes after minutes of work."""
    if path is None:
        return None
    if path.suffix.lower() not in report.PLOT_FORMATS:
        raise click.BadParameter(f"must end in {', '.join(report.PLOT_FORMATS)}.")
    if not path.parent.is_dir():
        raise click.BadParameter(f"the folder {path.parent} does not exist.")
    if importlib.util.find_spec("matplotlib") is None:
        raise click.BadParameter("needs matplotlib, which is poold's extra 'plot'. Run: pip install matplotlib")
    return path


@click.command()
@click.argument("traces", metavar="TRACE...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--pool", "of_pool", is_flag=True, help="Replay the running pool's own traffic, hosts, sizes and times.")
@click.option("--since", metavar="WHEN", help=f"With --pool. {WHEN} Default: 1d.")
@click.option("--until", metavar="WHEN", help="With --pool.")
@click.option("--add-hosts", type=click.IntRange(-1000, 1000), default=0, help="With --pool: so many more, or fewer.")
@click.option("--without-host", metavar="ID", multiple=True, help="With --pool: this host is gone. Repeatable.")
@click.option("--add-model", metavar="LIKE", multiple=True, help="With --pool: one more like this one. Repeatable.")
@click.option("--url", metavar="URL", help="With --pool: the router, as for the other commands.")
@click.option("--admin-key", metavar="KEY", help="With --pool: a key that may see the pool.")
@click.option("--config", metavar="FILE", help="Take the models, [sleep] and the queue limits from this file.")
@click.option("--gpus", metavar="N,N", callback=_sizes, help="Try these pool sizes. Default: find the smallest.")
@_number("--wait-s", Goal().wait_s, "The goal: requests wait at most this long.")
@_number("--percent", Goal().percent, "The goal holds for this share of requests.", min_open=True, max=100)
@_number("--from-hour", 0, "Serve earlier requests, but do not count them.")
@_number("--until-hour", None, "Leave out the rest of the trace.")
@_number("--gpu-gib", 80, "Memory of each GPU.", min=0.1, max=1e6)
@click.option("--gpus-per-host", type=click.IntRange(1, 1024), default=8, show_default=True, help="In each host.")
@_number("--share", 0.85, "Of a GPU, for a model whose size the config does not give.", min_open=True, max=1)
@click.option(
    "--max-replicas",
    type=click.IntRange(1, MAX_REPLICAS),
    help="For a model that is not in the config. Default: unset, as in a real pool.",
)
@click.option("--real-sizes", is_flag=True, help="Take the sizes and times of the config's models from their files.")
@_number("--pcie-gb-per-s", Bandwidth().pcie_gb_per_s, "With --real-sizes: between a GPU and RAM.", min=0.001)
@_number("--disk-gb-per-s", Bandwidth().disk_gb_per_s, "With --real-sizes: from a host's disk.", min=0.001)
@_step("request_s", "A request's time, where the trace has none.")
@_step("start_s", "A cold start.")
@_step("sleep_s", "Falling asleep.")
@_step("wake1_s", "A wake from level 1.")
@_step("wake2_s", "A wake from level 2.")
@_step("stop_s", "Stopping an engine.")
@_number("--rate-scale", 1, "Multiply the trace's rates, or the pool's traffic, by this.", min_open=True)
@_number("--max-cv", None, "Cap the burstiness of the trace's rates.")
@_number("--window-s", None, "For how long a rate holds. Default: the shortest gap between times.", min_open=True)
@click.option("--seed", type=int, default=0, show_default=True, help="For drawing requests from rates.")
@click.option(
    "--plot",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_plot_file,
    help="Plot waiting time against GPUs (.svg, .png or .pdf).",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def simulate(
    traces: tuple[Path, ...], of_pool: bool, gpus: list[int], plot: Path | None, as_json: bool, **options: Any
) -> None:
    """Find how many GPUs a workload needs, by running poold's own decisions on a virtual clock.

    TRACE is poold's audit log, a CSV file of arrivals (time,model and perhaps duration_s), or one of rates
    (model,start_s,rate_per_s and perhaps cv). No daemon or GPU is needed. With --pool, the running pool is the trace:

    \b
      poold simulate --pool --since 7d --add-hosts -1 --rate-scale 2
    """
    _refuse_options(_FOR_TRACES if of_pool else _FOR_POOL, "does not go with --pool" if of_pool else "needs --pool")
    _refuse_options(() if options["real_sizes"] else _FOR_REAL_SIZES, "needs --real-sizes")
    if of_pool:
        _simulate_pool(as_json, options)
        return
    if not traces:
        raise click.UsageError("Give a TRACE, or --pool.")
    if options["real_sizes"] and not options["config"]:
        raise click.UsageError("--real-sizes needs --config, which says where each model's files are.")
    try:
        result = study(_scenario(traces, options), _goal(options), gpus, _tell)
    except (TraceError, StartupError, PoolError) as error:
        raise Failed(str(error), Exit.BAD_INPUT) from None
    click.echo(report.as_json(result) if as_json else report.as_text(result))
    if plot:
        try:
            report.plot(result, plot)
        except OSError as error:
            raise Failed(f"{plot} cannot be written: {error.strerror}.", Exit.BAD_INPUT) from None


def _refuse_options(names: tuple[str, ...], why: str) -> None:
    context = click.get_current_context()
    for each in context.command.params:
        if each.name in names and context.get_parameter_source(each.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{each.get_error_hint(context)} {why}.")


def _simulate_pool(as_json: bool, options: dict[str, Any]) -> None:
    async def command(pool: Pool, screen: Screen) -> None:
        await what_if(pool, screen, _goal(options), _timings(options), options)

    with_pool(command)(options["config"], as_json, url=options["url"], admin_key=options["admin_key"])


def _timings(options: dict[str, Any]) -> Timings:
    return Timings(**{each.name: options[each.name] for each in fields(Timings) if each.name in options})


def _scenario(traces: tuple[Path, ...], options: dict[str, Any]) -> Scenario:
    config = load_config(options["config"], os.environ) if options["config"] else Config()
    sampling = Sampling(**{each.name: options[each.name] for each in fields(Sampling)})
    trace = read_trace(traces, sampling)
    arrivals = past_splits(trace.arrivals, config)
    names = sorted({*trace.models, *(each.model for each in arrivals)} - config.splits.keys())
    for note in trace.notes:
        click.echo(note, err=True)
    facts = asyncio.run(facts_in(config, os.environ)) if options["real_sizes"] else {}
    sized = {
        name
        for spec in config.models.values()
        if spec.gpu_memory_utilization or spec.memory_gib is not None or spec.rules.is_remote or spec.alias in facts
        for name in (spec.alias, *spec.loras, *spec.aliases)
    }
    if unsized := len(set(names) - sized):
        what = f"The size of {unsized} of the {len(names)} models is unknown, so each counts as"
        fix = "Give --share, or --config with memory_gib or --real-sizes. With --pool, the real sizes are used."
        click.echo(f"Warning: {what} {options['share']:.0%} of a GPU of {options['gpu_gib']:g} GiB. {fix}", err=True)
    known = {name for spec in config.models.values() for name in (spec.alias, *spec.loras, *spec.aliases)}
    if known and (others := [shown(name) for name in names if name not in known]):
        click.echo(f"Not in {config.origin}, and so each a model of its own: {', '.join(others)}.", err=True)
    scenario = Scenario(
        arrivals=arrivals,
        models=models_for(names, config, options["share"], options["max_replicas"]),
        config=config,
        timings=_timings(options),
        gpu_gib=options["gpu_gib"],
        gpus_per_host=options["gpus_per_host"],
    )
    return with_sizes(scenario, facts, Bandwidth(**{name: options[name] for name in _FOR_REAL_SIZES}))


def _goal(options: dict[str, Any]) -> Goal:
    until_s = math.inf if options["until_hour"] is None else options["until_hour"] * 3600
    return Goal(
        percent=options["percent"], wait_s=options["wait_s"], from_s=options["from_hour"] * 3600, until_s=until_s
    )


def _tell(name: str, outcome: RunSummary) -> None:
    if sys.stderr.isatty():
        click.echo(f"{name}, {plural(outcome.gpus, 'GPU')}: {outcome.on_time_percent:.2f}% on time", err=True)
