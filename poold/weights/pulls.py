"""The downloads that were asked for ahead of need. One that has failed is listed until it is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from attrs import define, evolve

from poold.domain.errors import PoolError, invalid
from poold.domain.models.spec import Spec
from poold.domain.models.weights import HeldWeights
from poold.util.tasks import Tasks, cancel
from poold.weights.source import Progress

_MOST = 20


@define
class _Pull:
    row: HeldWeights
    task: asyncio.Task[None]


class Pulls:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._pulls: dict[tuple[str, str | None], _Pull] = {}

    @property
    def rows(self) -> list[HeldWeights]:
        return [each.row for each in self._pulls.values()]

    def begin(self, spec: Spec, get: Callable[[Progress], Awaitable[None]]) -> HeldWeights:
        key = spec.source, spec.revision
        if (known := self._pulls.get(key)) and known.row.progress:
            return known.row
        self.forget_failed(spec.source if len(self._pulls) < _MOST else None)
        if len(self._pulls) >= _MOST:
            raise invalid(f"{_MOST} downloads are under way on this host. Wait for one to end.")

        def progress(detail: str) -> None:
            pull.row = evolve(pull.row, progress=detail)

        async def download() -> None:
            try:
                await get(progress)
            except (PoolError, OSError) as error:
                pull.row = evolve(pull.row, progress=None, error=str(error))
            else:
                self._pulls.pop(key, None)

        row = HeldWeights(source=spec.source, revision=spec.revision, progress="waiting")
        pull = self._pulls[key] = _Pull(row, self._tasks.spawn(download()))
        return row

    async def cancel(self, source: str) -> tuple[HeldWeights, ...]:
        """Ends and forgets the pulls of a source, whatever their revision."""
        ended = [self._pulls.pop(key) for key, each in list(self._pulls.items()) if _is_of(each.row, source)]
        await asyncio.gather(*(cancel(each.task) for each in ended))
        return tuple(each.row for each in ended)

    def forget_failed(self, source: str | None) -> None:
        self._pulls = {
            key: each for key, each in self._pulls.items() if each.row.progress or not _is_of(each.row, source)
        }


def with_pulls(held: Iterable[HeldWeights], pulls: Iterable[HeldWeights]) -> tuple[HeldWeights, ...]:
    """A pull shares the row of the files that it has brought. One that has failed leaves whole weights their own."""
    rows = list(held)
    for pull in pulls:
        own = (each for each in rows if _is_of(pull, each.source) and not (each.progress or each.error))
        found = max(own, key=lambda each: each.incomplete, default=None)
        if found and (found.incomplete or pull.progress):
            rows[rows.index(found)] = evolve(found, progress=pull.progress, error=pull.error)
        else:
            rows.append(pull)
    return tuple(rows)


def _is_of(pull: HeldWeights, source: str | None) -> bool:
    """A repository stands for all of its quantisations, and None for every source."""
    return source in (None, pull.source, pull.source.partition(":")[0])
