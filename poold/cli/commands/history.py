"""`poold logs`, `poold events` and `poold audit`."""

import json
from collections.abc import Sequence
from typing import Any

import click
from rich.text import Text

from poold.cli.client import Pool
from poold.cli.command import alias_argument, follow, with_pool
from poold.cli.options import period_options
from poold.cli.output.screen import Screen, moment, text
from poold.domain import codec
from poold.domain.events import TROUBLE, WORTH_A_LOOK, PoolEvent
from poold.wire import operations as ops
from poold.wire.access.audit import AuditedChange, AuditQuery
from poold.wire.messages import ByAlias, EventQuery, LogQuery
from poold.wire.views import EventSearch

_FOLLOW_EVERY_S = 0.3
_MOST_EVENTS = 2000

follow_option = click.option("--follow", "-f", "following", is_flag=True, help="Keep printing, until Ctrl-C.")


@click.command()
@alias_argument
@click.option("--lines", "-n", type=click.IntRange(0, 10_000), default=100, help="Of each replica. Default: 100.")
@follow_option
@with_pool
async def logs(pool: Pool, screen: Screen, alias: str, lines: int, following: bool) -> None:
    """Print the logs of a model's engines, from whichever hosts they run on.

    Once there is more than one replica or host, each line begins with its host and instance.
    """
    model = await pool.call(ops.GET_MODEL, ByAlias(alias))
    if not model.instances:
        screen.note(f"{alias} has no engine, as it is {model.status}. {model.error or ''}".strip())
    cursor, seen = "", {part.id for each in model.instances for part in each.parts}

    async def print_new() -> None:
        nonlocal cursor
        page = await pool.call(ops.MODEL_LOGS, LogQuery(alias=alias, lines=lines, cursor=cursor))
        cursor = page.cursor
        seen.update(line.instance for line in page.lines)
        for line in page.lines:
            origin = f"{line.worker_id} {line.instance[:6]} | " if len(seen) > 1 else ""
            screen.item(line, Text.assemble(text(origin, "cyan"), text(line.text)))

    await print_new()
    if following:
        await follow(screen, print_new, _FOLLOW_EVERY_S)


@click.command()
@click.option("--model", metavar="ALIAS", help="Only about this model.")
@click.option("--worker", metavar="ID", help="Only on this host.")
@click.option("--search", metavar="WORDS", default="", help="Only those that have all of these words.")
@period_options()
@click.option(
    "--lines", "-n", type=click.IntRange(0, _MOST_EVENTS), help=f"Default: 40, or with a time {_MOST_EVENTS:,}."
)
@follow_option
@with_pool
async def events(
    pool: Pool,
    screen: Screen,
    model: str | None,
    worker: str | None,
    search: str,
    lines: int | None,
    following: bool,
    **times: Any,
) -> None:
    """Print what the pool did, and why: starts, sleeps, evictions, crashes."""
    if following and times["until"]:
        raise click.UsageError("--follow does not go with --until.")
    after, is_timed = 0, any(times.values())

    def show(found: Sequence[PoolEvent], most: int) -> None:
        nonlocal after
        after = max((event.number for event in found), default=after)
        wanted = [event for event in found if model in (None, event.model) and worker in (None, event.worker_id)]
        for event in wanted[max(len(wanted) - most, 0) :]:
            screen.item(event, _line(event))

    async def print_new(most: int = _MOST_EVENTS) -> None:
        if search:
            found = await pool.call(ops.SEARCH_EVENTS, EventSearch(after=after, **asked))
        else:
            found = await pool.call(ops.LIST_EVENTS, EventQuery(after=after, limit=_MOST_EVENTS))
        show(found.events, most)

    asked: dict[str, Any] = {"text": search, "model": model, "limit": _MOST_EVENTS}
    query = codec.read_strictly(times | asked, EventSearch)
    if is_timed:
        if following:
            await print_new(0)
        found = (await pool.call(ops.SEARCH_EVENTS, query)).events
        if len(found) == _MOST_EVENTS:
            screen.note(f"Only the last {_MOST_EVENTS:,} events of that time were read. Give --until for earlier ones.")
        show(found, _MOST_EVENTS if lines is None else lines)
    else:
        await print_new(40 if lines is None else lines)
    if following:
        await follow(screen, print_new, _FOLLOW_EVERY_S)


def _line(event: PoolEvent) -> Text:
    style = "red" if event.kind in TROUBLE else "yellow" if event.kind in WORTH_A_LOOK else ""
    return Text.assemble((moment(event.time), "dim"), "  ", text(event.message, style))


@click.command()
@period_options()
@click.option("--actor", metavar="NAME", help="Only by this key or person.")
@click.option("--subject", metavar="NAME", help="Only to this model, key, team, split or host.")
@click.option("--lines", "-n", "limit", type=click.IntRange(1, 10_000), default=100, help="How many. Default: 100.")
@with_pool
async def audit(pool: Pool, screen: Screen, **filters: object) -> None:
    """Print who has changed what, with the values before and after."""
    query = codec.read_strictly(filters, AuditQuery)
    found = await pool.call(ops.LIST_AUDIT, query)
    screen.result(found, *[*map(_change_line, found.changes)] or [text("No change matches.")])


def _change_line(change: AuditedChange) -> Text:
    sides = [side for side in (change.before, change.after) if side is not None]
    fields = (
        f"{name}: {' -> '.join(json.dumps(side.get(name), ensure_ascii=False) for side in sides)}"
        for name in (change.before or {}) | (change.after or {})
    )
    head = text(f"{change.actor}  {change.action} {change.subject}", "bold")
    return Text.assemble((moment(change.time), "dim"), "  ", head, "  ", text(", ".join(fields)))
