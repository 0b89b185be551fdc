"""What the router asks of the engine behind a route."""

from poold.domain.inference import Answer
from poold.engines.overflow import Overflow
from poold.engines.registry import engine_names, rules_named
from poold.engines.rules import EngineRules
from poold.protocols.base import message_in
from poold.wire.routes import Route

_LONGEST_REFUSAL = 8192


def is_remote(route: Route) -> bool:
    """In a stored route that names no engine, every server that poold does not know counts as remote."""
    return rules_named(route.engine).is_remote if route.engine else not route.marks_stream_ends


def rules_of(route: Route) -> type[EngineRules]:
    return rules_named(route.engine) if route.engine else EngineRules


def overflow_in(answer: Answer, route: Route) -> Overflow | None:
    if answer.status != 400 or not answer.body or len(answer.body) > _LONGEST_REFUSAL:
        return None
    # A server that poold does not know may be any engine.
    names = [route.engine] if route.engine and not rules_named(route.engine).is_foreign else engine_names()
    message = message_in(answer.body)
    readings = filter(None, (rules_named(name).overflow_in(message) for name in names))
    # Engines share some of their words, and the reading that has found the prompt's length is the right one.
    return max(readings, key=lambda each: each.prompt, default=None)
