"""`poold import`, which makes a config from another program's."""

import os
from pathlib import Path

import click

from poold.cli.command import on_this_host
from poold.cli.llama_swap.config import LlamaSwapImport
from poold.cli.output.screen import Screen

_HEADING = (
    "# Made by `poold import llama-swap`. It holds any keys that the original had or took from the environment.\n"
)
_ABOUT_COMMANDS = (
    "# A command takes a whole GPU. To share one, replace its gpu_memory_utilization by its real memory_gib.\n"
)


@click.group("import")
def import_() -> None:
    """Print a config made from another program's."""


@import_.command("llama-swap")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@on_this_host
async def llama_swap(config_path: str | None, screen: Screen, file: Path) -> None:
    """Print a poold config for llama-swap's FILE. What cannot be carried over is named on stderr.

    \b
      poold import llama-swap config.yaml > poold.toml
    """
    imported = LlamaSwapImport(file, os.environ)
    imported.run()
    tables = {name: table for name, table in imported.tables.items() if table}
    if screen.as_json:
        screen.result({"config": tables, "notes": imported.notes})
        return
    has_commands = any("command" in model for model in imported.tables["models"].values())
    screen.toml(_HEADING + _ABOUT_COMMANDS * has_commands, tables)
    for note in dict.fromkeys(imported.notes):
        screen.note(note)
