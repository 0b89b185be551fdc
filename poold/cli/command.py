"""What the commands share: their options, an event loop, and the mapping from errors to exit codes."""

import asyncio
import functools
import json
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from poold.cli.client import PoolAddress, connect, is_outage
from poold.cli.exits import Exit, Failed
from poold.cli.output.screen import Screen
from poold.domain.checks import FieldError
from poold.domain.errors import Code, PoolError, StartupError
from poold.util.tasks import within
from poold.wire import operations as ops
from poold.wire.messages import Nothing

CommandFunction = Callable[..., Coroutine[Any, Any, None]]

_COMPLETION_TIMEOUT_S = 5


def on_this_host(command: CommandFunction) -> Callable[..., None]:
    """Adds --config and --json, and calls `command(config_path, screen, ...)`."""

    @functools.wraps(command)
    def run(config_path: str | None, as_json: bool, **arguments: Any) -> None:
        config_path = config_path or click.get_current_context().find_root().params.get("config_path")
        with _reporting(as_json):
            asyncio.run(command(config_path, Screen(as_json), **arguments))

    config = "Default: $POOLD_CONFIG, ./poold.toml, /etc/poold/poold.toml."
    click.option("--config", "config_path", type=click.Path(), metavar="FILE", help=config)(run)
    return click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")(run)


def with_target(command: CommandFunction) -> Callable[..., None]:
    """Also adds --url and --admin-key, and calls `command(target, screen, ...)`."""

    @functools.wraps(command)
    async def aimed(
        config_path: str | None, screen: Screen, url: str | None, admin_key: str | None, **rest: Any
    ) -> None:
        await command(_target(config_path, url, admin_key), screen, **rest)

    key = "A key of any role. Default: that of --config, $POOLD_ADMIN_KEY, the config's, $POOLD_API_KEY."
    click.option("--admin-key", metavar="KEY", help=key)(aimed)
    click.option("--url", metavar="URL", help="The router. Default: that of --config, $POOLD_URL, the config's.")(aimed)
    return on_this_host(aimed)


def with_pool(command: CommandFunction) -> Callable[..., None]:
    """Calls `command(pool, screen, ...)`."""

    @functools.wraps(command)
    async def connected(target: PoolAddress, screen: Screen, **arguments: Any) -> None:
        async with connect(target) as pool:
            await command(pool, screen, **arguments)

    return with_target(connected)


class ListingGroup(click.Group):
    """Without a subcommand, it runs `list`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        names_none = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if names_none and not ctx.resilient_parsing else args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def completing(listing: ops.Operation[Nothing, Any], field: str, name: str) -> Callable[..., list[str]]:
    """Completes an argument with the names that the running pool lists."""

    def complete(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
        async def names() -> list[str]:
            given = context.params
            path = given.get("config_path") or context.find_root().params.get("config_path")
            async with connect(_target(path, given.get("url"), given.get("admin_key"))) as pool:
                return [getattr(each, name) for each in getattr(await pool.call(listing, Nothing()), field)]

        with suppress(PoolError, StartupError, Failed, TimeoutError):
            found = asyncio.run(within(names(), _COMPLETION_TIMEOUT_S))
            return [each for each in found if each.startswith(begun)]
        return []

    return complete


alias_argument = click.argument("alias", shell_complete=completing(ops.LIST_MODELS, "models", "alias"))


async def follow(screen: Screen, poll: Callable[[], Awaitable[None]], every_s: float) -> None:
    """Poll until interrupted, also through a restart of poold."""
    away = False
    while True:
        await asyncio.sleep(every_s)
        try:
            await poll()
            away = False
        except PoolError as error:
            if not is_outage(error):
                raise
            if not away:
                screen.note(f"{error.message} Still trying.")
            away = True


def _target(config_path: str | None, url: str | None, admin_key: str | None) -> PoolAddress:
    """Any flag wins over the environment, so a pool that --config names is not taken for the one in the variables."""
    if not config_path:
        url, admin_key = url or os.environ.get("POOLD_URL"), admin_key or os.environ.get("POOLD_ADMIN_KEY", "").strip()
    return PoolAddress(url=url, admin_key=admin_key, config_path=config_path)


@contextmanager
def _reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise click.exceptions.Exit(Exit.INTERRUPTED) from None
    except StartupError as error:
        raise Failed(str(error), Exit.BAD_INPUT) from None
    except FieldError as error:
        raise Failed(f"{error}.", Exit.BAD_INPUT) from None
    except UnicodeEncodeError:
        raise Failed("An argument is not UTF-8 text.", Exit.BAD_INPUT) from None
    except PoolError as error:
        if as_json:
            click.echo(json.dumps(error.as_json(), indent=2))
        codes = {Code.INVALID_REQUEST: Exit.BAD_INPUT, Code.MANAGER_UNAVAILABLE: Exit.UNREACHABLE}
        is_denied = error.code is Code.FORBIDDEN and error.param == "role"
        raise Failed(error.message, Exit.DENIED if is_denied else codes.get(error.code, Exit.FAILED)) from None
