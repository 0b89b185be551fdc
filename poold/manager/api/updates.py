"""The pool in brief, as changes since a client's last call. A call costs what has changed, and not the pool's size."""

import secrets
import time
from collections.abc import Awaitable, Callable
from itertools import takewhile
from typing import Generic, TypeVar

from attrs import evolve

from poold.manager.api.models import Models
from poold.manager.cluster.controller import Controller
from poold.manager.cluster.polls import Polls
from poold.manager.state.registry import Registry
from poold.models.activity import activity_of
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks
from poold.wire import messages as m
from poold.wire.views import InstanceSummary, ModelSummary, PoolQuery, PoolUpdate

T = TypeVar("T")

_EVENTS_IN_A_REPLY = 30
# Past this many rows of removed models, all is dropped, and the next client starts afresh.
_MOST_DEAD_ROWS = 1000


class _Rows(Generic[T]):
    """Each row with the version at which it last changed, in that order."""

    def __init__(self) -> None:
        self.rows: dict[str, tuple[int, T | None]] = {}

    def put(self, name: str, row: T | None, version: int) -> None:
        if self.rows.get(name, (0, None))[1] != row:
            self.rows.pop(name, None)
            self.rows[name] = version, row

    def since(self, version: int) -> dict[str, T | None]:
        changed = takewhile(lambda item: item[1][0] > version, reversed(self.rows.items()))
        return {name: row for name, (_, row) in changed}


class Updates:
    def __init__(
        self,
        registry: Registry,
        controller: Controller,
        models: Models,
        list_workers: Callable[[m.Nothing], Awaitable[m.WorkerList]],
        events: EventFeed,
        tasks: Tasks,
    ) -> None:
        self._registry = registry
        self._controller = controller
        self._models = models
        self._list_workers = list_workers
        self._events = events
        self._polls = Polls(controller, tasks, workers_in_a_round=2, round_every_s=0.9)
        self._forget()

    async def get(self, query: PoolQuery) -> PoolUpdate:
        controller = self._controller
        # A first call does not wait for polls, so that the page appears at once.
        if query.cursor:
            watched = [each.worker_id for each in controller.instances_of(query.watched or "")]
            await self._polls.refresh(watched, query.suspects.split(","))
        self._catch_up((await self._list_workers(m.Nothing())).workers)
        epoch, version, last_event = self._read(query.cursor)
        events = self._events.after(last_event, _EVENTS_IN_A_REPLY)
        return PoolUpdate(
            now=time.time(),
            cursor=f"{self._epoch}.{self._version}.{events[-1].number if events else last_event}",
            whole=epoch != self._epoch,
            workers=self._workers.since(version),
            models=self._summaries.since(version),
            events=events,
            unreachable={
                key: why
                for key, each in controller.fleet.members.items()
                if (why := each.unanswered or (each.unreachable and f"It {each.unreachable}.")) and not each.lost
            },
        )

    def _read(self, cursor: str) -> tuple[str, int, int]:
        match cursor.split("."):
            case [self._epoch, version, event] if len(cursor) < 60 and version.isdecimal() and event.isdecimal():
                return self._epoch, int(version), int(event)
        return "", 0, 0

    def _forget(self) -> None:
        self._epoch, self._version = secrets.token_hex(4), 0
        self._workers, self._summaries = _Rows[m.WorkerView](), _Rows[ModelSummary]()
        self._changed: set[str] = set()

    def note_change(self, alias: str) -> None:
        if self._version:
            self._changed.add(alias)
            if max(len(self._changed), len(self._summaries.rows)) > len(self._registry.models) + _MOST_DEAD_ROWS:
                self._forget()

    def _catch_up(self, workers: tuple[m.WorkerView, ...]) -> None:
        changed = self._changed if self._version else {*self._registry.models, *self._controller.fleet.models()}
        self._changed, self._version = set(), self._version + 1
        for alias in changed:
            self._summaries.put(alias, self._summary(alias), self._version)
        # Every heartbeat moves `last_seen`, which matters only once a worker is lost.
        views = {
            each.worker_id: each if each.status is m.WorkerStatus.INACTIVE else evolve(each, last_seen=None)
            for each in workers
        }
        for name in {*views, *self._workers.rows}:
            self._workers.put(name, views.get(name), self._version)

    def _summary(self, alias: str) -> ModelSummary | None:
        instances = self._controller.with_canary(alias)
        if alias not in self._registry.models and not instances:
            return None
        record = self._models.shown_record(alias)
        status, error = self._models.status(alias, record)
        return ModelSummary(
            alias=alias,
            status=status,
            # Waiting for the first request is no error.
            error=error if instances or self._controller.shortage_of(alias) else None,
            version=record.version,
            min_replicas=record.spec.min_replicas,
            always_on=record.spec.always_on,
            is_remote=record.spec.rules.is_remote,
            is_managed=bool(record.sources),
            files=self._registry.files_among(record.sources),
            has_load_pin=record.pin is not None,
            has_canary=record.running_canary is not None,
            awake_bytes=self._controller.profiles.awake_bytes.get(alias, 0),
            other_names=record.spec.names[1:],
            capabilities=record.spec.capabilities
            or next((each.profile.capabilities for each in instances if each.profile), ()),
            instances=tuple(
                InstanceSummary(
                    id=each.id,
                    worker_id=each.worker_id,
                    devices=each.allocation.devices,
                    fraction=each.allocation.fraction,
                    activity=activity_of(each),
                    detail=each.detail,
                    held_bytes=each.held_bytes,
                    running=0 if each.follows else each.inflight_requests,
                    queued=0 if each.follows else each.queued_requests,
                    replaces=each.replaces,
                    is_outdated=bool(record.sources) and not (record.is_run_by(each) or record.is_canary(each)),
                    follows=each.follows,
                    is_spare=bool(each.spare),
                )
                for whole in instances
                for each in whole.parts
            ),
        )
