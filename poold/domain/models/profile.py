"""What clients are told about a model: its context, its size, and what it can do."""

from collections.abc import Iterable, Sequence
from typing import Annotated

from attrs import field, frozen

from poold.domain.checks import OneOf
from poold.domain.codec import OMIT_IF_EMPTY

CAPABILITIES = ("chat", "tools", "reasoning", "vision", "embeddings", "rerank", "transcription", "speech", "images")
Capability = Annotated[str, OneOf(lambda: CAPABILITIES)]


@frozen
class WeightsKind:
    """What a model's files call it. Whatever they do not say is empty."""

    format: str = ""
    family: str = ""
    parameter_size: str = ""
    quantisation: str = ""


def label_in(value: object) -> str:
    """A file may hold anything where a short name belongs."""
    return value if isinstance(value, str) and len(value) <= 64 and value.isprintable() else ""


@frozen
class Profile:
    max_model_len: int | None = None
    capabilities: tuple[str, ...] = ()
    weights_bytes: int = 0
    gpu_bytes: int = 0
    """The part of the weights that an awake instance has on GPUs."""
    kind: WeightsKind | None = field(default=None, metadata=OMIT_IF_EMPTY)
    is_awaited: bool = field(default=False, metadata=OMIT_IF_EMPTY)
    """The model's files are being read for the first time, so more will soon be known."""


def of_task(task: str, *, tools: bool, reasoning: bool, vision: bool) -> tuple[str, ...]:
    if task != "chat":
        return (task,) if task in CAPABILITIES else ()
    return task, *(name for name, has in (("tools", tools), ("reasoning", reasoning), ("vision", vision)) if has)


def common(profiles: Sequence[Profile]) -> Profile:
    """What holds whichever of these serves a request."""
    contexts: Iterable[int] = (each.max_model_len for each in profiles if each.max_model_len)
    shared = [name for name in CAPABILITIES if profiles and all(name in each.capabilities for each in profiles)]
    sizes = max(((each.weights_bytes, each.gpu_bytes) for each in profiles), default=(0, 0))
    kinds = {each.kind for each in profiles}
    return Profile(min(contexts, default=None), tuple(shared), *sizes, kinds.pop() if len(kinds) == 1 else None)
