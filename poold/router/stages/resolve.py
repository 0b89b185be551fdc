"""Where a name leads."""

from collections.abc import Awaitable, Callable, Collection

from attrs import evolve
from msgspec.structs import replace

from poold.domain.access import KeySpec
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
from poold.domain.splits import Split
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.authorize import may_reach, names_for
from poold.router.stages.base import Context, Handler, Stage
from poold.router.table import RouteTable
from poold.wire.routes import Route

_TRIAL_EVERY_S = 5


class Resolve(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self._tried_at: dict[str, float] = {}
        """When a split last chose each model that is down."""

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        is_worth_asking = _is_up if request.background else self._is_worth_asking
        model, route, split = resolve(
            self._context.table, request.key, request.body.model, request.session, is_worth_asking
        )
        if split and route.why_down:
            self._tried_at[route.alias] = self._context.now()
        return self._below(replace(request, model=model, route=route, split=split), sink)

    def _is_worth_asking(self, route: Route) -> bool:
        """Only a request can show that a remote service is back. If it is not, that request moves on."""
        if _is_up(route) or route.fallbacks:
            return True
        tried_at = self._tried_at.get(route.alias)
        return is_remote(route) and (tried_at is None or tried_at + _TRIAL_EVERY_S <= self._context.now())


def _is_up(route: Route) -> bool:
    return route.why_down is None


def resolve(
    table: RouteTable, key: KeySpec, name: str, session: str | None, is_worth_asking: Callable[[Route], bool] = _is_up
) -> tuple[str, Route, Split | None]:
    """The name that is to be served, its route, and the split that chose it. Raises `PoolError`."""
    name = table.untagged(name)
    if route := table.route_for(name):
        return route.alias if name in route.aliases else name, route, None
    table.check_known()
    split = table.policy.splits.get(name)
    if split is None:
        raise no_such_model(name, names_for(table, key))
    routes = {each: found for each, weight in split.targets.items() if weight and (found := table.route_for(each))}
    routes = {each: route for each, route in routes.items() if may_reach(table, key, route)}
    if not routes:
        raise PoolError(Code.MODEL_NOT_FOUND, f"None of the models of the split {name!r} exists.", param="model")
    routes = {each: route for each, route in routes.items() if is_worth_asking(route)} or routes
    if len(routes) < len(split.targets):
        split = evolve(split, targets={target: split.targets[target] for target in routes})
    target = split.choose(session)
    return table.aliases.get(target, target), routes[target], split


def no_such_model(name: str, names: Collection[str] = ()) -> PoolError:
    hint = did_you_mean(name, names) or " GET /v1/models lists the names."
    return PoolError(Code.MODEL_NOT_FOUND, f"There is no model {shown(name)}.{hint}", param="model")
