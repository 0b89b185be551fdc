"""`poold connect`, which prints a client's settings."""

import click
from attrs import frozen
from yarl import URL

from poold.cli.api_client import connect_as_client
from poold.cli.client import PoolAddress
from poold.cli.client_settings import CLIENTS, KEY_VARIABLE, ModelCard, PoolOffer
from poold.cli.command import with_target
from poold.cli.exits import Failed
from poold.cli.output.screen import Screen
from poold.config.schema import RouterConfig
from poold.domain import codec
from poold.domain.checks import did_you_mean, shown
from poold.net.headers import QUEUE_TIMEOUT_HEADER
from poold.net.server.guard import is_loopback

_LONGEST_REPLY_S = 1200
# An agent's own instructions and tools take up to half of this.
_LEAST_FOR_AN_AGENT = 32_768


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
    known = CLIENTS[name]
    url, cards, needs_key, queue_timeout_s = await _ask_pool(target)
    suitable = [card for card in cards if known.needs in card.capabilities]
    suitable.sort(
        key=lambda card: (card.state == "unavailable", "tools" not in card.capabilities, -(card.max_model_len or 0))
    )
    chosen = _choose(model, cards, suitable, known.needs)
    offer = PoolOffer(
        url=url,
        needs_key=needs_key,
        timeout_s=queue_timeout_s + _LONGEST_REPLY_S,
        chosen=chosen,
        suitable=list(dict.fromkeys([chosen, *suitable])),
        embedders=[card for card in cards if "embeddings" in card.capabilities and card not in (chosen, *suitable)],
    )
    settings = known.settings(offer)
    if screen.as_json:
        screen.result({"client": name, "url": url, "model": chosen.id, "models": offer.suitable, "settings": settings})
        return
    click.echo(settings)
    screen.note(known.where + (f" Set {KEY_VARIABLE} to your key first." if needs_key else ""))
    if others := [f"{card.id} ({card.max_model_len or 'unknown'} tokens)" for card in offer.suitable[1:]]:
        screen.note(f"With --model, it can also use: {', '.join(others)}.")
    if chosen not in suitable:
        screen.warn([f"{chosen.id} does not list {known.needs} among its capabilities."])
    if known.needs == "tools" and (chosen.max_model_len or _LEAST_FOR_AN_AGENT) < _LEAST_FOR_AN_AGENT:
        screen.warn([f"{chosen.id} has a context of {chosen.max_model_len:,} tokens, which is little for an agent."])
    if is_loopback(URL(url).host or ""):
        screen.note("This address works only on this host. For another, give --url.")


def _choose(wanted: str | None, cards: tuple[ModelCard, ...], suitable: list[ModelCard], needs: str) -> ModelCard:
    by_name = {card.id: card for card in cards}
    if wanted and wanted not in by_name:
        raise Failed(f"The pool has no model {shown(wanted)} for this key.{did_you_mean(wanted, by_name)}")
    if not (wanted or suitable):
        fix = "Add such a model, set capabilities on one that poold cannot judge, or name one with --model"
        raise Failed(f"No model lists {needs} among its capabilities. {fix}.")
    return by_name[wanted] if wanted else suitable[0]


async def _ask_pool(target: PoolAddress) -> tuple[str, tuple[ModelCard, ...], bool, int]:
    """The router's URL, its models, whether it needs a key, and its queue's timeout."""
    async with connect_as_client(target) as api, api.open("GET", "/models") as reply:
        timeout_s = int(reply.headers.get(QUEUE_TIMEOUT_HEADER, RouterConfig().queue_timeout_s))
        return api.url, codec.from_json(await reply.read(), _Cards).data, await api.needs_key(), timeout_s
