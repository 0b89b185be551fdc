"""Groups of options that several commands take."""

import functools
from collections.abc import Callable
from typing import Any

import click

from poold.cli.durations import WHEN, time_from

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def stacked(*options: Decorator) -> Decorator:
    """One decorator for several options. The help lists them in this order."""
    return lambda command: functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), command)


def period_options(default: str = "") -> Decorator:
    """--since and --until. A length of time arrives as the Unix time so long ago."""
    read: dict[str, Any] = {"metavar": "WHEN", "callback": lambda _context, _option, when: time_from(when)}
    said = f"{WHEN} Default: {default}." if default else WHEN
    return stacked(click.option("--since", help=said, **read), click.option("--until", **read))
