"""The engines that this poold has, and the checks of a spec that they all share."""

from functools import cache

from poold.domain.checks import FieldError
from poold.domain.models.arguments import has_hidden_arguments
from poold.domain.models.spec import Spec
from poold.domain.paths import is_listed
from poold.engines.base import Engine
from poold.engines.command import AnyServer
from poold.engines.fake import Fake
from poold.engines.llamacpp.engine import LlamaCpp
from poold.engines.remote import Remote
from poold.engines.rules import EngineRules, is_set
from poold.engines.vllm.engine import Vllm
from poold.engines.vllm.sizing.remedies import FIT_CONTEXT

ENGINES: dict[str, type[Engine]] = {}
DEFAULT_ENGINE = Vllm.name

FORMAT_1_CONTEXT_REMEDY = FIT_CONTEXT
"""What `engine_fits_context` means in a stored record."""


def register(engine: type[Engine]) -> None:
    ENGINES[engine.name] = engine


def engine_names() -> list[str]:
    return list(ENGINES)


def default_engine(spec: Spec) -> str:
    return next((name for name, engine in ENGINES.items() if engine.is_default_for(spec)), DEFAULT_ENGINE)


def rules_named(name: str) -> type[EngineRules]:
    return ENGINES.get(name, EngineRules)


@cache
def stand_in(name: str) -> type[Engine]:
    """The fake engine, with the rules of the named one."""
    return type(Fake.__name__, (Fake,), {"real": rules_named(name)})


def rules_for(spec: Spec) -> type[EngineRules]:
    return stand_in(spec.engine) if spec.fake else rules_named(spec.engine)


def engines_taking(field: str) -> tuple[str, ...]:
    owners = [name for name, engine in ENGINES.items() if field in engine.own_fields] or list(ENGINES)
    for_fake = field.startswith("fake")
    return tuple(name for name in owners if ENGINES[name].takes(field) and not (for_fake and ENGINES[name].is_foreign))


def check_for_engine(spec: Spec) -> None:
    """Raises `FieldError`. A fake model is checked as the engine that it stands in for."""
    engine = rules_named(spec.engine)
    if spec.fake and engine.is_foreign:
        raise FieldError("fake", f'cannot stand in for engine = "{spec.engine}"')
    if not (spec.model_name or spec.model_path or spec.fake or engine.is_foreign):
        meant = (each for each in ENGINES.values() if each.telltale and is_set(spec, each.telltale))
        hint = next((f'. For {each.telltale}, set engine = "{each.name}"' for each in meant), "")
        raise FieldError(*engine.without_model or ("model_name", f"is required, unless model_path is set{hint}"))
    if spec.memory_gib == 0 and not engine.is_foreign:
        raise FieldError("memory_gib", "must be above 0, not 0. Only a command can do without memory")
    for field in (field for each in ENGINES.values() for field in each.own_fields):
        if field not in engine.own_fields and is_set(spec, field):
            raise FieldError(field, engine.refusals.get(field, f'is not for engine = "{spec.engine}"'))
    for path in engine.control_paths(spec):
        if is_listed(path, spec.paths):
            raise FieldError("paths", f"must not cover {path}, through which poold controls the server")
    if not has_hidden_arguments(spec):
        engine.check(spec)


register(Vllm)
register(LlamaCpp)
register(AnyServer)
register(Remote)
