"""Has workers read models' files, which the manager's own host may not have."""

import asyncio
import math
import time
from collections.abc import Callable

from attrs import evolve, frozen

from poold.domain.errors import Code, PoolError
from poold.domain.models.facts import ModelFacts
from poold.manager.cluster.fleet import Fleet
from poold.manager.scheduling.placement import Site, Survey
from poold.models.spec import ModelSpec
from poold.util.tasks import Tasks
from poold.wire import operations as ops
from poold.wire.operations import Peer

_GOOD_FOR_S = 600
_FAILURE_GOOD_FOR_S = 10
_AT_ONCE = 8


@frozen
class _CachedSurvey:
    alias: str
    survey: Survey
    good_until: float


def _key_of(spec: ModelSpec) -> str:
    """Only the workers that a spec allows are asked whether they have its path."""
    allowed = (spec.worker_id, sorted(spec.labels.items())) if spec.model_path else ()
    return f"{spec.launch_hash()} {allowed}"


def _has_files(spec: ModelSpec) -> bool:
    return spec.files.exists or bool(spec.loras)


class Surveyor:
    """A failed survey has no facts. The model is still placed, and its worker then reports the error."""

    def __init__(self, fleet: Fleet, worker: Callable[[str], Peer], tasks: Tasks, done: Callable[[str], None]) -> None:
        self._fleet = fleet
        self._worker = worker
        self._tasks = tasks
        self._done = done
        self._cache: dict[str, _CachedSurvey] = {}
        self._running: dict[str, asyncio.Task[Survey]] = {}
        self._semaphore = asyncio.Semaphore(_AT_ONCE)

    def known(self, spec: ModelSpec) -> Survey | None:
        """If this is None, a survey is under way, and `done` will be called."""
        if not _has_files(spec):
            return Survey()
        key = _key_of(spec)
        cached = self._cache.get(key)
        if cached and cached.good_until > time.monotonic():
            return cached.survey
        if key not in self._running:
            self._running[key] = self._tasks.spawn(self._survey(key, spec))
        return None

    def good_until(self, spec: ModelSpec) -> float:
        """When the model's files are due to be read again."""
        cached = self._cache.get(_key_of(spec)) if _has_files(spec) else None
        return cached.good_until if cached else math.inf

    def last(self, spec: ModelSpec) -> Survey:
        """What was found last, however long ago."""
        cached = self._cache.get(_key_of(spec)) if _has_files(spec) else None
        return cached.survey if cached else Survey()

    async def within(self, spec: ModelSpec, timeout_s: float, *, fresh: bool = False) -> Survey:
        """A `fresh` survey has the latest files and measurements."""
        if fresh and _has_files(spec) and (key := _key_of(spec)) not in self._running:
            self._running[key] = self._tasks.spawn(self._survey(key, spec))
            await asyncio.wait([self._running[key]], timeout=timeout_s)
            return self.last(spec)
        if survey := self.known(spec):
            return survey
        done, _ = await asyncio.wait([self._running[_key_of(spec)]], timeout=timeout_s)
        return done.pop().result() if done else Survey()

    async def newest_commit(self, spec: ModelSpec) -> str | None:
        """None if no worker can ask the Hub, as when it is offline."""
        sites = self._sites_for(spec)
        return (await self._worker(sites[0].id).call(ops.NEWEST_COMMIT, spec)).commit if sites else None

    def forget_files_of(self, spec: ModelSpec) -> None:
        self._cache.pop(_key_of(spec), None)

    def forget(self) -> None:
        """A worker has joined, and may have files that the others lack."""
        for each in self._cache.values():
            if not each.survey.facts.weights_bytes:
                self._done(each.alias)
        self._cache = {
            key: each
            for key, each in self._cache.items()
            if each.survey.facts.weights_bytes and not each.survey.holders
        }

    def _sites_for(self, spec: ModelSpec) -> list[Site]:
        sites = [site for site in self._fleet.sites.values() if not site.closed and not site.mismatch(spec)]
        if spec.model_path:
            return sites
        # Those that have a Hub model cached may have measured it. Of the others, one is enough.
        return [site for site in sites if spec.hub_id in site.report.cached_models][:_AT_ONCE] or sites[:1]

    async def _survey(self, key: str, spec: ModelSpec) -> Survey:
        sites = self._sites_for(spec)
        try:
            answers = await asyncio.gather(*(self._ask(site.id, spec) for site in sites))
        finally:
            del self._running[key]
        found = {site.id: facts for site, facts in zip(sites, answers, strict=True) if isinstance(facts, ModelFacts)}
        survey = _merged(spec, found) if found else _failed([each for each in answers if isinstance(each, PoolError)])
        now = time.monotonic()
        self._cache = {key: each for key, each in self._cache.items() if each.good_until > now}
        complete = found and len(found) == len(sites)
        self._cache[key] = _CachedSurvey(spec.alias, survey, now + (_GOOD_FOR_S if complete else _FAILURE_GOOD_FOR_S))
        self._done(spec.alias)
        return survey

    async def _ask(self, worker_id: str, spec: ModelSpec) -> ModelFacts | PoolError:
        async with self._semaphore:
            try:
                return await self._worker(worker_id).call(ops.INSPECT_MODEL, spec)
            except PoolError as error:
                return error


def _merged(spec: ModelSpec, found: dict[str, ModelFacts]) -> Survey:
    measured = {each.setting: each for facts in found.values() for each in facts.measured}
    facts = evolve(next(iter(found.values())), measured=tuple(measured.values()))
    return Survey(facts, frozenset(found if spec.model_path else ()))


def _failed(errors: list[PoolError]) -> Survey:
    unsure = [each for each in errors if each.code is not Code.MODEL_NOT_FOUND]
    return Survey(problem=(unsure or errors)[0].message, may_pass=bool(unsure)) if errors else Survey()
