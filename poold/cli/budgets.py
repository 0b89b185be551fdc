"""A budget on the command line: its options, and its columns."""

from collections.abc import Callable
from typing import Any

import click

from poold.domain import codec
from poold.domain.errors import invalid
from poold.domain.quotas import PERIODS, Quota, QuotaState, amount

BUDGET_HEADINGS = ("BUDGET", "LEFT")


def budget_options(command: Callable[..., None]) -> Callable[..., None]:
    """The last arguments of `budget_from`."""
    click.option("--period", type=click.Choice(PERIODS), help="Of the budget, in UTC.")(command)
    click.option("--cost", type=float, metavar="AMOUNT", help="A budget in the currency of the models' prices.")(
        command
    )
    return click.option("--tokens", type=int, help="A budget in tokens.")(command)


def budget_from(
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


def budget_cells(state: QuotaState | None) -> tuple[str | None, str | None]:
    if state is None:
        return None, None
    left = [] if state.tokens_left is None else [f"{state.tokens_left:,} tokens"]
    left += [] if state.cost_left is None else [amount(round(state.cost_left, 4))]
    return str(state.budget), ", ".join(left)
