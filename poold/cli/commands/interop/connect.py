"""`poold connect`, which prints a client's settings."""

import click
from attrs import frozen
from yarl import URL

from poold.cli.api_client import connect_as_client
from poold.cli.client import PoolAddress
from poold.cli.command import with_target
from poold.cli.output.screen import Screen
from poold.config.schema import RouterConfig
from poold.domain import codec
from poold.net.headers import QUEUE_TIMEOUT_HEADER
from poold.net.server.guard import is_loopback
from poold.router.account.client_settings import CLIENTS, ModelCard, settings_for


@frozen
class _Cards:
    data: tuple[ModelCard, ...]


@click.command()
@click.argument("name", metavar="CLIENT", type=click.Choice(list(CLIENTS)))
@click.option(
    "--model", metavar="NAME", help="Default: of those that suit the client, the one with the longest context."
)
@with_target
async def connect(target: PoolAddress, screen: Screen, name: str, model: str | None) -> None:
    """Print the settings for claude-code, codex, opencode, continue, open-webui or openai.

    They hold no secret, and take the key from $POOLD_API_KEY. If that is set, it is used here too, so no admin key is
    needed, and only that key's models are offered.
    """
    url, cards, needs_key, queue_timeout_s = await _ask_pool(target)
    offer, settings, where, warnings = settings_for(name, model, cards, url, queue_timeout_s, needs_key=needs_key)
    if screen.as_json:
        result = {"client": name, "url": url, "model": offer.chosen.id, "models": offer.suitable, "settings": settings}
        screen.result(result)
        return
    click.echo(settings)
    screen.note(where)
    if others := [f"{card.id} ({card.max_model_len or 'unknown'} tokens)" for card in offer.suitable[1:]]:
        screen.note(f"With --model, it can also use: {', '.join(others)}.")
    screen.warn(warnings)
    if is_loopback(URL(url).host or ""):
        screen.note("This address works only on this host. For another, give --url.")


async def _ask_pool(target: PoolAddress) -> tuple[str, tuple[ModelCard, ...], bool, int]:
    """The router's URL, its models, whether it needs a key, and its queue's timeout."""
    async with connect_as_client(target) as api, api.open("GET", "/models") as reply:
        timeout_s = int(reply.headers.get(QUEUE_TIMEOUT_HEADER, RouterConfig().queue_timeout_s))
        return api.url, codec.from_json(await reply.read(), _Cards).data, await api.needs_key(), timeout_s
