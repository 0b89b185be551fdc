"""`poold completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and the running pool's names.

    \b
      eval "$(poold completion bash)"    # in ~/.bashrc
      eval "$(poold completion zsh)"     # in ~/.zshrc
      poold completion fish | source     # in config.fish
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "poold", "_POOLD_COMPLETE").source())
