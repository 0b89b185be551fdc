"""The engines and spec fields that were added after the first release.

Each daemon declares the features that it has. A model that uses one runs only where it is declared.
"""

from collections.abc import Collection
from typing import Any, TypeVar

import attrs

from poold.domain.models.rules import engine_names, rules_named
from poold.domain.models.spec import ModelSpec
from poold.domain.quotas import Team
from poold.domain.splits import Split

DefinitionT = TypeVar("DefinitionT", ModelSpec, Split, Team)
BUDGETS = "feature of teams and budgets"

_IN_EVERY_RELEASE = """
    alias model_name model_path gpu_id tensor_parallel_size gpu_memory_utilization memory_gib exclusive
    max_model_len gpu_layers args env loras engine runtime min_replicas max_replicas always_on priority capacity
    worker_id labels sleep request_timeout_s fallbacks fake fake_response fake_delay_ms fake_capacity
"""
_ADDED_FIELDS = [name for name in attrs.fields_dict(ModelSpec) if name not in _IN_EVERY_RELEASE.split()]


def own_features() -> tuple[str, ...]:
    added = (use for name in engine_names() for use in rules_named(name).added)
    return *_features(engine_names(), _ADDED_FIELDS), *added, BUDGETS


def features_of(definition: ModelSpec | Split | Team) -> tuple[str, ...]:
    if isinstance(definition, Team):
        return (BUDGETS,)
    if isinstance(definition, Split):
        # A daemon knows a split's presets if it knows a model's.
        return _features([], [name for name in ("defaults", "overrides") if getattr(definition, name)])
    used = _features([definition.engine], [name for name in _ADDED_FIELDS if is_set(definition, name)])
    return *used, *rules_named(definition.engine).added_uses(definition)


def missing_features(spec: ModelSpec | Split | Team, declared: Collection[str]) -> str:
    """The features that `spec` uses and `declared` lacks, in words. The text is empty if there are none."""
    return " and ".join(feature for feature in features_of(spec) if feature not in declared)


def is_set(spec: ModelSpec, name: str) -> bool:
    default: Any = getattr(attrs.fields(ModelSpec), name).default
    return bool(getattr(spec, name) != (default.factory() if hasattr(default, "factory") else default))


def _features(engines: Collection[str], fields: Collection[str]) -> tuple[str, ...]:
    added_engines = [name for name in engines if not rules_named(name).in_every_release]
    return *(f"engine {name}" for name in added_engines), *(f"field {name}" for name in fields)
