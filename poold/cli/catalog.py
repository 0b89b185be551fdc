"""The commands, and where each lives. A module is imported only when its command runs, to keep --help quick."""

import importlib
from typing import NamedTuple

import click


class Entry(NamedTuple):
    name: str
    module: str
    """In `poold.cli`. It holds a click command under `name`."""
    summary: str


COMMANDS: tuple[Entry, ...] = (
    # Entry("name", "module", "What it does."),
    Entry("simulate", "simulate", "Find how many GPUs a workload needs."),
)


class Catalog(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [entry.name for entry in COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for entry in COMMANDS:
            if entry.name == cmd_name:
                command: click.Command = getattr(importlib.import_module(f"poold.cli.{entry.module}"), entry.name)
                return command
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(entry.name, entry.summary) for entry in COMMANDS] or [("", "")])
