"""Has workers read models' files, which the manager's own host may not have."""

import asyncio
import time
from collections.abc import Callable

from attrs import frozen

from poold.domain import operations as ops
from poold.domain.errors import PoolError
from poold.domain.operations import Peer
from poold.domain.sizing import ModelFacts
from poold.domain.spec import ModelSpec
from poold.domain.tasks import Tasks
from poold.manager.fleet import Fleet
from poold.manager.placement import Survey

_GOOD_FOR_S = 600
_FAILURE_GOOD_FOR_S = 10
_AT_ONCE = 8


@frozen
class _Finding:
    survey: Survey
    good_until: float


def _key_of(spec: ModelSpec) -> str:
    """Only the workers that a spec allows are asked whether they have its path."""
    allowed = (spec.worker_id, sorted(spec.labels.items())) if spec.model_path else ()
    return f"{spec.launch_hash()} {allowed}"


class Surveyor:
    """A survey that fails finds nothing. The model is placed all the same, and its worker says what is wrong."""

    def __init__(self, fleet: Fleet, worker: Callable[[str], Peer], tasks: Tasks, done: Callable[[str], None]) -> None:
        self._fleet = fleet
        self._worker = worker
        self._tasks = tasks
        self._done = done
        self._findings: dict[str, _Finding] = {}
        self._running: dict[str, asyncio.Task[Survey]] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def known(self, spec: ModelSpec) -> Survey | None:
        """If this is None, a survey is under way, and `done` will be called."""
        if spec.fake and not spec.model_path:
            return Survey()
        key = _key_of(spec)
        finding = self._findings.get(key)
        if finding and finding.good_until > time.monotonic():
            return finding.survey
        if key not in self._running:
            self._running[key] = self._tasks.spawn(self._survey(key, spec))
        return None

    async def within(self, spec: ModelSpec, timeout_s: float) -> Survey:
        if survey := self.known(spec):
            return survey
        done, _ = await asyncio.wait([self._running[_key_of(spec)]], timeout=timeout_s)
        return done.pop().result() if done else Survey()

    def forget(self) -> None:
        """A worker has joined, and may have files that the others lack."""
        self._findings = {
            key: each
            for key, each in self._findings.items()
            if each.survey.facts.weights_bytes and not each.survey.holders
        }

    async def _survey(self, key: str, spec: ModelSpec) -> Survey:
        sites = [site for site in self._fleet.sites.values() if not site.closed and not site.mismatch(spec)]
        if not spec.model_path:
            # Any one worker can ask the Hub, and one that has the files need not.
            sites = sorted(sites, key=lambda site: spec.model_name not in site.report.cached_models)[:1]
        try:
            answers = await asyncio.gather(*(self._ask(site.id, spec) for site in sites))
        finally:
            del self._running[key]
        found = {site.id: facts for site, facts in zip(sites, answers, strict=True) if facts is not None}
        survey = Survey(next(iter(found.values()), ModelFacts()), frozenset(found if spec.model_path else ()))
        now = time.monotonic()
        self._findings = {key: each for key, each in self._findings.items() if each.good_until > now}
        complete = found and len(found) == len(sites)
        self._findings[key] = _Finding(survey, now + (_GOOD_FOR_S if complete else _FAILURE_GOOD_FOR_S))
        self._done(spec.alias)
        return survey

    async def _ask(self, worker_id: str, spec: ModelSpec) -> ModelFacts | None:
        async with self._turns:
            try:
                return await self._worker(worker_id).call(ops.INSPECT_MODEL, spec)
            except PoolError:
                return None
