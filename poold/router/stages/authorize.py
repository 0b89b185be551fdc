"""Which models a key may use. Its team's settings hold beside its own."""

from collections.abc import Awaitable, Collection

from poold.domain.access import KeySpec
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
from poold.domain.quotas import Team
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Stage
from poold.router.table import RouteTable
from poold.wire.routes import Route


class Authorize(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        authorize(self._context.table, request.key, request.body.model)
        return self._below(request, sink)


def authorize(table: RouteTable, key: KeySpec, name: str) -> None:
    for holder in confiners(table, key):
        if why := _why_not(table, holder, table.untagged(name)):
            who = f"The {'team' if isinstance(holder, Team) else 'key'} {holder.name!r}"
            message = f"{who} {why} {shown(name)}. GET /v1/models lists what it may."
            raise PoolError(Code.FORBIDDEN, message, param="model")


def names_for(table: RouteTable, key: KeySpec) -> list[str]:
    names, holders = (*table.routes, *table.aliases, *table.adapters, *table.policy.splits), confiners(table, key)
    return sorted({name for name in names if not any(_why_not(table, holder, name) for holder in holders)})


def may_reach(table: RouteTable, key: KeySpec, route: Route) -> bool:
    """Whether poold may send the key's prompts to a model that the client has not asked for by its own name."""
    return not is_remote(route) or may_leave(table, key, route)


def may_leave(table: RouteTable, key: KeySpec, route: Route) -> bool:
    """Prompts leave the site only for a model that each list of models names, itself or in a split."""
    return all(not each.local_only and _names(table, each.models, route) for each in confiners(table, key))


def confiners(table: RouteTable, key: KeySpec) -> list[KeySpec | Team]:
    """The key and its team, as far as they limit where prompts go."""
    if key.team is None and key.models is None and not key.local_only:
        return []
    holders = (key, table.policy.teams.get(key.team or ""))
    return [each for each in holders if each and (each.local_only or each.models is not None)]


def _why_not(table: RouteTable, holder: KeySpec | Team, name: str) -> str | None:
    # A list that has a model allows that model's aliases too.
    if holder.models is not None and name not in holder.models and table.aliases.get(name) not in holder.models:
        return "may not use"
    if holder.local_only:
        behind = [name] if table.route_for(name) else _targets_of(table, name)
        if (routes := list(filter(None, map(table.route_for, behind)))) and all(map(is_remote, routes)):
            return "is local_only, so it may not use the remote model"
    return None


def _names(table: RouteTable, models: Collection[str] | None, route: Route) -> bool:
    named = {*(models or ()), *(target for name in models or () for target in _targets_of(table, name))}
    return models is None or not named.isdisjoint((route.alias, *route.aliases))


def _targets_of(table: RouteTable, name: str) -> list[str]:
    split = table.policy.splits.get(name)
    return [target for target, weight in split.targets.items() if weight] if split else []
