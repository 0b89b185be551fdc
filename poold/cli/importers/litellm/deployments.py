"""Turns one entry of LiteLLM's `model_list` into the fields of a remote model."""

from contextlib import suppress
from typing import Any

from attrs import frozen

from poold.cli.importers.draft import Note, note_rest, preset
from poold.cli.importers.litellm.providers import service_of
from poold.cli.importers.litellm.source import LeftOut, UnsetVariable, Variables
from poold.cli.importers.yaml_file import items, number, table, text
from poold.domain.models.profile import of_task

WEIGHTS = ("weight", "rpm", "tpm")
"""The first that any deployment of a group has decides their shares."""
ABOUT_DROPPING = "poold does not know which parameters a service lacks. List them in the model's drop_params"

_WHY_NOT = {
    **dict.fromkeys(("rpm", "tpm"), "poold limits keys and teams, and uses a model's rates only as weights"),
    "drop_params": ABOUT_DROPPING,
}
_PARAMETERS = """
    temperature top_p top_k min_p n seed stop max_tokens max_completion_tokens presence_penalty frequency_penalty
    repetition_penalty logit_bias logprobs top_logprobs response_format reasoning_effort thinking verbosity tools
    tool_choice parallel_tool_calls service_tier user dimensions encoding_format chat_template_kwargs include_reasoning
"""
_PRICES = {"input": "input_cost_per_token", "output": "output_cost_per_token"}
_PRICES["cached_input"] = "cache_read_input_token_cost"
_TASKS = {
    "embedding": "embeddings",
    "audio_transcription": "transcription",
    "audio_speech": "speech",
    "image_generation": "images",
}
_FEATURES = {"tools": "supports_function_calling", "reasoning": "supports_reasoning", "vision": "supports_vision"}


@frozen
class Deployment:
    fields: dict[str, Any]
    weights: dict[str, float]
    order: float
    """The lowest of a group serves, and the others stand by."""
    access_groups: list[str]
    timeouts: dict[str, float]


def deployment_of(entry: dict[str, Any], variables: Variables, note: Note) -> Deployment:
    """Raises `LeftOut`."""
    params = table(entry.pop("litellm_params", None), "litellm_params")
    info = table(entry.pop("model_info", None), "model_info")
    if params.get("mock_response"):
        raise LeftOut("it only gives a mock_response. For that, poold has fake and fake_response")
    if info.get("team_id") or info.get("blocked"):
        raise LeftOut("it is blocked, or belongs to one team, and every key without a list of models would reach it")

    def take(key: str) -> Any:
        """Most of these may stand in either table, or beside them."""
        values = [each.pop(key, None) for each in (params, info, entry)]
        return number(variables.expand(next((each for each in values if each is not None), None)))

    fields = service_of(params, variables, note)
    fields["price"] = price_in({key: take(key) for key in _PRICES.values()})
    fields["capacity"], fields["max_model_len"] = take("max_parallel_requests"), take("max_input_tokens")
    fields["drop_params"] = items(params.pop("additional_drop_params", None))
    mode, features = text(take("mode")), {name: take(key) is True for name, key in _FEATURES.items()}
    fields["capabilities"] = list(of_task(_TASKS.get(mode, mode or "chat" * any(features.values())), **features))
    defaults = {name: variables.expand(params.pop(name)) for name in _PARAMETERS.split() if name in params}
    overrides = table(params.pop("extra_body", None), "extra_body")
    for each in (params, overrides):
        # poold asks for a stream's usage by itself.
        each.pop("stream_options", None)
    fields |= {"defaults": preset("defaults", defaults, note), "overrides": preset("overrides", overrides, note)}
    figures = {key: value for key in (*WEIGHTS, "order") if type(value := take(key)) in (int, float) and value >= 0}
    order, groups = figures.pop("order", float("inf")), list(map(text, items(info.pop("access_groups", None))))
    timeouts = timeouts_in(params, variables)
    rates = {key: figures.get(key) for key in ("rpm", "tpm")}
    note_rest(entry | params | rates | {f"model_info.{key}": info[key] for key in info if key != "id"}, note, _WHY_NOT)
    return Deployment(fields, figures, order, groups, timeouts)


def timeouts_in(settings: dict[str, Any], variables: Variables) -> dict[str, float]:
    """By whether they are for a "whole" reply or a "stream". This removes the keys that it carries over."""
    found = {}
    for key, kind in (("request_timeout", "whole"), ("timeout", "whole"), ("stream_timeout", "stream")):
        with suppress(UnsetVariable):
            if type(seconds := number(variables.expand(settings.get(key)))) in (int, float) and 0 < seconds < 1e9:
                found[kind] = seconds
                del settings[key]
    return found


def price_in(info: dict[str, Any]) -> dict[str, Any]:
    """LiteLLM's prices are for one token."""
    costs = {name: info[key] for name, key in _PRICES.items() if info.get(key) is not None}
    return {name: round(cost * 1e6, 9) if type(cost) in (int, float) else cost for name, cost in costs.items()}
