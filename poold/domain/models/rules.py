"""What the rest of poold may ask an engine about a spec, with no I/O.

The engines implement `EngineRules`. They depend on this package, so their registry is found by name on first use.
"""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple, Protocol

from poold.domain.checks import OneOf
from poold.domain.models.facts import ModelFacts
from poold.domain.overflow import Overflow

if TYPE_CHECKING:
    from poold.domain.models.spec import ModelSpec


class Parallelism(NamedTuple):
    stages: int = 1
    """The parts into which the model's layers are cut. Each has GPUs of its own."""
    copies: int = 1
    """The whole copies of the model in one engine. Each has GPUs of its own."""


class EngineRules(Protocol):
    name: ClassVar[str]
    """The value of a spec's `engine`."""
    can_sleep: ClassVar[bool] = False
    can_resume_streams: ClassVar[bool] = False
    """Another instance can continue a broken stream, with no token lost or repeated."""
    is_remote: ClassVar[bool] = False
    """Someone else runs the server, so poold starts nothing."""
    is_foreign: ClassVar[bool] = False
    """poold does not know the server. It reads no metrics from it, and expects no particular end of its streams."""

    @classmethod
    def check(cls, spec: "ModelSpec") -> None:
        """Raise `FieldError` if the engine cannot run this spec."""
        return

    @classmethod
    def takes(cls, field: str) -> bool:
        """Whether a spec for this engine may set the field."""
        return True

    @classmethod
    def is_default_for(cls, spec: "ModelSpec") -> bool:
        """Whether the engine takes this spec if it names none. Only the fields before `engine` are set yet."""
        return False

    @classmethod
    def sleeps(cls, spec: "ModelSpec") -> bool:
        return cls.can_sleep

    @classmethod
    def capabilities(
        cls, spec: "ModelSpec", facts: ModelFacts, answered: str | None, remedies: Mapping[str, str]
    ) -> tuple[str, ...]:
        return ()

    @classmethod
    def revision(cls, spec: "ModelSpec") -> str | None:
        """The Hub's branch, tag or commit that the spec asks for."""
        return spec.revision

    @classmethod
    def sources(cls, spec: "ModelSpec") -> tuple[str, ...]:
        """The Hub ids and paths of all that the engine loads, the model itself first."""
        return tuple(filter(None, [spec.model_path or spec.hub_id, *spec.loras.values()]))

    @classmethod
    def slots(cls, spec: "ModelSpec") -> int:
        """The number of requests that one instance runs at once."""
        return spec.capacity

    @classmethod
    def slots_at_start(cls, spec: "ModelSpec") -> int | None:
        """The number that an engine is started for, if it needs a new start to run more."""
        return None

    @classmethod
    def parallelism(cls, spec: "ModelSpec") -> Parallelism:
        return Parallelism()

    @classmethod
    def tensor_parallel_on(cls, spec: "ModelSpec", gpus: int) -> int:
        """Among how many GPUs the weights of one stage are divided, with `gpus` on each host."""
        return max(gpus, 1)

    @classmethod
    def tensor_split(cls, spec: "ModelSpec", gpus: Sequence[int]) -> str | None:
        """The share of the model on each GPU, for an engine that is given such a list."""
        return None

    @classmethod
    def start_measures(cls, spec: "ModelSpec") -> bool:
        """Whether a start sizes itself from the GPU's free memory, unless the allocation gives the cache's size."""
        return True

    @classmethod
    def reloads_all_weights(cls, spec: "ModelSpec", version: str | None) -> bool:
        """Whether a wake from level 2 restores every weight that this spec loads."""
        return True

    @classmethod
    def pins_exactly(cls, version: str | None) -> bool:
        """Whether this version takes only the weights' own size in RAM at level 1, and frees that at level 2."""
        return False

    @classmethod
    def has_files(cls, spec: "ModelSpec") -> bool:
        """Whether there are files, in a folder or on the Hub, from which the model can be sized."""
        return bool(spec.model_path or spec.model_name)

    @classmethod
    def needs_memory(cls, spec: "ModelSpec") -> bool:
        """Whether the model takes memory even if neither its spec nor its files give a size."""
        return True

    @classmethod
    def overflow_in(cls, message: str) -> Overflow | None:
        """What the engine's refusal of a request says, if it is about the length of the context."""
        return None

    @classmethod
    def is_installed(cls, spec: "ModelSpec", installed: Sequence[str]) -> bool:
        """Whether a host that reports these engines has a program for this spec."""
        return spec.engine in installed or spec.runtime is not None


class UnknownEngine(EngineRules):
    """The default rules, for an engine that a worker reports and this poold lacks."""

    name = ""


class _Registry(Protocol):
    ENGINES: Mapping[str, type[EngineRules]]

    def default_name(self, spec: "ModelSpec | None") -> str: ...

    def rules_for(self, spec: "ModelSpec") -> type[EngineRules]: ...


@cache
def _registry() -> _Registry:
    return importlib.import_module("poold.engines.registry")


def engine_names() -> list[str]:
    return list(map(str, _registry().ENGINES))


def default_engine(spec: "ModelSpec | None" = None) -> str:
    return _registry().default_name(spec)


def registered_name(name: str) -> str:
    """The engine's own object for its name, which for the built-in engines is an enum member."""
    return engine.name if (engine := _registry().ENGINES.get(name)) else name


def rules_named(name: str) -> type[EngineRules]:
    return _registry().ENGINES.get(name, UnknownEngine)


def rules_for(spec: "ModelSpec") -> type[EngineRules]:
    return _registry().rules_for(spec)


EngineChoice = Annotated[str, OneOf(engine_names)]
