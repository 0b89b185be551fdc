"""Files and batches during one term of the leading manager."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from attrs import evolve

from poold.batch.feeder import Feeder
from poold.batch.files import Files, owned, page_of
from poold.batch.folder import BatchFolder
from poold.batch.neighbours import BatchEvents, ReadingTurns
from poold.batch.run import BatchRun, RunContext
from poold.config.schema import Config
from poold.domain.errors import Code, PoolError, invalid
from poold.manager.leader import Leader
from poold.manager.state.registry import Change
from poold.router.router import Router
from poold.telemetry import metrics
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks
from poold.util.units import DAY_S
from poold.wire import batches as b
from poold.wire import operations as ops

MAX_UNDER_WAY = 100
"""For each key."""
_MOST_ENDED = 2000
"""For each key, of those that have no result file left."""
_WITH_ALL_PROBLEMS = 20
"""A key's older failed batches keep only their first problem."""
_SAVE_PATIENCE_S = 3
_WINDOW_S = DAY_S
_PAGE = 20
_EXPIRE_EVERY_S = 5
_SWEEP_EVERY_S = 3600


class BatchService:
    def __init__(
        self, leader: Leader, events: EventFeed, config: Callable[[], Config], router: Callable[[], Awaitable[Router]]
    ) -> None:
        """`router` is asked for only once a batch is to run."""
        self._leader = leader
        self._registry = leader.registry
        self._batches = leader.registry.batches
        self._events = events
        self._config = config
        self._router = router
        folder = config().batch_dir(leader.controller.term.store_id)
        self._files = files = Files(leader.registry, BatchFolder(folder), lambda: config().batch)
        self._tasks = Tasks()
        self._context: RunContext | None = None
        self._runs: dict[str, BatchRun] = {}
        self._lines = Counter(completed=0, failed=0)
        self._is_stopped = False
        handlers: dict[ops.Operation[Any, Any], Callable[[Any], Awaitable[Any]]] = {
            ops.WRITE_UPLOAD: files.write_upload,
            ops.END_UPLOAD: files.end_upload,
            ops.DROP_UPLOAD: files.drop_upload,
            ops.GET_FILE: files.get,
            ops.READ_FILE: files.read,
            ops.LIST_FILES: files.list_files,
            ops.DELETE_FILE: files.delete,
            ops.CREATE_BATCH: self._create,
            ops.GET_BATCH: self._get,
            ops.LIST_BATCHES: self._list,
            ops.CANCEL_BATCH: self._cancel,
        }
        is_unshared = config().manager.etcd and len(config().cluster.managers) > 1 and not config().batch.dir
        for operation, handler in handlers.items():
            leader.on(operation, _refuse_without_folder if is_unshared and operation is ops.WRITE_UPLOAD else handler)
        leader.tasks.spawn(self._serve_term())

    async def stop(self) -> None:
        """Send no more lines. The next leader goes on."""
        self._is_stopped = True
        if self._context:
            await self._context.feeder.close()
        if saves := [self._tasks.spawn(run.save()) for run in self._runs.values()]:
            await asyncio.wait(saves, timeout=_SAVE_PATIENCE_S)
        await self._tasks.close()

    def families(self) -> Iterator[metrics.Family]:
        views = [each.view for each in self._batches.values()]
        by_status: dict[metrics.Labels, float] = {
            (status,): sum(each.status == status for each in views) for status in b.STATUSES
        }
        counts = [each.request_counts for each in views if each.status in b.UNDER_WAY]
        left = sum(each.total - each.completed - each.failed for each in counts)
        yield metrics.gauge("poold_batches", "The batches that are kept.", ("status",), by_status)
        yield metrics.gauge("poold_batch_lines_left", "Their lines that have no result yet.", (), {(): left})
        outcomes: dict[metrics.Labels, float] = {(outcome,): count for outcome, count in self._lines.items()}
        yield metrics.counter("poold_batch_lines_total", "Lines that have got a result.", ("outcome",), outcomes)
        yield metrics.gauge(
            "poold_batch_bytes", "What counts against max_total_gb.", (), {(): self._files.used_bytes()}
        )

    async def _serve_term(self) -> None:
        try:
            for batch_id in sorted(each for each, stored in self._batches.items() if stored.view.status in b.UNDER_WAY):
                self._tasks.spawn(self._run(batch_id))
            self._tasks.every(_EXPIRE_EVERY_S, self._delete_expired)
            self._tasks.every(_SWEEP_EVERY_S, self._files.remove_abandoned)
            await self._files.remove_abandoned()
            await asyncio.get_running_loop().create_future()
        finally:
            self._is_stopped = True
            await self._tasks.close()

    async def _run(self, batch_id: str) -> None:
        router = await self._router()
        self._context = context = self._context or RunContext(
            config=lambda: self._config().batch,
            registry=self._registry,
            files=self._files,
            routes=router.follower,
            feeder=Feeder(
                router.pipeline, router.table, self._leader.controller, lambda: self._config().batch, self._tasks
            ),
            events=BatchEvents(self._events),
            turns=ReadingTurns(),
            lines=self._lines,
        )
        if batch_id not in self._runs:
            self._runs[batch_id] = run = BatchRun(batch_id, context)
            try:
                await run.run()
            finally:
                del self._runs[batch_id]
            await self._trim(self._batches[batch_id].owner)

    async def _create(self, order: b.BatchOrder) -> b.BatchObject:
        def plan() -> Iterable[Change]:
            if order.id in self._batches:
                return
            asked, now = order.batch, int(time.time())
            file = owned(self._registry.files, asked.input_file_id, order.caller, "file")
            if file.view.purpose != "batch":
                raise invalid("input_file_id names the results of a batch, and not an upload.", "input_file_id")
            if sum(each.owner == order.caller and bool(each.input) for each in self._batches.values()) >= MAX_UNDER_WAY:
                raise PoolError(
                    Code.WORKER_BUSY,
                    f"This key has {MAX_UNDER_WAY} batches under way. Wait for some to end.",
                    retry_after_s=60,
                )
            if why := self._files.why_full(order.caller):
                raise PoolError(Code.REQUEST_TOO_LARGE, why)
            view = b.BatchObject(
                id=order.id,
                endpoint=asked.endpoint,
                input_file_id=asked.input_file_id,
                completion_window=asked.completion_window,
                created_at=now,
                expires_at=now + _WINDOW_S,
                metadata=asked.metadata,
            )
            stored = b.StoredBatch(
                view=view, owner=order.caller, input=file.segments, output_expires_after=asked.output_expires_after
            )
            yield self._batches.change(order.id, stored)

        async def create() -> None:
            await self._registry.edit(plan)
            if not self._is_stopped:
                self._tasks.spawn(self._run(order.id))

        await self._leader.tasks.run_shielded(create())
        return owned(self._batches, order.id, order.caller, "batch").view

    async def _get(self, request: b.OwnedId) -> b.BatchObject:
        return self._view(owned(self._batches, request.id, request.caller, "batch"))

    async def _list(self, request: b.OwnedPage) -> b.ObjectPage:
        return page_of(self._batches.values(), request, _PAGE, self._view)

    async def _cancel(self, request: b.OwnedId) -> b.BatchObject:
        def plan() -> Iterable[Change]:
            stored = owned(self._batches, request.id, request.caller, "batch")
            if stored.view.status in ("validating", "in_progress"):
                view = evolve(stored.view, status="cancelling", cancelling_at=int(time.time()))
                yield self._batches.change(request.id, evolve(stored, view=view))
            elif stored.view.status not in ("cancelling", "cancelled"):
                raise invalid(f"The batch is {stored.view.status}, so it cannot be cancelled.")

        await self._registry.edit(plan, essential=True)
        if run := self._runs.get(request.id):
            run.news.set()
        return self._batches[request.id].view

    def _view(self, stored: b.StoredBatch) -> b.BatchObject:
        return run.view() if (run := self._runs.get(stored.view.id)) else stored.view

    async def _trim(self, owner: b.Caller) -> None:
        """A batch that has no file counts against no other limit."""

        def is_bare(stored: b.StoredBatch) -> bool:
            view, files = stored.view, self._registry.files
            return not (
                stored.input or view.id in self._runs or view.output_file_id in files or view.error_file_id in files
            )

        def plan() -> Iterable[Change]:
            ids = sorted(
                (name for name, each in self._batches.items() if each.owner == owner and is_bare(each)), reverse=True
            )
            yield from (self._batches.change(each, None) for each in ids[_MOST_ENDED:])
            failed = [stored for each in ids[:_MOST_ENDED] if (stored := self._batches[each]).view.errors]
            for stored in failed[_WITH_ALL_PROBLEMS:]:
                if (errors := stored.view.errors) and len(errors.data) > 1:
                    view = evolve(stored.view, errors=b.LineProblems(data=errors.data[:1]))
                    yield self._batches.change(view.id, evolve(stored, view=view))

        with suppress(PoolError):
            await self._registry.edit(plan, essential=True)

    async def _delete_expired(self) -> None:
        def is_old(view: b.BatchObject) -> bool:
            ended_at = view.completed_at or view.failed_at or view.cancelled_at or view.expired_at or view.created_at
            return view.status not in b.UNDER_WAY and ended_at + self._config().batch.keep_days * DAY_S <= time.time()

        with suppress(PoolError):
            await self._files.delete_expired()
            if old := [
                each for each, stored in self._batches.items() if is_old(stored.view) and each not in self._runs
            ]:
                await self._registry.edit(lambda: [self._batches.change(each, None) for each in old], essential=True)


async def _refuse_without_folder(_: object) -> None:
    raise invalid("A pool with several managers needs dir under [batch]: a folder that they all share.")
