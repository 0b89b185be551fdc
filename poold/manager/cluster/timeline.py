"""Turns the workers' reports into periods of activity, and gives each the event that explains it."""

import itertools
import time
from collections.abc import Callable, Iterable

from attrs import define, evolve

from poold.domain.events import EventKind, PoolEvent
from poold.domain.gpus import label
from poold.models import activity as a
from poold.models.instance import InstanceReport
from poold.wire.views import Period

_DOWN = (a.SLEEP_1, a.SLEEP_2, a.PAUSED, a.UNLOADED)
_EXPLAINS: dict[str, tuple[str, ...]] = {
    EventKind.PLACED: (a.STARTING, a.UNLOADED),
    EventKind.STARTED: (a.AWAKE,),
    EventKind.WOKE: (a.AWAKE,),
    EventKind.ADOPTED: (a.AWAKE, *_DOWN),
    EventKind.SLEPT: _DOWN,
    EventKind.EVICTED: _DOWN,
    EventKind.UNLOADED: _DOWN,
    EventKind.CRASHED: (a.STARTING,),
    EventKind.CRASH_LOOP: (a.FAILED,),
    EventKind.START_FAILED: (a.FAILED,),
    EventKind.SERVICE_FAILING: (a.FAILING,),
    EventKind.REMOVED: (a.STOPPING,),
}
# An event and the report of its change arrive this close together, in either order.
_TOGETHER_S = 3


@define
class _Track:
    period: Period
    is_explained: bool
    rise: Period | None = None
    """The start or the wake that led here. Its event comes only once it has ended."""


class Timeline:
    def __init__(self, save: Callable[[Period], None]) -> None:
        self._save = save
        self._tracks: dict[str, dict[str, _Track]] = {}
        """By worker and instance, in the order in which their periods began."""
        self._early: dict[str, list[tuple[float, PoolEvent]]] = {}
        """By worker: the events whose change has not been reported yet."""
        # Starting from the clock keeps the ids rising over a restart.
        self._ids = itertools.count(int(time.time() * 1_000_000))

    def follow(self, worker_id: str, changed: Iterable[InstanceReport], gone: Iterable[str]) -> None:
        now, tracks = time.time(), self._tracks.pop(worker_id, {})
        for each in changed:
            if (begun := self._continued(tracks.get(each.id), each, now)) is not tracks.get(each.id):
                tracks.pop(each.id, None)
                tracks[each.id] = begun
        for instance_id in gone:
            if track := tracks.pop(instance_id, None):
                self._save(evolve(track.period, ended=now))
        if tracks:
            self._tracks[worker_id] = tracks
        for arrived, event in self._early.pop(worker_id, ()):
            if now - arrived < _TOGETHER_S:
                self.explain(event, arrived)

    def explain(self, event: PoolEvent, arrived: float | None = None) -> None:
        if event.kind not in _EXPLAINS or not event.worker_id:
            return
        arrived, on_worker = arrived or time.time(), self._tracks.get(event.worker_id, {}).values()
        recent = itertools.takewhile(lambda each: each.period.began > arrived - _TOGETHER_S, reversed(on_worker))
        tracks = [each for each in recent if _fits(each, event)][::-1]
        if not tracks:
            self._early.setdefault(event.worker_id, []).append((arrived, event))
            return
        # A host can hold several replicas, and a message names the GPUs of the one that it is about.
        track = max(tracks, key=lambda each: label(each.period.devices) in event.message)
        track.period, track.is_explained = evolve(track.period, reason=event.message), True
        self._save(track.period)
        if track.rise:
            self._save(evolve(track.rise, reason=event.message))

    def close(self) -> None:
        for worker_id, tracks in list(self._tracks.items()):
            self.follow(worker_id, (), list(tracks))

    def _continued(self, track: _Track | None, instance: InstanceReport, now: float) -> _Track:
        doing, devices = a.activity_of(instance), instance.allocation.devices
        is_awaited = doing == a.PAUSED or (instance.queued_requests > 0 and doing != a.AWAKE)
        if track and (track.period.activity, track.period.is_awaited, track.period.devices) == (
            doing,
            is_awaited,
            devices,
        ):
            return track
        ended = evolve(track.period, ended=now) if track else None
        goes_on = bool(ended and ended.activity == doing)
        reason = instance.error or (instance.detail if instance.detail != doing else None)
        period = Period(
            id=next(self._ids),
            worker_id=instance.worker_id,
            devices=devices,
            model=instance.model,
            instance=instance.id,
            activity=doing,
            is_awaited=is_awaited,
            began=now,
            reason=reason or _why_unexplained(is_first=not track, goes_on=goes_on, is_awaited=is_awaited),
        )
        if ended:
            self._save(ended)
        self._save(period)
        was_explained = track is not None and track.is_explained
        has_risen = ended is not None and doing == a.AWAKE and ended.activity in (a.WAKING, a.STARTING)
        return _Track(period, goes_on and was_explained, rise=ended if has_risen and not was_explained else None)


def _fits(track: _Track, event: PoolEvent) -> bool:
    return (
        track.period.model == event.model and track.period.activity in _EXPLAINS[event.kind] and not track.is_explained
    )


def _why_unexplained(*, is_first: bool, goes_on: bool, is_awaited: bool) -> str:
    if is_awaited:
        return "requests wait for it"
    if goes_on:
        return "no request waits for it any more"
    return "its host reported it so when this manager first heard of it" if is_first else ""
