"""`poold teams` and `poold usage`."""

from collections import Counter
from typing import Any

import click

from poold.cli.budgets import BUDGET_HEADINGS, LIMITS, budget_cells, given_fields, limit_options, models_cell
from poold.cli.client import Pool
from poold.cli.command import ListingGroup, completing, with_pool
from poold.cli.output.screen import Screen, table, text
from poold.domain import codec
from poold.domain.quotas import PERIODS, amount, period_of, rounded, today
from poold.util.spreadsheet import csv_heading, csv_lines
from poold.wire import operations as ops
from poold.wire.access.spending import TeamSave
from poold.wire.access.usage import UsageQuery
from poold.wire.messages import ByName, Nothing

_GROUPS = ("day", "key", "model", "team")
_SUMS = {
    "requests": "REQUESTS>",
    "prompt_tokens": "PROMPT TOKENS>",
    "completion_tokens": "COMPLETION TOKENS>",
    "cost": "COST>",
}

_team_argument = click.argument("name", shell_complete=completing(ops.LIST_TEAMS, "teams", "name"))


@click.group(cls=ListingGroup)
def teams() -> None:
    """Group keys into teams, with limits."""


@teams.command("list")
@with_pool
async def list_teams(pool: Pool, screen: Screen) -> None:
    """List the teams. This is the default."""
    listed = await pool.call(ops.LIST_TEAMS, Nothing())
    rows = [
        (team.name, models_cell(team), team.rpm, team.tpm, *budget_cells(team.spending), ", ".join(team.keys))
        for team in listed.teams
    ]
    headings = ("NAME", "MODELS", "RPM>", "TPM>", *BUDGET_HEADINGS, "KEYS")
    screen.result(listed, table(headings, rows) if rows else "No teams. Make one: poold teams set NAME")
    screen.warn(warning for team in listed.teams for warning in team.warnings)


@teams.command("set")
@_team_argument
@limit_options
@click.option("--unset", type=click.Choice(LIMITS), multiple=True, help="Remove this setting. Repeatable.")
@with_pool
async def set_team(pool: Pool, screen: Screen, name: str, unset: tuple[str, ...], **options: Any) -> None:
    """Make a team, or change its limits. They hold for all of its keys together.

    \b
      poold teams set research --cost 500 --period month --rpm 600
    """
    listed = await pool.call(ops.LIST_TEAMS, Nothing())
    held, version = next(((team.defined(), team.version) for team in listed.teams if team.name == name), (None, 0))
    kept = {field: value for field, value in codec.write_briefly(held).items() if field not in unset} if held else {}
    fields = kept | given_fields(held.budget if held and "budget" in kept else None, name=name, **options)
    team = await pool.call(ops.PUT_TEAM, codec.read_strictly(fields | {"version": version}, TeamSave))
    screen.result(team, f"{team.name} has {f'a budget of {team.budget}' if team.budget else 'no budget'}.")
    screen.warn(team.warnings)


@teams.command("rm")
@_team_argument
@with_pool
async def remove_team(pool: Pool, screen: Screen, name: str) -> None:
    """Remove a team that has no keys."""
    screen.done(await pool.call(ops.DELETE_TEAM, ByName(name)))


@click.command()
@click.option("--key", metavar="NAME", help="Only this key.")
@click.option("--team", metavar="NAME", help="Only this team.")
@click.option("--no-team", is_flag=True, help="Only keys that are in no team.")
@click.option("--model", metavar="ALIAS", help="Only this model.")
@click.option("--period", type=click.Choice(PERIODS), help="The present one, as a budget counts it.")
@click.option("--since", metavar="DAY", help="The first day, such as 2030-01-31. Days are in UTC.")
@click.option("--until", metavar="DAY", help="The last day.")
@click.option("--by", type=click.Choice(_GROUPS), multiple=True, help="Sum by this. Repeatable. Default: all four.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@with_pool
async def usage(
    pool: Pool, screen: Screen, by: tuple[str, ...], as_csv: bool, period: str | None, **query: Any
) -> None:
    """Show requests, tokens and cost by day, key, model and team."""
    if period:
        if query["since"]:
            raise click.UsageError("--period does not go with --since.")
        query["since"] = period_of(period, today())
    rows = (await pool.call(ops.GET_USAGE, UsageQuery(**query))).usage
    # A table has no column that would be empty.
    groups = tuple(dict.fromkeys(by)) or (_GROUPS if as_csv or any(row.team for row in rows) else _GROUPS[:3])
    figures = [name for name in _SUMS if name != "cost" or as_csv or any(row.cost for row in rows)]
    sums: dict[tuple[str, ...], Counter[str]] = {}
    for row in rows:
        group = tuple(getattr(row, name) or "" for name in groups)
        sums.setdefault(group, Counter()).update({name: getattr(row, name) for name in figures})
    lines: list[dict[str, Any]] = [
        {name: each or None for name, each in zip(groups, group, strict=True)}
        | {name: rounded(each) if name == "cost" else each for name, each in sums[group].items()}
        for group in sorted(sums)
    ]
    if as_csv:
        click.echo(csv_heading([*groups, *figures]) + csv_lines(lines, [*groups, *figures]), nl=False)
        return
    total = (
        dict.fromkeys(groups, "") | {groups[0]: "total"} | {name: sum(line[name] for line in lines) for name in figures}
    )
    cells = [
        [text(_shown(line[name]), "bold" if line is total else "") for name in (*groups, *figures)]
        for line in (*lines, total)
    ]
    headings = [*map(str.upper, groups), *(_SUMS[name] for name in figures)]
    screen.result({"usage": lines}, table(headings, cells) if lines else "No requests have been counted.")


def _shown(value: str | float | None) -> str:
    if isinstance(value, float):
        return amount(round(value, 6))
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else value
