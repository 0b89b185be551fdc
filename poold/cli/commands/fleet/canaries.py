"""`poold models canary`, `promote` and `abort`."""

import asyncio
import math
import time
from collections.abc import Iterator

import click
from rich.console import RenderableType

from poold.cli.client import Pool
from poold.cli.command import alias_argument, with_pool
from poold.cli.exits import Exit, Failed
from poold.cli.fields import FIELDS_HELP, change_options, changes_from
from poold.cli.output.model_views import change_plan
from poold.cli.output.screen import Screen, ago, moment, state, table
from poold.cli.readiness import until_ready, wait_options
from poold.domain import codec
from poold.wire import operations as ops
from poold.wire.canaries.admin import CanaryRequest, CanaryView, Spread
from poold.wire.messages import ByAlias, ModelStatus

_POLL_S = 0.2
_MEASURES = {
    "wait_s": "wait, s",
    "ttft_s": "first token, s",
    "duration_s": "duration, s",
    "tokens_per_s": "tokens a second",
    "reply_tokens": "tokens in a reply",
}


@click.command(epilog=FIELDS_HELP)
@alias_argument
@change_options
@click.option("--percent", type=float, help="Its share of the sessions. Default: 5.")
@click.option("--mirror/--no-mirror", default=None, help="Give it only copies, whose answers no client gets.")
@click.option("--pairs", is_flag=True, help="Print sampled answers of both versions, from a mirror.")
@click.option("--dry-run", is_flag=True, help="Only say where it would go.")
@wait_options
@with_pool
async def canary(
    pool: Pool,
    screen: Screen,
    alias: str,
    assignments: tuple[str, ...],
    unset: tuple[str, ...],
    percent: float | None,
    mirror: bool | None,
    pairs: bool,
    dry_run: bool,
    no_wait: bool,
    timeout: float | None,
) -> None:
    """Try a change on a share of a model's requests, or compare the two versions.

    \b
      poold models canary qwen revision=v2 --percent 5
      poold models canary qwen
      poold models canary qwen --percent 50
    """
    if dry_run or assignments or unset or percent is not None or mirror is not None:
        changes = changes_from(await pool.call(ops.GET_MODEL, ByAlias(alias)), assignments, unset)
        fields = {"alias": alias, "changes": changes, "percent": percent, "mirror": mirror}
        request = codec.read_strictly(fields, CanaryRequest)
        if dry_run:
            planned = await pool.call(ops.PLAN_CANARY, request)
            screen.result(planned, *change_plan(planned))
            return
        view = await pool.call(ops.START_CANARY, request)
        screen.warn(view.warnings)
        view = view if no_wait else await _until_it_serves(pool, screen, view, timeout)
        screen.result(view, *_comparison(view))
    elif pairs:
        found = await pool.call(ops.CANARY_PAIRS, ByAlias(alias))
        shown = (
            table((), [(moment(each.time), each.request), ("stable", each.stable), ("canary", each.canary), ("", "")])
            for each in found.pairs
        )
        screen.result(found, *shown if found.pairs else ["There are no pairs yet. Only a mirror samples them."])
    else:
        view = await pool.call(ops.GET_CANARY, ByAlias(alias))
        screen.result(view, *_comparison(view))


@click.command()
@alias_argument
@wait_options
@with_pool
async def promote(pool: Pool, screen: Screen, alias: str, no_wait: bool, timeout: float | None) -> None:
    """Make a model's canary the model. The canary's engines keep running."""
    await until_ready(pool, screen, await pool.call(ops.PROMOTE_CANARY, ByAlias(alias)), no_wait, timeout)


@click.command()
@alias_argument
@with_pool
async def abort(pool: Pool, screen: Screen, alias: str) -> None:
    """End a model's canary, and keep the model as it is."""
    screen.done(await pool.call(ops.ABORT_CANARY, ByAlias(alias)))


async def _until_it_serves(pool: Pool, screen: Screen, view: CanaryView, timeout: float | None) -> CanaryView:
    """If the canary cannot start, it ends, and the next call fails with the cause."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with screen.progress() as report:
        while view.canary.status is ModelStatus.STARTING:
            doing = "; ".join(filter(None, (each.detail for each in view.canary.instances))) or "starting"
            if time.monotonic() > deadline:
                raise Failed(f"The canary of {view.alias} is not ready yet, and carries on: {doing}.", Exit.NOT_YET)
            report(f"the canary of {view.alias}: {doing}")
            await asyncio.sleep(_POLL_S)
            view = await pool.call(ops.GET_CANARY, ByAlias(view.alias))
    return view


def _comparison(view: CanaryView) -> Iterator[RenderableType]:
    sides, gets = (view.stable, view.canary), "copies of " if view.mirror else ""
    changes = f"The canary of {view.alias} changes {', '.join(view.changed)}."
    yield f"{changes} It began {ago(view.started_at)}, and gets {gets}{view.percent:g}% of the sessions."
    sure = {
        name: "-" if each is None else f"{math.floor(1000 * each) / 10:g}%" for name, each in view.confidence.items()
    }
    yield table(
        ("", "STABLE>", "CANARY>", "SURE THEY DIFFER>"),
        [
            ("status", *(state(each.status) for each in sides), ""),
            ("requests", *(each.requests for each in sides), ""),
            ("failed", *(each.failed for each in sides), sure["failed"]),
            *(
                (label, *(_spread(getattr(each, name)) for each in sides), sure[name])
                for name, label in _MEASURES.items()
            ),
            ("cost", *(f"{each.cost:.4g}" for each in sides), ""),
        ],
    )
    yield "Each pair of figures is the median and the 95th percentile."
    yield from filter(None, [view.canary.error])


def _spread(spread: Spread) -> str:
    return "-" if spread.median is None else f"{spread.median:g} / {spread.p95:g}"
