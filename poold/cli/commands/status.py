"""`poold status`."""

import asyncio
import time
from collections.abc import Iterator, Sequence

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from poold.cli.client import Pool, is_outage
from poold.cli.command import follow, with_pool
from poold.cli.output.model_views import drains_of, model_list
from poold.cli.output.screen import Cell, Screen, state, table, text
from poold.domain.errors import PoolError
from poold.domain.gpus import Device, label
from poold.domain.models.level import Level
from poold.models.instance import InstanceReport
from poold.util.units import GIB
from poold.wire import operations as ops
from poold.wire.messages import ModelView, Nothing, WorkerView

_BAR_WIDTH = 24
_WATCH_EVERY_S = 1
# Each part also has its own character, for terminals and readers without colour.
_PARTS = (("awake", "█#", "green"), ("asleep", "▓=", "blue"), ("other programs", "▒x", "yellow"), ("free", "·.", "dim"))


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@with_pool
async def status(pool: Pool, screen: Screen, watch: bool) -> None:
    """Show hosts, GPU memory, models and queues, and why a model is not running."""

    async def look() -> tuple[dict[str, object], list[RenderableType]]:
        view = await pool.overview()
        mark = int(screen.out.options.ascii_only)
        shown = [*_hosts(view.workers, view.models, mark), text(""), *model_list(view.models)]
        warnings = (await pool.call(ops.LIST_SPLITS, Nothing())).warnings
        shown += [text(each, "yellow") for each in warnings]
        return {"workers": view.workers, "models": view.models, "warnings": warnings}, shown

    value, shown = await look()
    if not watch:
        screen.result(value, *shown)
    elif screen.as_json or not screen.out.is_terminal:

        async def repeat() -> None:
            value, shown = await look()
            screen.item(value, *shown, "")

        screen.item(value, *shown, "")
        await follow(screen, repeat, _WATCH_EVERY_S)
    else:
        with Live(console=screen.out, screen=True, auto_refresh=False) as live:
            while True:
                live.update(Group(text(f"{pool.url} at {time.strftime('%T')}", "dim"), "", *shown), refresh=True)
                await asyncio.sleep(_WATCH_EVERY_S)
                try:
                    _, shown = await look()
                except PoolError as error:
                    if not is_outage(error):
                        raise
                    shown = [text(error.message, "red")]


def _hosts(workers: Sequence[WorkerView], models: Sequence[ModelView], mark: int) -> Iterator[RenderableType]:
    if not workers:
        yield text("No worker has joined. `poold doctor` on a worker's host says why.", "yellow")
        return
    rows: list[list[Cell]] = []
    parts = [part for model in models for each in model.instances for part in each.parts]
    for worker in workers:
        here = [each for each in parts if each.worker_id == worker.worker_id]
        devices = [_device(device, here, mark) for device in worker.gpu_info] or [[None, "", ""]]
        rows.append([worker.worker_id, state(worker.status), *devices[0]])
        rows.extend(["", "", *device] for device in devices[1:])
    yield table(("HOST", "STATUS", "DEVICE", "MEMORY", "GiB USED>"), rows)
    yield Text("  ").join(Text.assemble((marks[mark], style), (f" {name}", "dim")) for name, marks, style in _PARTS)
    yield from (text(f"{worker.worker_id}: {worker.error}", "yellow") for worker in workers if worker.error)
    yield from drains_of(workers)


def _device(device: Device, instances: Sequence[InstanceReport], mark: int) -> list[Cell]:
    on_it = [each for each in instances if device.index in each.allocation.devices]
    asleep = sum(each.held_bytes for each in on_it if each.sleep_level in (Level.SLEEP_1, Level.SLEEP_2))
    sizes = (sum(each.held_bytes for each in on_it) - asleep, asleep, device.foreign_bytes)
    bar = Text(no_wrap=True)
    for (_, marks, style), cells in zip(_PARTS, bar_cells(sizes, device.total_bytes), strict=True):
        bar.append(marks[mark] * cells, style)
    name = label([device.index]) + " (one process)" * device.single_process
    return [name, bar, f"{sum(sizes) / GIB:.1f} / {device.total_bytes / GIB:.1f}"]


def bar_cells(sizes: Sequence[int], total: int) -> list[int]:
    """The cells of each size, and then of the rest. A small size still gets one."""
    cells = [max(round(_BAR_WIDTH * size / max(total, sum(sizes))), 1) if size > 0 else 0 for size in sizes]
    while sum(cells) > _BAR_WIDTH:
        cells[cells.index(max(cells))] -= 1
    return [*cells, _BAR_WIDTH - sum(cells)]
