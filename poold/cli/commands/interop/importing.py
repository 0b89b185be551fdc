"""`poold import`, which makes a config from another program's."""

import os
from pathlib import Path

import click

from poold.cli.command import on_this_host
from poold.cli.importers.draft import ConfigDraft
from poold.cli.importers.litellm.config import import_litellm
from poold.cli.importers.llama_swap.config import import_llama_swap
from poold.cli.importers.ollama.config import import_ollama
from poold.cli.importers.ollama.store import find_store
from poold.cli.output.screen import Screen

_ABOUT_KEYS = "# It holds any keys that the original had or took from the environment.\n"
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
    draft = import_llama_swap(file, os.environ)
    has_commands = any("command" in model for model in draft.tables["models"].values())
    _print(screen, "llama-swap", draft, _ABOUT_KEYS + _ABOUT_COMMANDS * has_commands)


@import_.command("litellm")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--keys", metavar="URL_OR_FILE", multiple=True, help="LiteLLM's address, or saved replies. Repeatable.")
@on_this_host
async def litellm(config_path: str | None, screen: Screen, file: Path, keys: tuple[str, ...]) -> None:
    """Print a poold config for LiteLLM's FILE. What cannot be carried over is named on stderr.

    With --keys, its keys and teams come too. A running LiteLLM is asked with $LITELLM_MASTER_KEY, or FILE's master_key.

    \b
      poold import litellm config.yaml --keys http://localhost:4000 > poold.toml
    """
    draft = await import_litellm(file, keys, os.environ)
    _print(screen, "litellm", draft, "# It holds any keys of services that the original had written out.\n")


@import_.command("ollama")
@click.argument("folder", required=False, type=click.Path(readable=False, path_type=Path))
@on_this_host
async def ollama(config_path: str | None, screen: Screen, folder: Path | None) -> None:
    """Print a poold config for the models in Ollama's store, whose weights stay where they are.

    FOLDER is by default $OLLAMA_MODELS, ~/.ollama/models or that of Ollama's service. What cannot be carried over is
    named on stderr.

    \b
      poold import ollama > poold.toml
    """
    draft = import_ollama(find_store(folder, os.environ))
    _print(screen, "ollama", draft, "# The weights are in Ollama's store, so do not remove them there.\n")


def _print(screen: Screen, program: str, draft: ConfigDraft, comments: str = "") -> None:
    if screen.as_json:
        screen.result({"config": draft.config, "notes": draft.notes})
        return
    screen.toml(f"# Made by `poold import {program}`.\n{comments}", draft.config)
    for note in draft.notes:
        screen.note(note)
