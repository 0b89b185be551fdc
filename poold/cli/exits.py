"""How a command ends."""

import shutil
import sys
import textwrap
from enum import IntEnum
from typing import IO, Any

import click

from poold.cli.output.plain import plain


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3
    DENIED = 4
    NOT_YET = 5
    INTERRUPTED = 130


EXIT_CODES = (
    "Exit codes: 0 done, 1 refused or failed, 2 bad arguments or config, 3 poold cannot be reached, "
    "4 wrong key or role, 5 accepted but not finished."
)


class Failed(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]  # click reads it from the instance.

    def show(self, file: IO[Any] | None = None) -> None:
        lines = [plain(line) for line in f"Error: {self.message}".split("\n")]
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns
            lines = [textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False) for line in lines]
        click.echo("\n".join(lines), file, err=True)
