"""Stores what a model's instances show about its spec, and goes back to the last spec that ran if it cannot start."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import evolve

from poold.domain.events import EventKind
from poold.domain.models.instance import InstanceReport, Status
from poold.domain.models.spec import ModelSpec
from poold.manager.scheduling.placement import Survey
from poold.manager.state.definitions import holders_of
from poold.manager.state.records import API, ModelRecord
from poold.manager.state.registry import Change, Registry
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks


def adapter_problem(old: ModelSpec | None, new: ModelSpec, survey: Survey) -> str | None:
    """Why an adapter that `new` adds or replaces is of no use."""
    changed = [name for name, source in new.loras.items() if not old or old.loras.get(name) != source]
    if changed and old and old.base_hash() == new.base_hash() and survey.problem and not survey.may_pass:
        return survey.problem.replace("; the model starts once it is there", "")
    return next(filter(None, map(survey.facts.bad_adapters.get, changed)), None)


class Outcomes:
    def __init__(self, registry: Registry, events: EventFeed, store_id: str, tasks: Tasks) -> None:
        self._registry = registry
        self._events = events
        self._store_id = store_id
        self._tasks = tasks

    def note(self, record: ModelRecord, instances: Sequence[InstanceReport], replicas: int) -> None:
        present = [each for each in instances if _is_of(each, record)]
        learnt = _with_findings(record, instances)
        if learnt is not record:
            self._amend(record.spec.alias, lambda latest: _with_findings(latest, instances))
        elif record.fallback and not record.stopped:
            own = [each for each in instances if each.owner == self._store_id and not each.leaving]
            failed = [each for each in present if each in own and each.status is Status.ERROR]
            if why := next((each.adapter_error for each in present if each.adapter_error), None):
                self.roll_back(record, why)
            elif failed and len(own) - len(failed) < max(replicas, 1):
                self.roll_back(record, failed[0].error or "Its engine failed.")

    def roll_back(self, record: ModelRecord, why: str) -> None:
        alias, old = record.spec.alias, record.fallback
        assert old
        where = "" if record.sources == (API,) else " Its config file is unchanged."
        message = (
            f"Version {record.version} of {alias} cannot start, so version {old.version} serves again.{where} {why}"
        )
        done = False

        def plan() -> Iterable[Change]:
            nonlocal done
            if (latest := self._registry.models.get(alias)) and latest.version == record.version and latest.fallback:
                done, version = True, evolve(old, spec=self._without_taken_names(old.spec))
                yield self._registry.models.change(alias, latest.rolled_back_to(version, "poold", time.time(), message))

        async def edit() -> None:
            await self._registry.edit(plan, essential=True)
            if done:
                self._events.emit(EventKind.ROLLED_BACK, message, model=alias)

        self._tasks.spawn(edit())

    def _without_taken_names(self, spec: ModelSpec) -> ModelSpec:
        registry = self._registry
        free = {
            name
            for name in spec.names
            if name not in registry.splits and not any(holders_of(registry, name, spec.alias))
        }
        return evolve(
            spec,
            aliases=tuple(name for name in spec.aliases if name in free),
            loras={name: source for name, source in spec.loras.items() if name in free},
        )

    def _amend(self, alias: str, amend: Callable[[ModelRecord], ModelRecord]) -> None:
        table = self._registry.models
        self._registry.edit_later(lambda: [table.change(alias, amend(table[alias]))] if alias in table else [])


def _is_of(instance: InstanceReport, record: ModelRecord) -> bool:
    return (instance.launch_hash, instance.generation) == (record.launch_hash, record.generation)


def _has_run(instance: InstanceReport) -> bool:
    has_served = bool(instance.awake or instance.asleep or instance.start_s or instance.warm_up_path)
    return (
        instance.status is Status.RUNNING and has_served and not (instance.adapters_pending or instance.adapter_error)
    )


def _with_findings(record: ModelRecord, instances: Sequence[InstanceReport]) -> ModelRecord:
    present = [each for each in instances if _is_of(each, record)]
    found = {
        "level2_failed": record.level2_failed
        or any(each.level2_failed and each.launch_hash == record.launch_hash for each in instances),
        "has_run": record.has_run or any(map(_has_run, present)),
        "commit": record.commit
        or next((each.revision for each in present if each.revision and not each.leaving), None),
    }
    changed: dict[str, Any] = {name: value for name, value in found.items() if value != getattr(record, name)}
    if not record.has_run and record.earlier and not (last := record.earlier[-1]).has_run:
        # The change may have come before the news that the version before it runs.
        wanted = last.spec.launch_hash(), last.generation
        if ran := next(
            (each for each in instances if (each.launch_hash, each.generation) == wanted and _has_run(each)), None
        ):
            changed["earlier"] = *record.earlier[:-1], evolve(last, has_run=True, commit=last.commit or ran.revision)
    return evolve(record, **changed) if changed else record
