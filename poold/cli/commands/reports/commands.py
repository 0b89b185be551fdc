"""`poold requests` and `poold report`."""

from pathlib import Path
from typing import Any

import click
from attrs import asdict
from rich.console import RenderableType

from poold.cli.client import Pool
from poold.cli.command import with_pool
from poold.cli.commands.reports.page import as_page
from poold.cli.commands.reports.tables import gpu_name, sections
from poold.cli.exits import Exit, Failed
from poold.cli.options import period_options
from poold.cli.output.screen import Cell, Screen, moment, table, text
from poold.domain import codec
from poold.util.spreadsheet import csv_heading, csv_lines
from poold.wire import operations as ops
from poold.wire.history.report import PoolReport, ReportQuery
from poold.wire.history.requests import PastRequest, RequestsQuery

_TIMES = {
    "duration_s": "TOTAL>",
    "queue_s": "QUEUE>",
    "wake_s": "WAKE>",
    "pause_s": "PAUSE>",
    "first_token_s": "FIRST TOKEN>",
    "generation_s": "GENERATION>",
}
_CSV_NAMES = ("kind", "model", "gpu", "team", "cause", "held_by")
_CSV_FIGURES = ("requests", "failed", "awake_gpu_hours", "busy_gpu_hours", "wait_s", "cost")
_CSV_COLUMNS = (*_CSV_NAMES, *_CSV_FIGURES, "message", "evidence", "command")


@click.command()
@period_options()
@click.option("--model", metavar="NAME", help="Only for this model or split.")
@click.option("--key", metavar="NAME", help="Only with this key.")
@click.option("--status", type=int, help="Only with this HTTP status.")
@click.option("--id", metavar="ID", help="Only the one with this X-Request-Id.")
@click.option("--min-duration-s", type=float, metavar="SECONDS", help="Only those that took at least this long.")
@click.option("--lines", "--limit", "-n", "limit", type=click.IntRange(1, 1000), default=50, help="Default: 50.")
@with_pool
async def requests(pool: Pool, screen: Screen, **filters: Any) -> None:
    """List past requests, with where their seconds went and why they waited.

    \b
      poold requests --since 2030-01-31T15:00 --until 2030-01-31T15:30 --min-duration-s 20
    """
    query = codec.read_strictly(filters, RequestsQuery)
    found = await pool.call(ops.LIST_REQUESTS, query)
    headings = ("ENDED", "ID", "MODEL", "KEY", "STATUS", *_TIMES.values(), "CAUSE")
    rows = [_request_row(each) for each in reversed(found.requests)]
    screen.result(found, table(headings, rows) if rows else "No request matches.")


def _request_row(request: PastRequest) -> list[Cell]:
    status = text(f"{request.status} {request.error or ''}".strip(), "red" if request.status >= 400 else "")
    times = (f"{getattr(request, name):.2f}" for name in _TIMES)
    return [moment(request.ended), request.id, request.model, request.key, status, *times, request.why]


@click.command()
@period_options("7d")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@click.option(
    "--html", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help="Write one file with plots."
)
@with_pool
async def report(pool: Pool, screen: Screen, as_csv: bool, html: Path | None, **period: Any) -> None:
    """Show what each model and GPU did, who waited and why, and what to change."""
    query = codec.read_strictly(period, ReportQuery)
    found = await pool.call(ops.GET_REPORT, query)
    screen.warn(found.warnings)
    if html:
        _save(html, as_page(found))
        screen.note(f"The report is in {html}.")
    if as_csv:
        click.echo(as_spreadsheet(found), nl=False)
    elif screen.as_json or not html:
        screen.result(found, *_as_text(found))


def _save(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise Failed(f"{path} cannot be written: {error.strerror}.", Exit.BAD_INPUT) from None


def _as_text(found: PoolReport) -> list[RenderableType]:
    parts: list[RenderableType] = [f"From {moment(found.since)} to {moment(found.until)}"]
    for title, headings, rows in sections(found):
        parts += ["", text(title, "bold"), table([each.upper() for each in headings], rows)]
    parts += ["", text("Advice" if found.advice else "There is no advice.", "bold")]
    for advice in found.advice:
        parts += [f"{advice.message} {advice.evidence}", text(f"  {advice.command}", "cyan")]
    return parts


def as_spreadsheet(found: PoolReport) -> bytes:
    """One table, whose first column says what each row is about."""
    rows = [asdict(each) | {"kind": "model"} for each in found.models]
    rows += [asdict(each) | {"kind": "gpu", "gpu": gpu_name(each)} for each in found.gpus]
    for model in found.models:
        rows += [asdict(each) | {"kind": "wait", "model": model.model} for each in model.waits]
        rows += [asdict(each) | {"kind": "team", "model": model.model} for each in model.teams]
    rows += [asdict(each) | {"kind": "advice", "model": " ".join(each.models)} for each in found.advice]
    return csv_heading(_CSV_COLUMNS) + csv_lines((dict.fromkeys(_CSV_COLUMNS) | row for row in rows), _CSV_COLUMNS)
