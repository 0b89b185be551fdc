"""The engines that this poold has."""

from poold.domain.models.rules import EngineRules, UnknownEngine
from poold.domain.models.spec import ModelSpec
from poold.engines.base import Engine
from poold.engines.command import AnyServer
from poold.engines.fake import Fake
from poold.engines.llamacpp.engine import LlamaCpp
from poold.engines.remote import Remote
from poold.engines.vllm.engine import Vllm
from poold.engines.vllm.remedies import FIT_CONTEXT

ENGINES: dict[str, type[Engine]] = {}

FORMAT_1_CONTEXT_REMEDY = FIT_CONTEXT
"""What `engine_fits_context` means in a stored record."""


def register(engine: type[Engine]) -> None:
    ENGINES[engine.name] = engine


def default_name(spec: ModelSpec | None) -> str:
    return next((name for name, engine in ENGINES.items() if spec and engine.is_default_for(spec)), Vllm.name)


def rules_for(spec: ModelSpec) -> type[EngineRules]:
    return Fake if spec.fake else ENGINES.get(spec.engine, UnknownEngine)


register(Vllm)
register(LlamaCpp)
register(AnyServer)
register(Remote)
