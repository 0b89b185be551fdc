"""The settings to paste into each known client. The key is always read from the environment."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tomli_w
import yaml
from attrs import frozen

from poold.domain.access import KEY_VARIABLE
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError, no_such

_LONGEST_REPLY_S = 1200
# An agent's own instructions and tools take up to half of this.
_LEAST_FOR_AN_AGENT = 32_768
_LONGEST_REPLY_TOKENS = 32_000
# Continue's own default.
_CONTINUE_TIMEOUT_S = 7200


@frozen(kw_only=True)
class ModelCard:
    id: str
    max_model_len: int | None = None
    capabilities: tuple[str, ...] = ()
    state: str = ""

    @property
    def reply_tokens(self) -> int:
        """An agent keeps this much of the context free."""
        return min(max((self.max_model_len or 0) // 4, 1), _LONGEST_REPLY_TOKENS)


@frozen(kw_only=True)
class PoolOffer:
    """What the pool has for a client."""

    url: str
    needs_key: bool
    timeout_s: int
    chosen: ModelCard
    suitable: list[ModelCard]
    embedders: list[ModelCard]

    def key(self, reference: str) -> str:
        """Clients insist on a key, and a pool without keys takes any."""
        return reference % KEY_VARIABLE if self.needs_key else "none"


def _exports(offer: PoolOffer, key_variables: list[str], values: Mapping[str, object]) -> str:
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in values.items()]
    return "\n".join([*lines, *(f"export {name}=" + offer.key('"$%s"') for name in key_variables)])


def _claude_code(offer: PoolOffer) -> str:
    model, timeout_ms = offer.chosen, offer.timeout_s * 1000
    values: dict[str, object] = {"ANTHROPIC_BASE_URL": offer.url, "ANTHROPIC_MODEL": model.id}
    # Claude Code asks for these tiers by itself, whichever model its user has chosen.
    values |= {f"ANTHROPIC_DEFAULT_{tier}_MODEL": model.id for tier in ("OPUS", "SONNET", "HAIKU")}
    if model.max_model_len:
        values["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = model.max_model_len
        values["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = model.reply_tokens
    values |= {"API_TIMEOUT_MS": timeout_ms, "CLAUDE_STREAM_IDLE_TIMEOUT_MS": timeout_ms}
    values |= {"CLAUDE_CODE_ATTRIBUTION_HEADER": 0, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1}
    # Deferred tools and the other betas need Anthropic's own servers.
    values["CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS"] = 1
    return _exports(offer, ["ANTHROPIC_AUTH_TOKEN"], values)


def _codex(offer: PoolOffer) -> str:
    model = offer.chosen
    settings: dict[str, Any] = {"model": model.id, "model_provider": "poold", "web_search": "disabled"}
    if model.max_model_len:
        settings["model_context_window"] = model.max_model_len
        settings["model_auto_compact_token_limit"] = model.max_model_len - model.reply_tokens
    provider = {"name": "poold", "base_url": f"{offer.url}/v1", "wire_api": "responses"}
    further = {"stream_idle_timeout_ms": offer.timeout_s * 1000} | (
        {"env_key": KEY_VARIABLE} if offer.needs_key else {}
    )
    return tomli_w.dumps(settings | {"model_providers": {"poold": provider | further}}).rstrip()


def _opencode(offer: PoolOffer) -> str:
    def entry(model: ModelCard) -> dict[str, Any]:
        can = {"name": model.id, "tool_call": True, "reasoning": "reasoning" in model.capabilities}
        sees = {"attachment": True, "modalities": {"input": ["text", "image"], "output": ["text"]}}
        limit = {"limit": {"context": model.max_model_len, "output": model.reply_tokens}}
        return can | (sees if "vision" in model.capabilities else {}) | (limit if model.max_model_len else {})

    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), offer.timeout_s * 1000)
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "poold",
        "options": {"baseURL": f"{offer.url}/v1", "apiKey": offer.key("{env:%s}")} | timeouts,
        "models": {model.id: entry(model) for model in offer.suitable},
    }
    return json.dumps({"model": f"poold/{offer.chosen.id}", "provider": {"poold": provider}}, indent=2)


def _continue(offer: PoolOffer) -> str:
    def entry(model: ModelCard) -> dict[str, Any]:
        common = {"name": model.id, "provider": "openai", "model": model.id, "apiBase": f"{offer.url}/v1"}
        access = {
            "apiKey": offer.key("${{ secrets.%s }}"),
            "requestOptions": {"timeout": max(offer.timeout_s, _CONTINUE_TIMEOUT_S)},
        }
        if model in offer.embedders:
            return common | access | {"roles": ["embed"]}
        can = [
            theirs for ours, theirs in (("tools", "tool_use"), ("vision", "image_input")) if ours in model.capabilities
        ]
        limits = {"defaultCompletionOptions": {"contextLength": model.max_model_len, "maxTokens": model.reply_tokens}}
        return (
            common
            | access
            | {"roles": ["chat", "edit", "apply"], "capabilities": can}
            | (limits if model.max_model_len else {})
        )

    models = list(map(entry, (*offer.suitable, *offer.embedders)))
    return yaml.safe_dump(
        {"name": "poold", "version": "1.0.0", "schema": "v1", "models": models}, sort_keys=False
    ).rstrip()


def _open_webui(offer: PoolOffer) -> str:
    values: dict[str, object] = {"OPENAI_API_BASE_URL": f"{offer.url}/v1", "DEFAULT_MODELS": offer.chosen.id}
    # With the last of these, it names each chat in a header, which keeps that chat on one replica.
    values |= {"AIOHTTP_CLIENT_TIMEOUT": offer.timeout_s, "ENABLE_FORWARD_USER_INFO_HEADERS": "true"}
    if offer.embedders:
        values |= {
            "RAG_EMBEDDING_ENGINE": "openai",
            "RAG_OPENAI_API_BASE_URL": f"{offer.url}/v1",
            "RAG_EMBEDDING_MODEL": offer.embedders[0].id,
        }
    return _exports(offer, ["OPENAI_API_KEY"] + ["RAG_OPENAI_API_KEY"] * bool(offer.embedders), values)


def _openai(offer: PoolOffer) -> str:
    exports = _exports(offer, ["OPENAI_API_KEY"], {"OPENAI_BASE_URL": f"{offer.url}/v1"})
    call = f"OpenAI(timeout={offer.timeout_s}).chat.completions.create(model={offer.chosen.id!r}, ...)"
    return f"{exports}\n# In Python: {call}"


class KnownClient(NamedTuple):
    settings: Callable[[PoolOffer], str]
    needs: str
    """A capability."""
    where: str


CLIENTS = {
    "claude-code": KnownClient(_claude_code, "tools", "Run these in the shell that starts claude."),
    "codex": KnownClient(_codex, "tools", "Put this at the top of ~/.codex/config.toml."),
    "opencode": KnownClient(_opencode, "tools", "Save this as opencode.json in the project, or in ~/.config/opencode."),
    "continue": KnownClient(
        _continue, "chat", "Save this as ~/.continue/config.yaml. It reads keys from ~/.continue/.env."
    ),
    "open-webui": KnownClient(
        _open_webui, "chat", "Set these before Open WebUI's first start. Later, use its admin settings."
    ),
    "openai": KnownClient(_openai, "chat", "OpenAI's libraries read these variables."),
}


class MadeSettings(NamedTuple):
    offer: PoolOffer
    settings: str
    where: str
    warnings: list[str]


def settings_for(
    client: str, wanted: str | None, cards: Sequence[ModelCard], url: str, queue_timeout_s: int, *, needs_key: bool
) -> MadeSettings:
    """Without a `wanted` model, it takes the suitable one with the longest context. Raises `PoolError`."""
    if (known := CLIENTS.get(client)) is None:
        raise no_such("client", client, CLIENTS)
    suitable = [card for card in cards if known.needs in card.capabilities]
    suitable.sort(
        key=lambda card: (card.state == "unavailable", "tools" not in card.capabilities, -(card.max_model_len or 0))
    )
    chosen = _choose(wanted, cards, suitable, known.needs)
    offer = PoolOffer(
        url=url,
        needs_key=needs_key,
        timeout_s=queue_timeout_s + _LONGEST_REPLY_S,
        chosen=chosen,
        suitable=list(dict.fromkeys([chosen, *suitable])),
        embedders=[card for card in cards if "embeddings" in card.capabilities and card not in (chosen, *suitable)],
    )
    warnings = [] if chosen in suitable else [f"{chosen.id} does not list {known.needs} among its capabilities."]
    if known.needs == "tools" and (chosen.max_model_len or _LEAST_FOR_AN_AGENT) < _LEAST_FOR_AN_AGENT:
        warnings.append(f"{chosen.id} has a context of {chosen.max_model_len:,} tokens, which is little for an agent.")
    where = known.where + (f" Set {KEY_VARIABLE} to your key first." if needs_key else "")
    return MadeSettings(offer, known.settings(offer), where, warnings)


def _choose(wanted: str | None, cards: Sequence[ModelCard], suitable: list[ModelCard], needs: str) -> ModelCard:
    by_name = {card.id: card for card in cards}
    if wanted and wanted not in by_name:
        message = f"The pool has no model {shown(wanted)} for this key.{did_you_mean(wanted, by_name)}"
        raise PoolError(Code.MODEL_NOT_FOUND, message)
    if not (wanted or suitable):
        fix = "Add such a model, set capabilities on one that poold cannot judge, or name one with --model"
        raise PoolError(Code.MODEL_NOT_FOUND, f"No model lists {needs} among its capabilities. {fix}.")
    return by_name[wanted] if wanted else suitable[0]
