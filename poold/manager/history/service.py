"""The leader's operations on the pool's past, and the loop with which the other managers copy it."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from attrs import asdict, evolve

from poold.config.schema import Config
from poold.domain.errors import PoolError
from poold.manager.history.advice import advise
from poold.manager.history.causes import LONGEST_GAP_S, bridged, explain
from poold.manager.history.report import report_of
from poold.store.archive import Archive
from poold.store.history.totals import whole_instance
from poold.util.tasks import restart_on_error, within
from poold.util.units import DAY_S
from poold.wire import operations as ops
from poold.wire.fleet import WeightsList, WeightsQuery
from poold.wire.history.report import PoolReport, ReportQuery, Tuning
from poold.wire.history.requests import CopyQuery, HistoryCopy, PastRequests, RequestBatch, RequestsQuery
from poold.wire.messages import Done, Nothing

_COUNT_EVERY_S = 60
_COPY_EVERY_S = 1
# Managers' clocks differ a little, and what is copied twice is stored once.
_OVERLAP_S = 60
_DEFAULT_RANGE_S = 7 * DAY_S
_WEIGHTS_TIMEOUT_S = 5


class PoolHistory:
    def __init__(self, archive: Archive, pool: ops.Peer, config: Callable[[], Config], splits: Collection[str]) -> None:
        self._archive = archive
        self._pool = pool
        self._config = config
        self._splits = splits
        self._led_since = time.time()
        self._counted_until = 0.0

    def serve(self, service: ops.Service) -> None:
        service.on(ops.ADD_REQUESTS, self._add)
        service.on(ops.LIST_REQUESTS, self._search)
        service.on(ops.GET_REPORT, self._report)
        service.on(ops.GET_TUNING, self._tuning)
        service.on(ops.COPY_HISTORY, self._copy)

    @restart_on_error
    async def keep_counting(self) -> None:
        with suppress(PoolError):
            self._counted_until = self._counted_until or await self._archive.requests.counted_until()
        while True:
            await asyncio.sleep(_COUNT_EVERY_S)
            await self._count_hours()

    async def _count_hours(self) -> None:
        # The gap that the last manager left is bridged once the workers have reported. To look so far back each
        # time would hold megabytes in a pool that swaps a lot.
        back_s = LONGEST_GAP_S if self._counted_until < self._led_since + _COUNT_EVERY_S else 0
        with suppress(PoolError):
            now, periods = time.time(), await self._archive.periods_since(self._counted_until - back_s)
            await self._archive.requests.add((), bridged(periods), self._config().history)
            self._counted_until = now

    async def _add(self, batch: RequestBatch) -> Done:
        unpacked = await asyncio.to_thread(batch.unpacked)
        rows, splits = unpacked.rows, set(self._splits)
        began = min((row.began for row in rows), default=time.time())
        # Requests from before this term may lie in a gap of the timeline.
        since = began - (LONGEST_GAP_S if began < self._led_since else 0)
        periods = await self._archive.periods_since(since, with_dormant=False)
        await asyncio.to_thread(explain, rows, periods, splits)
        used = set(map(whole_instance, {row.instance for row in rows}))
        ran_in = bridged(each for each in periods if whole_instance(each.instance) in used)
        await self._archive.requests.add([unpacked], ran_in, self._config().history)
        return Done()

    async def _search(self, query: RequestsQuery) -> PastRequests:
        return PastRequests(await self._archive.requests.search(query))

    async def _report(self, query: ReportQuery) -> PoolReport:
        await self._count_hours()
        until = time.time() + 1 if query.until is None else query.until
        since = until - _DEFAULT_RANGE_S if query.since is None else query.since
        totals = await self._archive.requests.totals(since, max(since, until))
        models = {each.alias: each for each in (await self._pool.call(ops.LIST_MODELS, Nothing())).models}
        workers = (await self._pool.call(ops.LIST_WORKERS, Nothing())).workers
        report = await asyncio.to_thread(report_of, totals, models, workers)
        if not query.advice:
            return report
        events, held = await self._archive.count_events(report.since, report.until), await self._weights()
        return evolve(report, advice=advise(report, models, events, held.weights), warnings=held.warnings)

    async def _weights(self) -> WeightsList:
        try:
            return await within(self._pool.call(ops.LIST_WEIGHTS, WeightsQuery()), _WEIGHTS_TIMEOUT_S)
        except (PoolError, TimeoutError):
            return WeightsList(warnings=("The hosts have not listed their weights, so there is no advice on those.",))

    async def _tuning(self, _: Nothing) -> Tuning:
        config = self._config()
        return Tuning(
            {
                table: asdict(getattr(config, table), filter=_is_number)
                for table in ("sleep", "router", "worker", "manager")
            }
        )

    async def _copy(self, query: CopyQuery) -> HistoryCopy:
        now, batches = time.time(), await self._archive.requests.batches_after(query.batches_after)
        began = await asyncio.to_thread(lambda: [row.began for batch in batches for row in batch.unpacked().rows])
        periods = await self._archive.periods_since(min([query.periods_after, *began]))
        return HistoryCopy(now=now, batches=batches, periods=periods)


@restart_on_error
async def copy_from_leader(
    archive: Archive, leader: ops.Peer, leads: Callable[[], bool], config: Callable[[], Config]
) -> None:
    """So that whichever manager leads next has the past, even if the last leader's host is gone."""
    query = None
    while True:
        await asyncio.sleep(_COPY_EVERY_S)
        try:
            while not leads():
                query = query or CopyQuery(
                    batches_after=(after := await archive.requests.last_taken_at() - _OVERLAP_S), periods_after=after
                )
                copy = await leader.call(ops.COPY_HISTORY, query)
                batches = [await asyncio.to_thread(each.unpacked) for each in copy.batches]
                await archive.requests.add(batches, copy.periods, config().history)
                after = copy.batches[-1].taken_at if copy.batches else query.batches_after
                query = CopyQuery(batches_after=after, periods_after=copy.now)
                if not copy.batches or after > copy.now - _COPY_EVERY_S:
                    break
        except PoolError:
            query = None


def _is_number(_: object, value: object) -> bool:
    return type(value) in (int, float)
