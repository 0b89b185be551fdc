"""A batch's results on their way to disk. This is what makes each line count once.

Results are appended to this term's own files. One commit to the store then records the new lengths, the counts and the
usage together. A line whose result was not committed is unanswered and uncharged, and the next leader runs it again.
"""

import asyncio
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from attrs import evolve

from poold.batch.files import disk_errors
from poold.batch.folder import BatchFolder
from poold.domain.access import Charge
from poold.manager.state.registry import Change, Registry
from poold.util.threads import in_own_thread
from poold.wire.batches import BatchUsage, RequestCounts, Segment, StoredBatch

# The store writes about this many changes atomically.
_MOST_USAGE_ROWS = 90


class LineResult(NamedTuple):
    line: bytes
    """Empty for a charge alone."""
    is_success: bool
    usage: Charge | None = None
    has_run: bool = True


class Results:
    def __init__(self, batch_id: str, registry: Registry, folder: BatchFolder) -> None:
        self.unsaved: list[LineResult] = []
        self.unsaved_bytes = 0
        self._id = batch_id
        self._registry = registry
        self._folder = folder
        self._name = f"{batch_id}.{secrets.token_hex(4)}"
        self._saving = asyncio.Lock()

    def add(self, result: LineResult) -> None:
        self.unsaved.append(result)
        self.unsaved_bytes += len(result.line)

    async def save(self) -> None:
        """Raises `PoolError`, and may then be called again. After a cancellation it may not."""
        async with self._saving:
            left = len(self.unsaved)
            while left > 0:
                group, rows = self._next_group()
                await self._save(group, rows)
                del self.unsaved[: len(group)]
                self.unsaved_bytes -= sum(len(each.line) for each in group)
                left -= len(group)

    def _next_group(self) -> tuple[list[LineResult], list[Charge]]:
        rows: dict[object, Charge] = {}
        for place, row in enumerate(each.usage for each in self.unsaved):
            if len(rows) == _MOST_USAGE_ROWS:
                return self.unsaved[:place], list(rows.values())
            if row:
                before = rows.get(key := (row.day, row.model, row.team))
                rows[key] = before.plus(row) if before else row
        return list(self.unsaved), list(rows.values())

    async def _save(self, group: list[LineResult], rows: list[Charge]) -> None:
        batches = self._registry.batches
        good, bad = (
            [each.line for each in group if each.line and each.is_success is wanted] for wanted in (True, False)
        )
        with disk_errors(self._folder):
            output = await in_own_thread(self._append, batches[self._id].output, f"{self._name}.output", good)
            errors = await in_own_thread(self._append, batches[self._id].errors, f"{self._name}.errors", bad)

        def plan() -> Iterable[Change]:
            counted = _counted(batches[self._id], len(good), len(bad), sum(not each.has_run for each in group), rows)
            yield batches.change(self._id, evolve(counted, output=output, errors=errors))

        await self._registry.edit_with_usage(plan, rows)

    def _append(self, segments: tuple[Segment, ...], name: str, lines: list[bytes]) -> tuple[Segment, ...]:
        if not lines:
            return segments
        data, size = b"".join(lines), next((each.size for each in segments if each.name == name), 0)
        self._folder.write(name, size, data, durable=True)
        return *(each for each in segments if each.name != name), Segment(name, size + len(data))


def _counted(batch: StoredBatch, completed: int, failed: int, not_run: int, rows: list[Charge]) -> StoredBatch:
    counts, usage = batch.view.request_counts, batch.view.usage
    prompt = usage.input_tokens + sum(row.prompt_tokens for row in rows)
    completion = usage.output_tokens + sum(row.completion_tokens for row in rows)
    view = evolve(
        batch.view,
        request_counts=RequestCounts(
            total=counts.total, completed=counts.completed + completed, failed=counts.failed + failed
        ),
        lines_not_run=batch.view.lines_not_run + not_run,
        usage=BatchUsage(input_tokens=prompt, output_tokens=completion, total_tokens=prompt + completion),
    )
    return evolve(batch, view=view)
