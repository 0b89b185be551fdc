"""One batch, from its validation to its end. Each step goes on from what the store holds, in any term."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from attrs import evolve, frozen

from poold.batch.feeder import Feeder
from poold.batch.files import Files, disk_errors
from poold.batch.folder import new_id
from poold.batch.lines import (
    ByteRange,
    LineIndex,
    id_of_line,
    id_of_result,
    index_lines,
    numbered_lines,
    parse_line,
    result_line,
)
from poold.batch.neighbours import BatchEvents, ReadingTurns
from poold.batch.results import LineResult, Results
from poold.config.schema import BatchConfig
from poold.domain.access import KeySpec, KeyView, is_reserved
from poold.domain.errors import PoolError, invalid
from poold.domain.events import EventKind
from poold.domain.splits import Split
from poold.manager.state.registry import Change, Registry
from poold.router.admission.body import JsonBody
from poold.router.dispatch.request import BATCH_CLIENT, Background, Outcome, Request
from poold.router.stages.authorize import authorize
from poold.router.stages.resolve import resolve
from poold.router.table import RouteFollower, RouteTable
from poold.util.tasks import restart_on_error, set_within
from poold.util.threads import in_own_thread
from poold.util.units import MIB, plural
from poold.wire import batches as b

_SAVE_EVERY_S = 0.5
_RETRY_S = 1
_MOST_UNSAVED_BYTES = 16 * MIB
_PACE_OVER_S = 60
_UNRUN_AT_A_TIME = 5000


@frozen(kw_only=True)
class RunContext:
    config: Callable[[], BatchConfig]
    registry: Registry
    files: Files
    routes: RouteFollower
    feeder: Feeder
    events: BatchEvents
    turns: ReadingTurns
    lines: Counter[str]
    """The lines that have got a result, by whether they "completed" or "failed"."""


class BatchRun:
    """It is the `LineSource` of its lines."""

    def __init__(self, batch_id: str, context: RunContext) -> None:
        self._id = batch_id
        self._context = context
        self._folder = context.files.folder
        self._results = Results(batch_id, context.registry, self._folder)
        self._endpoint = b.BATCH_ENDPOINTS[self._stored.view.endpoint]
        owner = self._stored.owner
        self.key: KeySpec = KeyView(name=owner.key, id=owner.since or owner.key)
        self.news = asyncio.Event()
        """Set when the batch may be able to take its next step."""
        self._trouble: str | None = None
        self._models: list[str] = []
        self._unanswered = 0
        self._pace: deque[tuple[float, int]] = deque()
        self._keys_seen: object = None
        self._is_revoked = False
        self._held_until, self._held_for = 0.0, ""

    @property
    def is_held(self) -> bool:
        is_behind = self._trouble is not None or self._results.unsaved_bytes > _MOST_UNSAVED_BYTES
        return is_behind or time.monotonic() < self._held_until

    def hold(self, seconds: float, reason: str) -> None:
        self._held_until, self._held_for = time.monotonic() + seconds, reason

    @property
    def _stored(self) -> b.StoredBatch:
        return self._context.registry.batches[self._id]

    def view(self) -> b.BatchObject:
        view, feeder = self._stored.view, self._context.feeder
        if view.status != "in_progress" or self._trouble:
            return evolve(view, waiting_for=self._trouble)
        if not feeder.is_running(self):
            why = self._held_for if time.monotonic() < self._held_until else feeder.why_waiting(self._models)
            return evolve(view, waiting_for=why or None)
        since, before = self._pace[0] if self._pace else (0, self._unanswered)
        answered = before - self._unanswered
        return evolve(
            view, seconds_left=round(self._unanswered * (time.monotonic() - since) / answered) if answered else None
        )

    async def request_for(self, span: ByteRange, background: Background) -> Request | None:
        with disk_errors(self._folder):
            data = await asyncio.to_thread(self._folder.read, self._stored.input, *span)
        identifier = new_id("req_")
        try:
            line = parse_line(data)
            body = await JsonBody.read(bytes(line.body), self._endpoint)
        except (PoolError, RecursionError) as failure:
            error = failure if isinstance(failure, PoolError) else invalid("The line is nested too deeply.")
            self._answer(await asyncio.to_thread(id_of_line, data), identifier, Outcome(error=error))
            return None
        return Request(
            id=identifier,
            endpoint=self._endpoint,
            key=self.key,
            client=BATCH_CLIENT,
            began=asyncio.get_running_loop().time(),
            body=body,
            headers=b"Content-Type: application/json\r\nX-Request-Id: %b\r\n" % identifier.encode(),
            session=line.custom_id,
            background=background,
        )

    def finish(self, request: Request, outcome: Outcome) -> None:
        self._answer(request.session or "", request.id, outcome)

    def charge(self, outcome: Outcome) -> None:
        self._results.add(LineResult(b"", False, outcome.charge))

    async def save(self) -> None:
        await self._results.save()

    def _answer(self, custom_id: str, request_id: str, outcome: Outcome) -> None:
        answer, error, is_success = outcome.answer, outcome.error, outcome.status < 300
        body = msgspec.json.encode({"error": error.as_json()["error"]}) if error else (answer and answer.body) or b""
        why = (error.code.value, error.message) if error else None
        line = result_line(custom_id, (outcome.status, request_id, body), why)
        self._results.add(LineResult(line, is_success, outcome.charge))
        self._context.lines["completed" if is_success else "failed"] += 1
        self._unanswered -= 1
        if not self._unanswered or self._results.unsaved_bytes > _MOST_UNSAVED_BYTES / 4:
            self.news.set()

    @restart_on_error
    async def run(self) -> None:
        steps = {"validating": self._work, "in_progress": self._work, "finalizing": self._end, "cancelling": self._end}
        while step := steps.get(self._stored.view.status):
            try:
                await self._results.save()
                await step()
                self._trouble = None
            except PoolError as error:
                self._trouble = error.message
                await asyncio.sleep(_RETRY_S)

    async def _work(self) -> None:
        self._follow_key()
        async with self._context.turns.of(self._stored.owner):
            if self._stored.view.status == "cancelling":
                return
            await (routes := self._context.routes).sync()
            routes.table.check_known()
            with disk_errors(self._folder):
                index = await in_own_thread(self._index, self._stored, table := routes.table.snapshot())
        if self._stored.view.in_progress_at is None and not await self._begin(index):
            return
        self._models = list(index.spans)
        self._unanswered = sum(len(spans) for spans in index.spans.values()) // 2
        self._trouble = self._context.files.why_full(self._stored.owner)
        feeder, splits = self._context.feeder, self._splits_for(index.names, table)
        try:
            feeder.add(self, index.spans)
            while self._unanswered and self._stored.view.status == "in_progress" and not self._has_expired:
                await set_within(self.news, _SAVE_EVERY_S)
                self.news.clear()
                await self._keep_up()
                if splits and splits != self._splits_for(splits, routes.table):
                    if not feeder.is_paying_for(self):
                        # The next step shares the lines out anew.
                        return
                    self.hold(2 * _SAVE_EVERY_S, "The models of its split have changed.")
        finally:
            await feeder.remove(self)
        await self._move("in_progress", "finalizing")

    def _splits_for(self, names: Iterable[str], table: RouteTable) -> dict[str, Split]:
        """For the names that lead to a split: its targets that can serve."""
        found = {}
        for name in names:
            with suppress(PoolError):
                if split := resolve(table, self.key, name, None)[2]:
                    found[name] = split
        return found

    def _index(self, stored: b.StoredBatch, table: RouteTable) -> LineIndex:
        """Only the first look at the file can fail the batch. Later, a line whose model is gone fails by itself."""
        is_new = stored.view.in_progress_at is None

        def model_for(name: str, custom_id: str) -> str:
            try:
                authorize(table, self.key, name)
                return resolve(table, self.key, name, custom_id)[0]
            except PoolError:
                if is_new:
                    raise
                return name

        with self._folder.open(stored.input[0]) as file:
            limit = self._context.config().max_lines if is_new else None
            return index_lines(file, stored.view.endpoint, limit, model_for, self._answered(stored))

    async def _begin(self, index: LineIndex) -> bool:
        if index.problems:
            await self._move("validating", "failed", errors=b.LineProblems(data=tuple(index.problems)))
            return False
        model = next(iter(index.names)) if len(index.names) == 1 else None
        counts = b.RequestCounts(total=index.total)
        if await self._move("validating", "in_progress", request_counts=counts, model=model):
            self._emit(EventKind.BATCH_STARTED, f"has begun, with {plural(index.total, 'line')}")
        return True

    async def _keep_up(self) -> None:
        now = time.monotonic()
        self._pace.append((now, self._unanswered))
        while self._pace[0][0] < now - _PACE_OVER_S:
            self._pace.popleft()
        try:
            has_grown = bool(self._results.unsaved or self._trouble)
            await self._results.save()
            self._trouble = self._context.files.why_full(self._stored.owner) if has_grown else None
            if not self._follow_key():
                await self._move("in_progress", "cancelling")
        except PoolError as error:
            self._trouble = error.message

    def _follow_key(self) -> bool:
        """Take the key's present settings. Return False if it has been revoked, or has expired."""
        owner, policy = self._stored.owner, self._context.routes.table.policy
        if not is_reserved(owner.key) and policy is not self._keys_seen:
            registry = self._context.registry
            keys = (*registry.keys.values(), *(person.key for person in registry.people.values()))
            named = (key for key in keys if key.id in (owner.since, owner.key))
            found = next((key for key in named if b.Caller.of(key) == owner), None)
            self._keys_seen, self.key, self._is_revoked = policy, found or self.key, found is None
        return not self._is_revoked and not policy.why_stopped(self.key)

    async def _end(self) -> None:
        """The lines that have not run go to the error file, so that every `custom_id` is accounted for."""
        view = self._stored.view
        counts = view.request_counts
        is_whole = counts.completed + counts.failed == counts.total
        # The status is fixed before the first such line is written, so the next leader ends the batch in the same way.
        if view.status == "cancelling":
            status = "cancelled"
        else:
            status = "completed" if is_whole and not view.expired_at else "expired"
        if status == "expired" and not view.expired_at:
            await self._move(view.status, view.status, expired_at=int(time.time()))
        if not is_whole:
            why = "was cancelled" if status == "cancelled" else "expired"
            unrun = self._unrun(self._stored, (f"batch_{status}", f"The batch {why} before this line had run."))
            async with self._context.turns.of(self._stored.owner):
                with disk_errors(self._folder):
                    while lines := await in_own_thread(lambda: list(islice(unrun, _UNRUN_AT_A_TIME))):
                        for line in lines:
                            self._results.add(LineResult(line, is_success=False, has_run=False))
                        await self._results.save()
        await self._move(view.status, status)

    def _unrun(self, stored: b.StoredBatch, error: tuple[str, str]) -> Iterator[bytes]:
        answered = self._answered(stored)
        with self._folder.open(stored.input[0]) as file:
            for _, _, data in numbered_lines(file):
                if (custom_id := id_of_line(data)) not in answered:
                    yield result_line(custom_id, None, error)

    def _answered(self, stored: b.StoredBatch) -> set[str]:
        return set(map(id_of_result, self._folder.lines((*stored.output, *stored.errors))))

    @property
    def _has_expired(self) -> bool:
        return time.time() >= self._stored.view.expires_at

    async def _move(self, old: str, new: str, **fields: Any) -> bool:
        """Return False if the status is no longer `old`, as after a cancellation."""
        registry, before = self._context.registry, self._stored
        fields = fields if new == old else {"status": new, f"{new}_at": int(time.time())} | fields

        def plan() -> Iterable[Change]:
            if (stored := self._stored).view.status == old:
                stored = evolve(stored, view=evolve(stored.view, **fields))
                yield from [registry.batches.change(self._id, stored)] if new in b.UNDER_WAY else self._ended(stored)

        await registry.edit(plan, essential=True)
        view = self._stored.view
        if view.status == new and new not in b.UNDER_WAY:
            problem = view.errors and view.errors.data[0]
            figures = f"{plural(view.request_counts.completed, 'line')} answered and {view.lines_failed:,} failed"
            figures += f", and {view.lines_not_run:,} not run" if view.lines_not_run else ""
            self._emit(
                EventKind.BATCH_ENDED, f"has failed: {problem.message}" if problem else f"is {new}, with {figures}"
            )
            await self._context.files.remove_unused(before.input)
        return view.status == new

    def _ended(self, stored: b.StoredBatch) -> Iterator[Change]:
        registry, ids = self._context.registry, dict[str, Any]()
        for kind, segments in (("output", stored.output), ("error", stored.errors)):
            if segments:
                ids[f"{kind}_file_id"] = file_id = new_id("file-")
                about = file_id, f"{self._id}_{kind}.jsonl", "batch_output", stored.owner
                yield registry.files.change(
                    file_id, self._context.files.new_file(*about, segments, stored.output_expires_after)
                )
        yield registry.batches.change(
            self._id, evolve(stored, view=evolve(stored.view, **ids), input=(), output=(), errors=())
        )

    def _emit(self, kind: EventKind, what: str) -> None:
        self._context.events.emit(kind, self._stored, what)
