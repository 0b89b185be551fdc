"""The operations that the manager passes on to the workers of a model's instances."""

import asyncio
from contextlib import suppress
from typing import TypeVar

from attrs import evolve

from poold.domain.errors import Code, PoolError, invalid, no_such
from poold.manager.api.models import Models
from poold.manager.cluster.controller import Controller
from poold.manager.state.records import ModelRecord
from poold.models.activity import STOPPING
from poold.models.instance import InstanceReport
from poold.store.archive import Archive
from poold.wire import messages as m
from poold.wire import operations as ops
from poold.wire.access.roles import CALLER
from poold.wire.fleet import ClearRequest
from poold.wire.views import OldLogQuery

_RequestT = TypeVar("_RequestT", m.ByAlias, m.SleepRequest)
_ReplyT = TypeVar("_ReplyT")


class Fanout:
    def __init__(self, controller: Controller, models: Models, archive: Archive) -> None:
        self._archive = archive
        self._controller = controller
        self._models = models

    async def sleep(self, request: m.SleepRequest) -> m.SleepReply:
        """Returns the reply of the instance with the lightest sleep."""
        return min(await self._to_all(ops.SLEEP_INSTANCE, request), key=lambda reply: reply.level)

    async def wake(self, request: m.ByAlias) -> m.Done:
        return (await self._to_all(ops.WAKE_INSTANCE, request))[0]

    async def clear(self, request: ClearRequest) -> m.Done:
        if request.worker_id not in (members := self._controller.fleet.members):
            raise no_such("worker", request.worker_id, members)
        try:
            return await self._controller.worker(request.worker_id).call(ops.CLEAR_GPUS, request)
        except PoolError as error:
            if error.code is not Code.WORKER_UNAVAILABLE:
                raise
            raise invalid(f"{error.message} Only a running poold can clear its GPUs.", "worker_id") from None

    async def logs(self, query: m.LogQuery) -> m.LogPage:
        """A model without instances gets the logs of its last ones."""
        record = self._models.shown_record(query.alias)
        specs = [each.spec for each in record.known_versions]
        may_hold_prompts = not record.sources or any(spec.rules.logs_prompts(spec) for spec in specs)
        if may_hold_prompts and not CALLER.get().is_admin:
            raise CALLER.get().refusal("read a log that may hold prompts")
        present = {part.id: part.worker_id for each in self._controller.with_canary(query.alias) for part in each.parts}
        instances = present or await self._last_instances(record)
        cursors = dict(part.partition(":")[::2] for part in query.cursor.split(",") if part)

        async def page_of(instance: str) -> m.LogPage:
            # When a client follows the log, an instance that it has not seen yet is read from the beginning.
            cursor = cursors.get(instance, "0" if query.cursor else "")
            with suppress(PoolError):
                worker = self._controller.worker(instances[instance])
                if present:
                    return await worker.call(ops.INSTANCE_LOGS, evolve(query, alias=instance, cursor=cursor))
                asked = OldLogQuery(model=query.alias, instance=instance, lines=query.lines, cursor=cursor)
                return _without_secrets(await worker.call(ops.OLD_LOGS, asked), record)
            return m.LogPage(cursor=cursor)

        pages = await asyncio.gather(*map(page_of, instances))
        cursor = ",".join(f"{each}:{page.cursor}" for each, page in zip(instances, pages, strict=True))
        return m.LogPage(lines=tuple(line for page in pages for line in page.lines), cursor=cursor or ":")

    async def _last_instances(self, record: ModelRecord) -> dict[str, str]:
        """Their workers by their ids. Only instances of a kept version count, since its secrets are known."""
        with suppress(PoolError):
            since = record.history[0].changed_at
            periods = await self._archive.last_periods(record.spec.alias, since)
            begun = {each.instance: each.worker_id for each in periods if each.activity != STOPPING}
            return dict(list(begun.items())[: max(record.spec.min_replicas, 1) * record.spec.hosts])
        return {}

    async def _to_all(self, operation: ops.Operation[_RequestT, _ReplyT], request: _RequestT) -> list[_ReplyT]:
        view = self._models.view(request.alias)
        instances = [each for each in self._controller.with_canary(view.alias) if not each.leaving]
        # A spare needs no waking, and one without an engine no sleep.
        instances = [each for each in instances if not each.spare or (each.pid and operation is ops.SLEEP_INSTANCE)]
        if not instances:
            message = f"{view.alias!r} has no instance; it is {view.status}. {view.error or 'Load it first.'}"
            raise invalid(message)

        async def ask(instance: InstanceReport) -> _ReplyT:
            await self._controller.catch_up(instance)
            worker = self._controller.worker(instance.worker_id)
            reply = await worker.call(operation, evolve(request, alias=instance.id))
            # Fetch a fresh report, so that the caller's next read of the model agrees with this reply.
            await self._controller.catch_up(instance)
            return reply

        outcomes = await asyncio.gather(*map(ask, instances), return_exceptions=True)
        self._controller.reconcile_model(view.alias)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


def _without_secrets(page: m.LogPage, record: ModelRecord) -> m.LogPage:
    """The worker has forgotten the instance's spec, so it cannot hide them."""
    lines = page.lines
    for spec in (each.spec for each in record.known_versions if each.spec.secrets()):
        lines = tuple(evolve(line, text=spec.hide_secrets(line.text)) for line in lines)
    return evolve(page, lines=lines)
