"""A spec that has been checked against its engine. Every spec that poold reads is made here."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from attrs import Attribute, Factory, field, fields_dict, frozen

from poold.domain import checks
from poold.domain.checks import FieldError, OneOf
from poold.domain.models.arguments import COMMAND_LINES, is_hidden
from poold.domain.models.facts import ModelFacts
from poold.domain.models.profile import Profile
from poold.domain.models.spec import Spec, is_absolute, is_hub_id
from poold.engines.registry import check_for_engine, default_engine, engine_names, rules_for
from poold.engines.rules import EngineRules
from poold.util.units import plural
from poold.weights.source import ModelSource


def _in_the_specs_order(_: type, fields: "list[Attribute[Any]]") -> "list[Attribute[Any]]":
    """attrs would move `engine` to the end, here and in subclasses. Forms and exports follow this order."""
    by_name = {each.name: each for each in fields}
    return [by_name[name].evolve(inherited=False) for name in fields_dict(Spec)]


@frozen(kw_only=True, field_transformer=_in_the_specs_order)
class ModelSpec(Spec):
    engine: Annotated[str, OneOf(engine_names)] = field(default=Factory(default_engine, takes_self=True))

    def __attrs_post_init__(self) -> None:
        check_for_engine(self)
        if self.kv_cache_tokens and (self.gpu_memory_utilization or self.memory_gib):
            raise FieldError("kv_cache_tokens", "has no effect beside memory_gib or gpu_memory_utilization; keep one")
        if self.kv_cache_tokens and self.kv_cache_tokens < (self.max_model_len or 0):
            raise FieldError("kv_cache_tokens", f"must be at least max_model_len, which is {self.max_model_len}")
        if self.gpu_memory_utilization and self.memory_gib is not None:
            raise FieldError("memory_gib", "says the same as gpu_memory_utilization; keep one of them")
        if self.min_replicas > self.most_replicas:
            raise FieldError("max_replicas", f"must be at least min_replicas, which is {self.min_replicas}")
        if self.gpu_id and len(self.gpu_id) * self.hosts % (self.tensor_parallel_size or 1):
            raise FieldError("tensor_parallel_size", f"must divide the {plural(len(self.gpu_id), 'GPU')} in gpu_id")
        if self.alias in self.fallbacks or self.alias in self.loras:
            where = "loras" if self.alias in self.loras else "fallbacks"
            raise FieldError(where, "must not hold the model's own alias")
        if self.aliases and (len(set(self.names)) < len(self.names) or set(self.aliases) & set(self.fallbacks)):
            raise FieldError("aliases", "must differ from each other, and from the alias, the loras and the fallbacks")
        if self.spill_after_s is not None and not self.fallbacks:
            raise FieldError("spill_after_s", "has no effect without fallbacks")
        if self.revision and self.model_path:
            raise FieldError("revision", "is for a model from the Hub, and has no effect beside model_path")
        # In a view of a model, `worker_id` says where it runs.
        if self.hosts > 1 and self.worker_id and type(self) is ModelSpec:
            raise FieldError("worker_id", "names one host, but the model spans several. Choose them with labels")
        self._check_env_and_loras()

    @staticmethod
    def respell_input(fields: dict[str, Any]) -> dict[str, Any]:
        for name in COMMAND_LINES:
            if isinstance(words := fields.get(name), list) and any(map(is_hidden, words)):
                raise FieldError(name, "holds a hidden value. Only an admin's export has the values of arguments")
        return Spec.respell_input(fields)

    def _check_env_and_loras(self) -> None:
        for variable in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
                raise FieldError("env", f"holds {checks.shown(variable)}, which is no variable's name")
        if "CUDA_VISIBLE_DEVICES" in self.env:
            raise FieldError("env", "must not set CUDA_VISIBLE_DEVICES: set gpu_id")
        for adapter, source in self.loras.items():
            if "=" in source or not (is_absolute(source) or is_hub_id(source)):
                raise FieldError("loras", f"must give {adapter!r} an absolute path or a Hugging Face id")

    @property
    def rules(self) -> type[EngineRules]:
        return rules_for(self)

    @property
    def files(self) -> ModelSource:
        return self.rules.files(self)

    @property
    def is_from_hub(self) -> bool:
        return self.files.is_from_hub

    @property
    def slots(self) -> int:
        """The number of requests that one instance runs at once."""
        return self.rules.slots(self)

    @property
    def gets_spares_unasked(self) -> bool:
        is_tied = self.gpu_id or self.worker_id or self.always_on or self.exclusive or self.hosts > 1
        return self.max_replicas is None and self.rules.takes_spares and not is_tied

    @property
    def tensor_groups(self) -> int:
        """How many times `tensor_parallel_size` GPUs the engine takes."""
        return self.rules.parallelism(self).groups

    @property
    def fewest_gpus(self) -> int:
        """On each host."""
        in_all = (self.tensor_parallel_size or 1) * self.tensor_groups
        return len(self.gpu_id) if self.gpu_id else math.lcm(in_all, self.hosts) // self.hosts

    def tensor_parallel_on(self, gpus: int) -> int:
        return self.rules.tensor_parallel_on(self, gpus)

    def profile(
        self,
        facts: ModelFacts,
        context: int | None,
        answered: str | None = None,
        remedies: Mapping[str, str] | None = None,
    ) -> Profile:
        """`context` is the engine's, if that is known, and `answered` the route that it took at its warm-up."""
        capabilities = self.capabilities or self.rules.capabilities(self, facts, answered, remedies or {})
        longest = max(context or 0, 0) or self.max_model_len or facts.context or None
        return Profile(longest, capabilities, facts.weights_bytes or 0, kind=facts.kind)
