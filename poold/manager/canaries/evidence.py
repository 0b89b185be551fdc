"""What the routers and the workers have seen of each canary. It ends one that is clearly failing."""

from collections import deque
from collections.abc import Iterable
from copy import deepcopy

from attrs import evolve

from poold.domain.events import EventKind
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.trials import why_given_up
from poold.manager.state.audit import Cause
from poold.manager.state.records import Canary, ModelRecord
from poold.manager.state.registry import Change, Registry
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks
from poold.wire.canaries.admin import AnswerPair
from poold.wire.canaries.reports import CanaryFigures, CanaryReport
from poold.wire.messages import Done

_PAIRS_KEPT = 50


class Evidence:
    def __init__(self, registry: Registry, controller: Controller, events: EventFeed, tasks: Tasks) -> None:
        self._registry = registry
        self._table = registry.canary_figures
        self._controller = controller
        self._events = events
        self._tasks = tasks
        self.pairs: dict[str, deque[AnswerPair]] = {}
        """By model. They hold prompts, so they are never stored, and go when their canary does."""

    def figures(self, alias: str, canary: Canary) -> CanaryFigures:
        stored = self._table.get(alias)
        return stored if stored and stored.round == canary.round else CanaryFigures(alias=alias, round=canary.round)

    async def take(self, report: CanaryReport) -> Done:
        alias = report.figures.alias

        def plan() -> Iterable[Change]:
            if (canary := self._running(alias)) and canary.round == report.figures.round:
                self.pairs.setdefault(alias, deque(maxlen=_PAIRS_KEPT)).extend(report.pairs)
                yield self._table.change(alias, deepcopy(self.figures(alias, canary)).add(report.figures))

        await self._registry.edit(plan, essential=True)
        self.review(alias)
        return Done()

    def review(self, alias: str) -> None:
        """Call it whenever the model or its instances may have changed."""
        if canary := self._running(alias):
            if why := self._why_failing(self._registry.models[alias], canary):
                self._tasks.spawn(self._end(alias, canary, why))
            return
        self.pairs.pop(alias, None)
        if alias in self._table:
            self._registry.edit_later(lambda: [] if self._running(alias) else [self._table.change(alias, None)])

    def _running(self, alias: str) -> Canary | None:
        return record.running_canary if (record := self._registry.models.get(alias)) else None

    def _why_failing(self, record: ModelRecord, canary: Canary) -> str | None:
        assert record.candidate
        alias = record.spec.alias
        figures, instances = self.figures(alias, canary), self._controller.canary_instances(alias)
        if figures.canary.clearly_fails_beside(figures.stable):
            new, old = (f"{each.failed} of {each.requests}" for each in (figures.canary, figures.stable))
            return f"it failed {new} requests, and the stable version {old}."
        # Routers send nothing to such an instance, so no figures would ever show it.
        why = why_given_up(record.candidate, instances) or next(
            (each.error or "Its service keeps failing." for each in instances if each.is_failing), None
        )
        return why and f"it cannot serve. {why}"

    async def _end(self, alias: str, canary: Canary, why: str) -> None:
        ended: list[Change] = []

        def plan() -> list[Change]:
            if self._running(alias) == canary:
                record = evolve(self._registry.models[alias], canary=evolve(canary, ended=why))
                ended.append(self._registry.models.change(alias, record))
            return ended

        with self._registry.audit.caused_by(Cause(verb="abort")):
            await self._registry.edit(plan, essential=True)
        if ended:
            # The files may be mended before the next try.
            self._controller.surveyor.forget_files_of(canary.defined)
            self._events.emit(EventKind.CANARY_FAILED, f"The canary of {alias} has ended, since {why}", model=alias)
