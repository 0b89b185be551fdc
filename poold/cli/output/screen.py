"""What commands print. All text passes through `text`, so none is taken for markup or escapes."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
import tomli_w
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from poold.cli.output.plain import plain
from poold.domain import codec
from poold.wire.messages import Done

Cell = Text | str | int | None

_UNLIMITED_WIDTH = 10_000
# TOML lets these control characters stand in a string, and a terminal would obey them.
_TOML_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x80, 0xA0)}
_REPEAT_PROGRESS_S = 2
_STYLES = {
    "RUNNING": "green",
    "ACTIVE": "green",
    "STARTING": "cyan",
    "PENDING": "yellow",
    "DRAINING": "yellow",
    "ERROR": "bold red",
    "INACTIVE": "bold red",
}


def text(value: Cell, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text("-" if value is None else plain(str(value)), style)


def state(status: str) -> Text:
    return text(status, _STYLES.get(status, "dim"))


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    """A heading that ends in ">" is that of a column of numbers. With no headings, it is a list of pairs."""
    made = Table(box=None, pad_edge=False, header_style="bold", show_header=bool(headings))
    for heading in headings or ("", ""):
        numbers = heading.endswith(">")
        made.add_column(heading.rstrip(">"), justify="right" if numbers else "left", overflow="fold", no_wrap=numbers)
    for row in rows:
        made.add_row(*map(text, row))
    return made


def moment(unix_time: float) -> str:
    try:
        return time.strftime("%F %T", time.localtime(unix_time))
    except (OverflowError, OSError, ValueError):
        return f"{unix_time:g}"


def ago(unix_time: float | None) -> str:
    if unix_time is None:
        return "never"
    seconds = max(time.time() - unix_time, 0)
    size, unit = next((each for each in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * each[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"


class _Console(Console):
    def __init__(self, *, stderr: bool) -> None:
        # In a pipe a row stays on one line, for grep.
        width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
        super().__init__(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


class Screen:
    """Results go to stdout, and progress and advice to stderr."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.out = _Console(stderr=False)
        self._aside = _Console(stderr=True)

    def result(self, value: object, *shown: RenderableType) -> None:
        """Print `value` under --json, and `shown` otherwise."""
        if self.as_json:
            click.echo(json.dumps(codec.write(value), indent=2))
        else:
            self.show(*shown)

    def done(self, reply: Done) -> None:
        self.result(reply, reply.message)
        self.warn(getattr(reply, "warnings", ()))

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.note(f"Warning: {warning}")

    def item(self, value: object, *shown: RenderableType) -> None:
        """One of a series, which under --json is a line each."""
        if self.as_json:
            click.echo(json.dumps(codec.write(value)))
        else:
            self.show(*shown, reflow=False)

    def show(self, *parts: RenderableType, reflow: bool = True) -> None:
        """On a terminal, sentences are broken between words. A log's lines are left whole, for copying."""
        for part in parts:
            if isinstance(part, str | Text):
                self.out.print(text(part), soft_wrap=not (reflow and self.out.is_terminal))
                continue
            with self.out.capture() as rendered:
                self.out.print(part)
            # Strip the spaces with which rich pads each row.
            click.echo("\n".join(line.rstrip() for line in rendered.get().splitlines()), color=True)

    def toml(self, heading: str, tables: Mapping[str, Any]) -> None:
        click.echo(f"{heading}\n{tomli_w.dumps(tables).translate(_TOML_ESCAPES)}".encode(), nl=False)

    def note(self, message: str) -> None:
        self._aside.print(text(message), soft_wrap=not self._aside.is_terminal)

    @contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        """A line that is redrawn on a terminal, and elsewhere repeated when it has changed."""
        began = time.monotonic()
        said, said_at = "", began - _REPEAT_PROGRESS_S

        def timed(doing: str) -> str:
            return f"{doing} ({time.monotonic() - began:.0f} s)"

        def say(doing: str) -> None:
            nonlocal said, said_at
            if doing != said and time.monotonic() - said_at >= _REPEAT_PROGRESS_S:
                said, said_at = doing, time.monotonic()
                self.note(timed(doing))

        if self._aside.is_terminal and not self._aside.is_dumb_terminal:
            with self._aside.status("", spinner="line") as spinner:
                yield lambda doing: spinner.update(text(timed(doing)))
        else:
            yield say
