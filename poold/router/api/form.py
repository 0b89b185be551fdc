"""The form for a model, made from the spec's own types and docstrings, so that the two cannot drift apart."""

from functools import cache

import attrs

from poold.domain.models.spec import LAUNCH_FIELDS
from poold.engines.registry import engines_taking
from poold.models.spec import ModelSpec
from poold.router.api.schemas import Json, not_null, record_schema
from poold.wire.views import FormField, ModelForm

# A field without a title here is called by its name.
_TITLES = {
    "model_name": "Model",
    "model_path": "Path on the worker",
    "gpu_id": "GPU indices",
    "gpu_memory_utilization": "Share of each GPU",
    "gpu_layers": "Layers on GPUs",
    "memory_gib": "GiB on each GPU",
    "exclusive": "Exclusive GPUs",
    "max_model_len": "Context length",
    "kv_cache_tokens": "Tokens of cache",
    "args": "Flags",
    "env": "Environment",
    "loras": "Adapters",
    "url": "URL",
    "api_key": "API key",
    "api_key_env": "Variable with the key",
    "drop_params": "Members to leave out",
    "aliases": "Other names",
    "min_replicas": "Fewest replicas",
    "max_replicas": "Most replicas",
    "worker_id": "Only on this host",
    "labels": "Only on hosts with labels",
    "fake": "Fake engine",
}
_HINTS = {
    "system_prompt": {"contentMediaType": "text/plain"},
    "command": {"format": "argv"},
    "stop_command": {"format": "argv"},
}


@cache
def model_form() -> ModelForm:
    named: dict[str, Json] = {}
    schemas = record_schema(ModelSpec, named)["properties"]
    return ModelForm(
        tuple(
            FormField(
                name=each.name,
                title=_TITLES.get(each.name) or each.name.replace("_", " ").capitalize(),
                schema=_resolved(schemas[each.name], named) | _HINTS.get(each.name, {}),
                engines=engines_taking(each.name),
                restarts=each.name in LAUNCH_FIELDS,
                is_secret=not each.repr,
            )
            for each in attrs.fields(ModelSpec)
        )
    )


def _resolved(schema: Json, named: dict[str, Json]) -> Json:
    plain = not_null(schema)
    if reference := plain.pop("$ref", None):
        plain = named[reference.rpartition("/")[2]] | plain
        plain["properties"] = {name: _resolved(each, named) for name, each in plain["properties"].items()}
    return plain
