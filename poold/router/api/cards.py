"""`/v1/models`. Its entries are made from the route table alone, so they wake nothing."""

import math
from collections.abc import Callable
from typing import Any

from aiohttp import web

from poold.config.schema import RouterConfig
from poold.domain.access import KeySpec
from poold.domain.models.profile import Profile, common
from poold.net.headers import QUEUE_TIMEOUT_HEADER
from poold.net.server.api import json_reply
from poold.router.stages.authorize import names_for
from poold.router.stages.resolve import no_such_model
from poold.router.table import RouteTable
from poold.wire.routes import Readiness, Route

_STATES = {
    Readiness.AWAKE: "awake",
    Readiness.ASLEEP: "asleep",
    Readiness.STARTING: "starting",
    Readiness.UNLOADED: "unloaded",
}


class ModelRoutes:
    def __init__(
        self, config: Callable[[], RouterConfig], identify: Callable[[web.BaseRequest], KeySpec], table: RouteTable
    ) -> None:
        self._config = config
        self._identify = identify
        self._table = table

    async def list_models(self, request: web.Request) -> web.Response:
        names = names_for(self._table, self._identify(request))
        reply = json_reply({"object": "list", "data": [card_of(name, self._table) for name in names]})
        reply.headers[QUEUE_TIMEOUT_HEADER] = str(math.ceil(self._config().queue_timeout_s))
        return reply

    async def get_model(self, request: web.Request) -> web.Response:
        names = names_for(self._table, self._identify(request))
        name = self._table.untagged(request.match_info["alias"])
        if name not in names:
            raise no_such_model(name, names)
        return json_reply(card_of(name, self._table))


def card_of(name: str, table: RouteTable) -> dict[str, Any]:
    route, routes = table.route_for(name), routes_behind(name, table)
    profile = profile_of(routes)
    descriptions = {each.description for each in routes.values()}
    card = {
        "id": name,
        "object": "model",
        "created": int(route.created_at) if route else 0,
        "owned_by": "poold",
        "max_model_len": profile.max_model_len,
        "capabilities": profile.capabilities,
        "state": _STATES.get(readiness_of(routes), "unavailable"),
        "description": descriptions.pop() if len(descriptions) == 1 else None,
    }
    return card | {"parent": route.alias} if route and name in route.loras else card


def routes_behind(name: str, table: RouteTable) -> dict[str, Route]:
    """A split is told by what holds for all of its targets that can serve."""
    split = None if table.route_for(name) else table.policy.splits.get(name)
    names = [each for each, weight in split.targets.items() if weight] if split else [name]
    return {each: found for each in names if (found := table.route_for(each))}


def profile_of(routes: dict[str, Route]) -> Profile:
    return common([each.profile for each in routes.values()])


def readiness_of(routes: dict[str, Route]) -> Readiness:
    return max(map(_readiness, routes, routes.values()), default=Readiness.FAILED)


def _readiness(name: str, route: Route) -> Readiness:
    if not route.targets:
        return Readiness.FAILED if route.why_none else Readiness.UNLOADED
    # A new adapter waits for an engine that has it.
    having = [each.readiness for each in route.targets if name not in route.loras or name in each.loras]
    return min(having, default=Readiness.STARTING)
