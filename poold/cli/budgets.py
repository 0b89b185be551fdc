"""The limits of a key or a team on the command line: their options, and their columns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import click
from rich.text import Text

from poold.cli.options import stacked
from poold.cli.output.screen import text
from poold.domain import codec
from poold.domain.access import KeySpec
from poold.domain.errors import invalid
from poold.domain.quotas import PERIODS, Quota, QuotaState, Team, amount
from poold.util.units import plural

BUDGET_HEADINGS = ("BUDGET", "LEFT")
LIMITS = ("models", "rpm", "tpm", "budget")
"""The fields that `--unset` takes."""


limit_options = stacked(
    click.option("--model", "models", metavar="ALIAS", multiple=True, help="Allow only this one. Repeatable."),
    click.option("--local-only/--no-local-only", default=None, help="Never send its requests to a remote service."),
    click.option("--rpm", type=int, help="Requests per minute."),
    click.option("--tpm", type=int, help="Tokens per minute."),
    click.option("--tokens", type=int, help="A budget in tokens."),
    click.option("--cost", type=float, metavar="AMOUNT", help="A budget in the currency of the models' prices."),
    click.option("--period", type=click.Choice(PERIODS), help="Of the budget, in UTC."),
)


def given_fields(held: Quota | None, models: tuple[str, ...], **options: Any) -> dict[str, Any]:
    """The options that were given, as fields. `held` is the budget so far."""
    budget = _budget_from(held, *map(options.pop, ("tokens", "cost", "period")))
    allowed = [name.strip() for each in models for name in each.split(",")]
    fields = options | {"models": allowed or None, "budget": budget}
    return {name: value for name, value in fields.items() if value is not None}


def models_cell(holder: KeySpec | Team) -> str:
    models = "all" if holder.models is None else ", ".join(holder.models) or "none"
    return f"{models} (local only)" if holder.local_only else models


def _budget_from(
    held: Quota | None, tokens: int | None, cost: float | None, period: str | None
) -> dict[str, Any] | None:
    """What is not given stays as it is in `held`. The result is None if nothing is given."""
    given = {
        name: value for name, value in (("tokens", tokens), ("cost", cost), ("period", period)) if value is not None
    }
    if not given:
        return None
    fields = (codec.write_briefly(held) if held else {}) | given
    if "period" not in fields:
        raise invalid(f"A budget needs --period, which is one of {', '.join(PERIODS)}.")
    codec.read_strictly(fields, Quota, "budget")
    return fields


def refusal_lines(refusals: Mapping[str, str | None]) -> list[Text]:
    """One line for each cause, with the names that it holds for."""
    names = defaultdict[str | None, list[str]](list)
    for name, why in refusals.items():
        names[why].append(name)
    return [text(f"Refused: {', '.join(each)}. {why}", "red") for why, each in names.items() if why]


def budget_cells(state: QuotaState | None) -> tuple[str | None, str | None]:
    if state is None:
        return None, None
    left = [] if state.tokens_left is None else [plural(state.tokens_left, "token")]
    left += [] if state.cost_left is None else [f"{amount(round(state.cost_left, 4))} in cost"]
    return str(state.budget), ", ".join(left)
