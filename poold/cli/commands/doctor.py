"""`poold doctor`."""

import os

import click
from rich.text import Text

from poold.cli.command import on_this_host
from poold.cli.commands.host import role_option
from poold.cli.exits import Exit
from poold.cli.findings import Severity, examine
from poold.cli.output.screen import Screen, table, text

_STYLES = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.PROBLEM: "bold red"}


@click.command()
@role_option
@on_this_host
async def doctor(config_path: str | None, screen: Screen, role: str) -> None:
    """Check this host's config, driver, GPUs, vLLM, ports, disks and peers, and say how to fix what is wrong.

    It changes nothing, works whether or not poold is running, and exits 1 if it finds a problem.
    """
    findings = await examine(config_path, role, dict(os.environ))
    rows = [
        (
            Text.assemble((f"{each.verdict:8}", _STYLES[each.verdict]), each.subject),
            Text("\n").join([text(each.found), *([text(f"Fix: {each.fix}", "cyan")] if each.fix else [])]),
        )
        for each in findings
    ]
    shown = table((), rows)
    shown.columns[0].no_wrap = True
    screen.result({"findings": findings}, shown)
    if any(each.verdict is Severity.PROBLEM for each in findings):
        raise click.exceptions.Exit(Exit.FAILED)
