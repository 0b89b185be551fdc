"""The weights on this host's disks: what is there, and the limit on their size."""

import asyncio
import json
import logging
import math
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from attrs import define, evolve, frozen

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import Spec
from poold.domain.models.weights import HeldWeights, WeightsReferences, WeightsRemoval
from poold.util.tasks import Tasks
from poold.util.threads import in_own_thread
from poold.util.units import GIB, gib
from poold.util.warn_once import WarnOnce
from poold.weights.files import newest_commit, started_job
from poold.weights.layout import repository_folder
from poold.weights.marks import Marks
from poold.weights.pulls import Pulls, with_pulls
from poold.weights.references import references_in
from poold.weights.source import ModelSource, Unobtainable, hub_cache

log = logging.getLogger(__name__)

_JOB_TIMEOUT_S = 300
_RENEW_MARKS_S = 3600
_TRIM_AGAIN_S = 60


class WeightsUser(NamedTuple):
    source: ModelSource
    commit: str | None
    weights_bytes: int | None
    last_used: float


class Downloader(Protocol):
    """The engine of a model."""

    def files(self, spec: Spec) -> ModelSource: ...

    async def inspect(self, spec: Spec) -> ModelFacts: ...


class _StateFiles(Protocol):
    async def read_or_set_aside(self, path: Path, cls: type["_Caches"]) -> "_Caches | None": ...

    async def write(self, path: Path, value: object) -> None: ...


@frozen
class _Caches:
    folders: tuple[str, ...] = ()


@frozen
class _Scan:
    held: tuple[HeldWeights, ...]
    removed: tuple[HeldWeights, ...]
    own_bytes: int
    needed_bytes: int


@define(kw_only=True, slots=False)
class WeightsStore:
    _node: str
    _file: Path
    _limit_gib: Callable[[], float | None]
    _engine_for: Callable[[Spec], Downloader]
    _environ: Mapping[str, str]
    _files: _StateFiles
    _emit: Callable[[EventKind, str], object]
    _users: Callable[[], Iterable[WeightsUser]]
    _references: Callable[[], Awaitable[WeightsReferences]]
    """Asks the manager. Nothing is removed without its answer."""
    _tasks: Tasks

    def __attrs_post_init__(self) -> None:
        self._caches: tuple[str, ...] = ()
        """Those that models have chosen in place of the host's."""
        self._lock = asyncio.Lock()
        """Held while weights may be removed, so that no download begins beside that."""
        self._coming: dict[object, tuple[Spec, int]] = {}
        """The downloads under way, each with its size."""
        self.pulls = Pulls(self._tasks)
        self._marked: dict[tuple[Path, str], float] = {}
        self._marked_at = float("-inf")
        self._trimmed_for: object = None
        self._trim_again_at = math.inf
        self._trouble = WarnOnce(log, "The weights are kept within weights_limit_gib again.")

    async def open(self) -> None:
        self._caches = (await self._files.read_or_set_aside(self._file, _Caches) or _Caches()).folders

    def caches(self) -> list[Path]:
        return [hub_cache(self._environ), *map(Path, self._caches)]

    async def held(self) -> tuple[HeldWeights, ...]:
        folders: dict[str, HeldWeights] = {}
        for source, _, size, last_used in self._users():
            if (path := source.spec.model_path) and size:
                row = folders.get(path) or HeldWeights(source=path, bytes=size, in_use=True)
                models = tuple(sorted({*row.models, source.spec.alias}))
                folders[path] = evolve(row, models=models, last_used=max(row.last_used or 0, last_used))
        # A pull that ends during the scan must not go missing from both.
        pulls = self.pulls.rows
        await self._mark()
        return with_pulls([*(await self._scan()).held, *folders.values()], pulls)

    async def newest_commit(self, spec: Spec) -> str | None:
        return await newest_commit(self._engine_for(spec).files(spec), self._environ)

    async def remove(self, removal: WeightsRemoval) -> tuple[HeldWeights, ...]:
        self.pulls.forget_failed(removal.source)
        async with self._lock:
            return (await self._scan(removal=removal, why="on request")).removed

    @asynccontextmanager
    async def room_for(self, spec: Spec, size: int | None = None) -> AsyncIterator[None]:
        """Make room under the limit, or refuse. By default, `size` is what the model still has to download."""
        if not (source := self._engine_for(spec).files(spec)).is_from_hub:
            yield
            return
        await self._note_cache(source)
        limit, token = self._limit, object()
        if size is None:
            size = 0 if limit is None else (await self._engine_for(spec).inspect(spec)).missing_bytes
        try:
            async with self._lock:
                self._coming[token] = spec, size
                if size and limit is not None:
                    await self._make_room(spec, size, limit)
            yield
        finally:
            self._coming.pop(token, None)
            self._trimmed_for, self._marked_at = None, float("-inf")

    async def room_for_spares(self, cache: Path) -> int:
        """The bytes that may be copied there unasked. Under a limit, they would push other models' weights out."""
        return await in_own_thread(_free_beyond_a_fifth, cache) if self._limit is None else 0

    async def keep_up(self) -> None:
        """Note what is needed, and hold the limit."""
        await self._mark()
        inputs = self._limit, self._needs()
        if self._limit is not None and (inputs != self._trimmed_for or time.monotonic() > self._trim_again_at):
            # What stands in the way may be a model that has no instance here, or the manager's absence.
            self._trimmed_for, self._trim_again_at = inputs, time.monotonic() + _TRIM_AGAIN_S
            try:
                async with self._lock:
                    scan = await self._scan(down_to=self._limit, why="to keep within weights_limit_gib")
            except PoolError as error:
                self._trouble.warn(error.message)
                return
            if scan.own_bytes > self._limit:
                self._trouble.warn(f"Models need {gib(scan.own_bytes)} of weights, which is over weights_limit_gib.")
            else:
                self._trim_again_at = math.inf
                self._trouble.clear()

    @property
    def _limit(self) -> int | None:
        limit = self._limit_gib()
        return None if limit is None else int(limit * GIB)

    async def _make_room(self, spec: Spec, size: int, limit: int) -> None:
        await self._mark()
        coming = sum({each.source: size for each, size in self._coming.values()}.values())
        scan = await self._scan(down_to=limit - coming, for_download=True, why=f"to make room for {spec.source}")
        if scan.own_bytes + coming > limit:
            raise Unobtainable(
                f"{spec.source!r} is not downloaded: it needs {gib(size)}, weights_limit_gib allows {gib(limit)}, and "
                f"other models need {gib(scan.needed_bytes + coming - size)} of that. Raise it, or remove a model.",
                Retry.NEVER,
                Code.RESOURCE_INSUFFICIENT,
            )

    def _needs(self) -> dict[str, list[str]]:
        """The models, by what they need: a path, a Hub id, or one commit of that."""
        needs: dict[str, list[str]] = {}
        for source, commit, _, _ in self._users():
            for name in (*source.at(commit), *references_in(source.spec)):
                needs.setdefault(name, []).append(source.spec.alias)
        for spec, _ in self._coming.values():
            needs.setdefault(spec.hub_id or "", []).append(spec.alias)
        return needs

    async def _scan(
        self,
        *,
        removal: WeightsRemoval | None = None,
        down_to: int | None = None,
        for_download: bool = False,
        why: str = "",
    ) -> _Scan:
        environ, node, named, unanswered = self._environ, self._node, WeightsReferences(), None
        try:
            named = await self._references()
        except PoolError as error:
            unanswered = EngineFailure(f"No weights are removed from {node} while no manager answers. {error.message}")
        # An offline host cannot download anything again.
        is_offline = environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")
        fixed = named.fetched | named.fixed if is_offline and down_to is not None else named.fixed
        job = {
            "caches": list(map(str, self.caches())),
            "node": node,
            "needs": fixed | {name: (*models, *fixed.get(name, ())) for name, models in self._needs().items()},
            "last": list(named.fetched),
            "removal": None if unanswered else removal and codec.write(removal),
            "down_to": None if unanswered else down_to,
            "for_download": for_download,
        }
        last = f"no answer in {_JOB_TIMEOUT_S} s".encode()
        with suppress(TimeoutError):
            async with asyncio.timeout(_JOB_TIMEOUT_S), started_job("cache", job, environ) as output:
                last = (await output.read()).strip().rpartition(b"\n")[2]
        if not last.startswith(b'{"'):
            raise EngineFailure(f"The Hugging Face cache of {node} cannot be used: {last.decode(errors='replace')}")
        scan = codec.read(json.loads(last), _Scan)
        if unanswered and (removal or (down_to is not None and scan.own_bytes > down_to)):
            raise unanswered
        for each in scan.removed:
            message = f"removed the weights of {each.source} ({gib(each.bytes)}) from {node} {why}"
            self._emit(EventKind.WEIGHTS_REMOVED, message)
        return scan

    async def _note_cache(self, source: ModelSource) -> None:
        if (folder := source.cache(self._environ)) not in self.caches():
            self._caches = *self._caches, str(folder)
            with suppress(OSError):
                await self._files.write(self._file, _Caches(self._caches))

    async def _mark(self) -> None:
        used: dict[tuple[Path, str], float] = {}
        for source, commit, _, last_used in self._users():
            if commit and (repository := source.spec.hub_id):
                key = repository_folder(source.cache(self._environ), repository), commit
                used[key] = max(used.get(key, 0), last_used)
        before, node = self._marked, self._node
        renew = time.monotonic() - self._marked_at > _RENEW_MARKS_S
        changed = [key for key in before | used if renew or before.get(key) != used.get(key)]
        self._marked, self._marked_at = used, time.monotonic() if renew else self._marked_at

        def write() -> None:
            for key in changed:
                Marks(*key).set_needed(node, key in used)
                Marks(*key).note_use(used.get(key, 0))

        if changed:
            await in_own_thread(write)


def _free_beyond_a_fifth(cache: Path) -> int:
    for folder in (cache, *cache.parents):
        with suppress(OSError):
            disk = shutil.disk_usage(folder)
            return max(disk.free - disk.total // 5, 0)
    return 0
