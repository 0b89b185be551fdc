"""What the rest of poold may ask an engine about a spec. A manager and the command line ask too, so there is no I/O."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from attrs import fields_dict, frozen

from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import Spec
from poold.engines.flags import flags_in
from poold.engines.overflow import Overflow
from poold.weights.source import ModelSource


class Parallelism(NamedTuple):
    stages: int = 1
    """The parts into which the model's layers are cut. Each has GPUs of its own."""
    copies: int = 1
    """The whole copies of the model in one engine. Each has GPUs of its own."""

    @property
    def groups(self) -> int:
        return self.stages * self.copies


@frozen
class NativeCommand:
    """What a server's own command line comes to in poold's terms."""

    fields: dict[str, Any]
    """Those of a spec."""
    runtime: dict[str, Any]
    """The keys of a runtime that has the same program."""
    dropped: tuple[str, ...] = ()
    """The flags whose effect is lost."""
    unsized: tuple[str, ...] = ()
    """The flags with which the server takes less of a GPU than poold works out."""


def is_set(spec: Spec, name: str) -> bool:
    default: Any = fields_dict(Spec)[name].default
    return bool(getattr(spec, name) != (default.factory() if hasattr(default, "factory") else default))


class EngineRules:
    """As they stand, these are the rules of an engine that a worker reports and this poold lacks."""

    name: ClassVar[str] = ""
    """The value of a spec's `engine`, and the name of the engine's table in the config."""
    own_fields: ClassVar[tuple[str, ...]] = ()
    """Fields of a spec that only the engines which list them may set."""
    telltale: ClassVar[str | None] = None
    """The field which shows that a spec without a model was meant for this engine."""
    refusals: ClassVar[Mapping[str, str]] = {}
    """What to say about another engine's field, where there is better advice than that it is not for this one."""
    without_model: ClassVar[tuple[str, str] | None] = None
    """The field and the problem to name if a spec has no model, where the usual ones would mislead."""
    table: ClassVar[type[Any] | None] = None
    """The attrs class of its config table, which has an `image` and `runtimes`."""
    table_variables: ClassVar[Mapping[str, str]] = {}
    """Environment variables, each with the key of the table that it is the default for."""
    needs_installing: ClassVar[bool] = True
    """Only a host that reports the engine can run it."""
    needs_memory: ClassVar[bool] = True
    """A model takes memory even if neither its spec nor its files give a size."""
    takes_spares: ClassVar[bool] = False
    """poold may start further instances unasked, since it knows that they do not get in each other's way."""
    can_resume_streams: ClassVar[bool] = False
    """Another instance can continue a broken stream, with no token lost or repeated."""
    default_completion_tokens: ClassVar[int | None] = 16
    """The output limit of a text completion that states none."""
    continues_last_message: ClassVar[bool] = False
    """It goes on with an assistant's message at the end of a chat, without being told to."""
    is_remote: ClassVar[bool] = False
    """Someone else runs the server, so poold starts nothing."""
    is_foreign: ClassVar[bool] = False
    """poold does not know the server. It reads no metrics from it, and expects no particular end of its streams."""

    @classmethod
    def check(cls, spec: Spec) -> None:
        """Raise `FieldError` if the engine cannot run this spec."""

    @classmethod
    def takes(cls, field: str) -> bool:
        """False for a common field that `check` refuses, so that a form leaves it out."""
        return True

    @classmethod
    def control_paths(cls, spec: Spec) -> tuple[str, ...]:
        """The routes that change what the server holds, which no client may reach."""
        return ()

    @classmethod
    def logs_prompts(cls, spec: Spec) -> bool:
        """Whether its log may hold prompts or replies, so that only an admin may read it."""
        settings = [*(flag for flag, _ in flags_in(spec.args)), *spec.env]
        is_asked_to = any(
            re.search("log-(requests|outputs|prompts)|verbos|debug|^-l?v$|LOG", each) for each in settings
        )
        return is_asked_to or (cls.is_foreign and not cls.is_remote)

    @classmethod
    def native_command(cls, argv: Sequence[str]) -> NativeCommand | None:
        """None unless `argv` starts this engine's server. The caller must still validate the fields."""
        return None

    @classmethod
    def files(cls, spec: Spec) -> ModelSource:
        return ModelSource(spec, bool(spec.model_path or spec.model_name), spec.revision)

    @classmethod
    def sleeps(cls, spec: Spec) -> bool:
        """Whether the model can sleep. Its control is then a `SleepControl`."""
        return False

    @classmethod
    def is_default_for(cls, spec: Spec) -> bool:
        """Whether the engine takes this spec if it names none. Only the fields before `engine` are set yet."""
        return False

    @classmethod
    def capabilities(
        cls, spec: Spec, facts: ModelFacts, answered: str | None, remedies: Mapping[str, str]
    ) -> tuple[str, ...]:
        return ()

    @classmethod
    def slots(cls, spec: Spec) -> int:
        """The number of requests that one instance runs at once."""
        return spec.capacity

    @classmethod
    def slots_at_start(cls, spec: Spec) -> int | None:
        """The number that an engine is started for, if it needs a new start to run more."""
        return None

    @classmethod
    def parallelism(cls, spec: Spec) -> Parallelism:
        return Parallelism()

    @classmethod
    def tensor_parallel_on(cls, spec: Spec, gpus: int) -> int:
        """Among how many GPUs the weights of one stage are divided, with `gpus` on each host."""
        return max(gpus, 1)

    @classmethod
    def tensor_split(cls, spec: Spec, gpus: Sequence[int]) -> str | None:
        """The share of the model on each GPU, for an engine that is given such a list."""
        return None

    @classmethod
    def start_measures(cls, spec: Spec) -> bool:
        """Whether a start sizes itself from the GPU's free memory, unless the allocation gives the cache's size."""
        return True

    @classmethod
    def reloads_all_weights(cls, spec: Spec, version: str | None) -> bool:
        """Whether a wake from level 2 restores every weight that this spec loads."""
        return True

    @classmethod
    def pins_exactly(cls, version: str | None) -> bool:
        """Whether this version takes only the weights' own size in RAM at level 1, and frees that at level 2."""
        return False

    @classmethod
    def overflow_in(cls, message: str) -> Overflow | None:
        """What the engine's refusal of a request says, if it is about the length of the context."""
        return None
