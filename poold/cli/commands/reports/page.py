"""The report as one HTML file, which has no script and loads nothing."""

import time
from collections.abc import Iterator, Sequence
from html import escape

from poold.cli.commands.reports.tables import ReportTable, gpu_name, sections
from poold.wire.history.report import PoolReport

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>poold report</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid #8884; overflow-wrap: anywhere }
th:not(.number) { min-width: 8rem }
.number { text-align: right; white-space: nowrap }
figure { margin: 1.5rem 0 }
figcaption { font-weight: 600 }
svg { display: block; width: 100%; height: 9rem; border-bottom: 1px solid #888 }
.ends { display: flex; justify-content: space-between; color: #888 }
.bars { display: grid; grid-template-columns: minmax(8rem, 1fr) 4fr; gap: .3rem 1rem; overflow-wrap: anywhere }
.bars svg { height: 1.2rem; border: 0 }
.whole { fill: #8fb8de } .part { fill: #1f5f99 } .failed { fill: #d1495b }
pre { padding: .5rem; background: #8882; white-space: pre-wrap }
</style>"""
_HOURS = "GPU hours awake, and in dark those busy"


def as_page(report: PoolReport) -> str:
    per = "an hour" if report.step_s == 3600 else "a day"
    hours = [(each.began, each.awake_gpu_hours, each.busy_gpu_hours) for each in report.steps]
    counts = [(each.began, each.requests, each.failed) for each in report.steps]
    parts = [
        _HEAD,
        f"<h1>poold report</h1><p>From {_moment(report.since)} to {_moment(report.until)}</p>",
        _columns(_HOURS, per, report, hours, "part"),
        _columns("Requests, and in red those that failed", per, report, counts, "failed"),
        _bars("Each model", [(each.model, each.awake_gpu_hours, each.busy_gpu_hours) for each in report.models]),
        _bars("Each GPU", [(gpu_name(each), each.awake_gpu_hours, each.busy_gpu_hours) for each in report.gpus]),
        *map(_table, sections(report)),
        *_advice(report),
    ]
    return "\n".join([*parts, "</html>\n"])


def _columns(title: str, per: str, report: PoolReport, steps: Sequence[tuple[float, float, float]], tone: str) -> str:
    if not (most := max((whole for _, whole, _ in steps), default=0)):
        return ""
    first, last = steps[0][0], steps[-1][0] + report.step_s
    boxes = "".join(
        f'<rect class="{name}" x="{(began - first) / report.step_s + 0.05:.2f}" width="0.9" y="{1 - value / most:.4f}" '
        f'height="{value / most:.4f}"><title>{_moment(began)}: {_figure(value)}</title></rect>'
        for began, whole, part in steps
        for name, value in (("whole", whole), (tone, part))
    )
    return (
        f"<figure><figcaption>{title}: at most {_figure(most)} in {per}</figcaption>"
        f"{_svg(title, (last - first) / report.step_s, boxes)}"
        f'<div class="ends"><span>{_moment(first)}</span><span>{_moment(last)}</span></div></figure>'
    )


def _bars(title: str, rows: Sequence[tuple[str, float, float]]) -> str:
    if not (most := max((awake for _, awake, _ in rows), default=0)):
        return ""
    lines = "".join(
        f"<span>{escape(name)}</span>"
        + _svg(
            f"{awake:.3g} hours awake, {busy:.3g} busy",
            1,
            f'<rect class="whole" height="1" width="{awake / most:.4f}"/>'
            f'<rect class="part" height="1" width="{busy / most:.4f}"/>',
        )
        for name, awake, busy in rows
    )
    return f'<figure><figcaption>{title}: {_HOURS}</figcaption><div class="bars">{lines}</div></figure>'


def _svg(title: str, width: float, shapes: str) -> str:
    return f'<svg role="img" aria-label="{title}" viewBox="0 0 {width:g} 1" preserveAspectRatio="none">{shapes}</svg>'


def _table(table: ReportTable) -> str:
    kinds = [' class="number"' if heading.endswith(">") else "" for heading in table.headings]

    def row(tag: str, cells: Sequence[str]) -> str:
        shown = (f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(shown)}</tr>\n"

    head = row("th", [heading.rstrip(">") for heading in table.headings])
    return f"<h2>{table.title}</h2><table>{head}{''.join(row('td', cells) for cells in table.rows)}</table>"


def _advice(report: PoolReport) -> Iterator[str]:
    yield "<h2>Advice</h2>" if report.advice else "<h2>Advice</h2><p>There is none.</p>"
    for each in report.advice:
        yield f"<p><b>{escape(each.message)}</b> {escape(each.evidence)}</p><pre>{escape(each.command)}</pre>"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _moment(unix_time: float) -> str:
    return time.strftime("%F %H:%M UTC", time.gmtime(max(unix_time, 0)))
