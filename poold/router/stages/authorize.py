"""Which models a key may use."""

from collections.abc import Awaitable

from poold.domain.access import KeySpec
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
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
    if key.models is not None and not _allows(table, key, table.untagged(name)):
        message = f"The key {key.name!r} may not use {shown(name)}. GET /v1/models lists what it may."
        raise PoolError(Code.FORBIDDEN, message, param="model")


def names_for(table: RouteTable, key: KeySpec) -> list[str]:
    names = (*table.routes, *table.aliases, *table.adapters, *table.policy.splits)
    return sorted({name for name in names if _allows(table, key, name)})


def may_reach(table: RouteTable, key: KeySpec, route: Route) -> bool:
    """Whether poold may send the key's prompts to a model that the client has not asked for.

    They leave the site only for a model that the key's list names, itself or in a split.
    """
    if key.models is None or not is_remote(route):
        return True
    splits = filter(None, map(table.policy.splits.get, key.models))
    named = {*key.models, *(target for split in splits for target, weight in split.targets.items() if weight)}
    return not named.isdisjoint((route.alias, *route.aliases))


def _allows(table: RouteTable, key: KeySpec, name: str) -> bool:
    """A key for a model may use that model's aliases too."""
    return key.allows(name) or key.allows(table.aliases.get(name, name))
