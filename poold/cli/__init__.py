"""The `poold` command. Heavy modules are imported by the commands that need them, to keep --help quick."""

import click

import poold
from poold.cli.catalog import Catalog
from poold.domain.errors import StartupError


class Refusal(click.ClickException):
    exit_code = 2


@click.group(cls=Catalog, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--role", default="all", show_default=True, help="all, or a comma list of router, manager, worker.")
@click.option(
    "--config",
    "config_path",
    metavar="FILE",
    help="Default: $POOLD_CONFIG, ./poold.toml, /etc/poold/poold.toml.",
)
@click.option("--model", "models", metavar="NAME_OR_PATH", multiple=True, help="Serve this model too. Repeatable.")
@click.option("--manager", "managers", metavar="URL", multiple=True, help="Join this manager's pool. Repeatable.")
@click.version_option(poold.__version__, prog_name="poold")
@click.pass_context
def main(
    context: click.Context,
    role: str,
    config_path: str | None,
    models: tuple[str, ...],
    managers: tuple[str, ...],
) -> None:
    """One OpenAI-compatible pool of models on a few GPU hosts. Without a command, it runs the daemon."""
    if context.invoked_subcommand is None:
        from poold.daemon.main import serve

        try:
            serve(role, config_path, models, managers)
        except StartupError as error:
            raise Refusal(str(error)) from None
