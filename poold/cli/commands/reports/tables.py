"""The report's tables, for a terminal and for a page."""

from collections.abc import Sequence
from typing import NamedTuple

from poold.domain.gpus import label
from poold.domain.quotas import amount
from poold.wire.history.report import GpuFigures, ModelFigures, PoolReport

_USE = ("Awake GPU h>", "Busy GPU h>", "Busy>", "Requests>", "Failed>", "Waited s>")


class ReportTable(NamedTuple):
    title: str
    headings: tuple[str, ...]
    """One that ends in ">" is that of a column of numbers."""
    rows: Sequence[tuple[str, ...]]


def sections(report: PoolReport) -> list[ReportTable]:
    models = [(each.model, *_use(each), amount(each.cost)) for each in report.models]
    gpus = [(gpu_name(each), *_use(each), ", ".join(each.models)) for each in report.gpus]
    waits = [
        (model.model, each.why, f"{each.requests:,}", f"{each.wait_s:,.1f}", f"{each.wait_s / each.requests:,.1f}")
        for model in report.models
        for each in model.waits
    ]
    teams = [(each.team or "(no team)", f"{each.requests:,}", amount(each.cost)) for each in report.teams]
    tables = (
        ReportTable("Models", ("Model", *_USE, "Cost>"), models),
        ReportTable("GPUs", ("GPU", *_USE, "Models"), gpus),
        ReportTable("Waits", ("Model", "Cause", "Requests>", "Waited s>", "Mean s>"), waits),
        ReportTable("Teams", ("Team", "Requests>", "Cost>"), teams),
    )
    return [each for each in tables if each.rows]


def gpu_name(gpu: GpuFigures) -> str:
    return f"{gpu.worker_id} {label([gpu.index])}"


def _use(figures: ModelFigures | GpuFigures) -> tuple[str, ...]:
    awake, busy = figures.awake_gpu_hours, figures.busy_gpu_hours
    hours = (f"{each:,.1f}" if each >= 10 else f"{each:.3f}" for each in (awake, busy))
    share = f"{busy / awake:.0%}" if awake else "-"
    return *hours, share, f"{figures.requests:,}", f"{figures.failed:,}", f"{figures.wait_s:,.1f}"
