"""A model's `fallbacks` and `spill_after_s`. After them come the other models of the split that was asked for."""

import math
from collections.abc import Awaitable, Iterator

from attrs import evolve
from msgspec.structs import replace

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer
from poold.router.dispatch.blame import are_too_many
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.authorize import may_reach
from poold.router.stages.base import Stage


class Fallback(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        # A canary's request has a fallback already: the stable version.
        is_settled = request.has_fallback or request.line or request.background
        if is_settled or not (request.route.fallbacks or request.split):
            return self._below(request, sink)
        return self._ask_in_turn(request, sink)

    async def _ask_in_turn(self, request: Request, sink: StageSink) -> Answer:
        candidate, left, is_spilled = request, list(dict.fromkeys(self._alternatives(request))), False
        while is_spilled or any(self._for_fallback(request, name) for name in left):
            spill_after_s = candidate.route.spill_after_s if request.model == request.route.alias else None
            patience_s = math.inf if spill_after_s is None else spill_after_s
            try:
                hasty = replace(candidate, has_fallback=True, is_spilled=is_spilled, patience_s=patience_s)
                return await self._below(hasty, sink)
            except PoolError as error:
                # One service's outage says nothing about the request, and makes the next no likelier to fail.
                is_harmful = are_too_many(sink.progress.failures, error) and not is_remote(candidate.route)
                if error.code is Code.INVALID_REQUEST or is_harmful or sink.progress.has_begun or not request.has_body:
                    raise
                is_spilled |= candidate is request and spill_after_s is not None and error.code is Code.MODEL_NOT_READY
                following = None
                while left and not following:
                    following = self._for_fallback(request, left.pop(0))
                if not following and not is_spilled:
                    raise
            if not following:
                # No fallback could take the overflow, so the request waits for its own model after all.
                return await self._below(request, sink)
            candidate = following
        return await self._below(candidate, sink)

    def _alternatives(self, request: Request) -> Iterator[str]:
        if request.model == request.route.alias:
            yield from request.route.fallbacks
        if split := request.split:
            aliases = self._context.table.aliases
            rest = {name: weight for name, weight in split.targets.items() if aliases.get(name, name) != request.model}
            while any(rest.values()):
                yield (name := evolve(split, targets=rest).choose(request.session))
                del rest[name]

    def _for_fallback(self, request: Request, name: str) -> Request | None:
        """It is looked up at the last moment, since a model may have become a remote one during the wait."""
        table = self._context.table
        route = table.route_for(name)
        if route is None or not may_reach(table, request.key, route):
            return None
        return replace(request, model=table.aliases.get(name, name), route=route)
