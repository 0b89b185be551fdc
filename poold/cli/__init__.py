"""The `poold` command. Heavy modules are imported by the commands that need them, to keep --help quick."""

import io
import sys

import click

import poold
from poold.cli.catalog import LazyGroup
from poold.cli.exits import EXIT_CODES, Exit, Failed

_EPILOG = f"""Commands find the pool through --url and --admin-key, $POOLD_URL and $POOLD_ADMIN_KEY, or the config file.
`poold COMMAND --help` says more.

Signals: SIGTERM finishes the requests in flight and stops the engines. SIGUSR2 leaves the engines up for the next
poold. SIGHUP reloads the config.

{EXIT_CODES}"""


@click.group(
    cls=LazyGroup, epilog=_EPILOG, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]}
)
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
    """One OpenAI-compatible pool of models on a few GPU hosts. Without a command, it runs the daemon.

    \b
      poold --model Qwen/Qwen3-0.6B    # serve a model on port 8000
      poold status                     # in another terminal
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    if context.invoked_subcommand is None:
        from poold.daemon.main import serve
        from poold.domain.errors import StartupError

        try:
            serve(role, config_path, models, managers)
        except StartupError as error:
            raise Failed(str(error), Exit.BAD_INPUT) from None
