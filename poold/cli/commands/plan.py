"""`poold plan`."""

from typing import Any

import click
from rich.console import RenderableType

from poold.cli.client import Pool
from poold.cli.command import with_pool
from poold.cli.exits import Exit
from poold.cli.fields import FIELDS_HELP, spec_fields, spec_from, spec_options
from poold.cli.output.screen import Screen, table, text
from poold.wire import operations as ops
from poold.wire.messages import Nothing


@click.command(epilog=FIELDS_HELP)
@spec_options
@with_pool
async def plan(pool: Pool, screen: Screen, source: str, **given: Any) -> None:
    """Say where a model would go, and why. It changes nothing, and exits 1 if there is no place.

    SOURCE is as for `poold models add`, or the alias of a model in the pool, such as one that is pending.

    \b
      poold plan Qwen/Qwen3-8B --max-model-len 8192
      poold plan qwen --gpu 1
    """
    known = next((each for each in (await pool.call(ops.LIST_MODELS, Nothing())).models if each.alias == source), None)
    view = await pool.call(ops.PLAN_MODEL, spec_from(source, base=spec_fields(known) if known else None, **given))
    rows = [(each.worker_id, each.device, each.reason) for each in view.verdicts]
    details: list[RenderableType] = ["", table(("HOST", "DEVICE", "VERDICT"), rows)] if rows else []
    screen.result(
        view,
        text(view.reason, "green" if view.fits else "yellow"),
        *(text(each, "yellow") for each in view.warnings),
        *details,
    )
    if not view.fits:
        raise click.exceptions.Exit(Exit.FAILED)
