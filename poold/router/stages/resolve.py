"""Where a name leads."""

from collections.abc import Awaitable, Collection

from attrs import evolve
from msgspec.structs import replace

from poold.domain.access import KeySpec
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
from poold.domain.splits import Split
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.authorize import names_for
from poold.router.stages.base import Stage
from poold.router.table import RouteTable
from poold.wire.routes import Route


class Resolve(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        model, route, split = resolve(self._context.table, request.key, request.body.model, request.session)
        return self._below(replace(request, model=model, route=route, split=split), sink)


def resolve(table: RouteTable, key: KeySpec, name: str, session: str | None) -> tuple[str, Route, Split | None]:
    """The name that is to be served, its route, and the split that chose it. Raises `PoolError`."""
    name = table.untagged(name)
    if route := table.route_for(name):
        return route.alias if name in route.aliases else name, route, None
    table.check_known()
    split = table.policy.splits.get(name)
    if split is None:
        raise no_such_model(name, names_for(table, key))
    routes = {each: found for each, weight in split.targets.items() if weight and (found := table.route_for(each))}
    if not routes:
        raise PoolError(Code.MODEL_NOT_FOUND, f"None of the models of the split {name!r} exists.", param="model")
    if len(routes) < len(split.targets):
        split = evolve(split, targets={target: split.targets[target] for target in routes})
    target = split.choose(session)
    return table.aliases.get(target, target), routes[target], split


def no_such_model(name: str, names: Collection[str] = ()) -> PoolError:
    hint = did_you_mean(name, names) or " GET /v1/models lists the names."
    return PoolError(Code.MODEL_NOT_FOUND, f"There is no model {shown(name)}.{hint}", param="model")
