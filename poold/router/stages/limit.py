"""The rates and budgets that a request draws on."""

from collections.abc import Awaitable

from poold.domain.endpoints import REALTIME
from poold.domain.errors import PoolError
from poold.domain.inference import Answer
from poold.domain.quotas import COST, RPM, TOKENS, TPM
from poold.protocols.decoding import count_in
from poold.router.allowances.reservation import Needs, Reservation
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.authorize import may_reach
from poold.router.stages.base import Stage
from poold.wire.routes import Route

# For a request with no output limit. A rate pays a larger reply back in time, but a budget does not.
_UNSTATED_FOR_A_RATE = 4096
_UNSTATED_FOR_A_BUDGET = 32_768


class Limit(Stage):
    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        context, is_background = self._context, request.background is not None
        meters = context.leases.meters_of(request.key)
        if not is_background:
            may_cost = request.route.price or request.route.fallbacks or request.split or request.route.canary
            if may_cost or (meters and any(each.unit != RPM for each in meters)):
                sink.progress.metered()
        elif not is_remote(request.route):
            # The rates share out the pool's own GPUs, of which background work takes only what is left anyway.
            meters = [each for each in meters if not each.is_rate]
        if not meters:
            return self._below(request, sink)
        reservation = Reservation(context.leases, meters, self._needs(request), is_background=is_background)
        if reservation.is_free(context.now()):
            return self._reserved(reservation, request, sink)
        return self._in_its_turn(reservation, request, sink)

    async def _in_its_turn(self, reservation: Reservation, request: Request, sink: StageSink) -> Answer:
        progress, began = sink.progress, self._context.now()
        try:
            await reservation.wait(self._context.config().queue_timeout_s)
        except PoolError:
            progress.writer.set_limits(reservation.headers())
            raise
        finally:
            progress.waited(self._context.now() - began)
        return await self._reserved(reservation, request, sink)

    def _reserved(self, reservation: Reservation, request: Request, sink: StageSink) -> Awaitable[Answer]:
        reservation.take()
        progress = sink.progress
        progress.reserved(reservation.settle)
        progress.writer.set_limits(reservation.headers())
        return self._below(request, sink)

    def _needs(self, request: Request) -> Needs:
        """Enough for the longest reply, from the dearest model that may give it."""
        routes, table = [request.route], self._context.table
        if (request.route.fallbacks or request.split) and not request.background:
            names = (*request.route.fallbacks, *(request.split.targets if request.split else ()))
            fallbacks = filter(None, map(table.route_for, names))
            routes += [each for each in fallbacks if may_reach(table, request.key, each)]
        if (canary := request.route.canary) and not (canary.mirror or request.background):
            routes.append(canary)
        # A turn of a WebSocket has yet to send its input, and states no limit.
        is_turn = request.endpoint is REALTIME
        prompt, stated = request.body.guessed_tokens, None if is_turn else request.most_completion_tokens
        for_rate = for_budget = cost = 0.0
        for route in routes:
            has_presets = route.defaults or route.overrides or request.split
            most = _preset_limit(request, route, stated) if has_presets else stated
            reply = most
            if reply is None:
                reply = (route.profile.max_model_len or _UNSTATED_FOR_A_BUDGET) * request.body.fields.replies()
            for_rate, for_budget = max(for_rate, _UNSTATED_FOR_A_RATE if most is None else most), max(for_budget, reply)
            if route.price:
                cost = max(cost, route.price.of(reply if is_turn else prompt, reply))
        return {RPM: (1, 0), TPM: (prompt, for_rate), TOKENS: (0, prompt + for_budget), COST: (0, cost)}


def _preset_limit(request: Request, route: Route, stated: int | None) -> int | None:
    """A preset may replace the request's output limit, or give it one."""
    fields, holders = request.body.fields, (request.split, route) if request.split else (route,)
    presets = [each.overrides for each in holders] + ([] if stated else [each.defaults for each in holders])
    limits = (count_in(preset.get(name)) for preset in presets for name in fields.output_limits())
    limit = next(filter(None, limits), None) if request.endpoint.generates else None
    return limit * fields.replies() if limit else stated
