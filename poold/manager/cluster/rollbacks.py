"""Stores and announces the rollbacks that the reconciler calls for."""

import time
from collections.abc import Iterable

from attrs import evolve

from poold.domain.events import EventKind
from poold.manager.cluster.surveyor import Surveyor
from poold.manager.scheduling.trials import without_failed_edit
from poold.manager.state.audit import Cause
from poold.manager.state.definitions import holder_of
from poold.manager.state.records import API, ModelRecord
from poold.manager.state.registry import Change, Registry
from poold.models.spec import ModelSpec
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks


class Rollbacks:
    def __init__(self, registry: Registry, surveyor: Surveyor, events: EventFeed, tasks: Tasks) -> None:
        self._registry = registry
        self._surveyor = surveyor
        self._events = events
        self._tasks = tasks

    def begin(self, failed: ModelRecord, why: str) -> None:
        self._tasks.spawn(self._roll_back(failed, why))

    async def _roll_back(self, failed: ModelRecord, why: str) -> None:
        alias, version, message = failed.spec.alias, failed.version, ""

        def plan() -> Iterable[Change]:
            nonlocal message
            record = self._registry.models.get(alias)
            # After another edit, the reconciler judges anew.
            if record and record.version == version and (good := record.fallback):
                spec = without_failed_edit(record)
                message = f"Version {version} of {alias} cannot start, so version {good.version} serves again"
                if kept := spec.differences_from(good.spec):
                    message += f", with the later changes of {', '.join(kept)}"
                message += f". {why}" if record.sources == (API,) else f". Its config file is unchanged. {why}"
                restored = evolve(good, spec=self._without_taken_names(spec))
                yield self._registry.models.change(
                    alias, record.rolled_back_to(restored, "poold", time.time(), message)
                )

        with self._registry.audit.caused_by(Cause(verb="rollback")):
            await self._registry.edit(plan, essential=True)
        if message:
            # The files may be mended before the next try.
            self._surveyor.forget_files_of(failed.spec)
            self._events.emit(EventKind.ROLLED_BACK, message, model=alias)

    def _without_taken_names(self, spec: ModelSpec) -> ModelSpec:
        free = {name for name in spec.names if not holder_of(self._registry, name, but=spec)}
        return evolve(
            spec,
            aliases=tuple(name for name in spec.aliases if name in free),
            loras={name: source for name, source in spec.loras.items() if name in free},
        )
