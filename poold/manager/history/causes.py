"""Finds in the timeline why each request waited, and for how long it was paused."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from attrs import evolve

from poold.domain.errors import Code
from poold.models import activity as a
from poold.wire.history.requests import RequestRow, WaitCause
from poold.wire.views import Period

LONGEST_GAP_S = 600
_SHORTEST_WAIT_S = 0.05
# A worker's report of a change reaches the manager this much later at most, as a rule.
_LAG_S = 0.25
_HOLDING = (a.AWAKE, a.WAKING, a.STARTING)


def explain(rows: Iterable[RequestRow], periods: Iterable[Period], splits: Collection[str]) -> None:
    """Fills in the fields that a router cannot know."""
    on_worker: dict[str | None, list[Period]] = defaultdict(list)
    not_awake: dict[str | None, list[Period]] = defaultdict(list)
    for period in periods:
        on_worker[period.worker_id].append(period)
        if period.activity not in (a.AWAKE, a.STOPPING, a.FAILING):
            not_awake[period.instance].append(period)
    for row in rows:
        row.is_split = row.asked in splits
        down = not_awake.get(row.instance, ())
        if down:
            _correct_times(row, down)
        if not row.is_background:
            _name_cause(row, down, on_worker.get(row.worker_id, ()))


def bridged(periods: Iterable[Period]) -> list[Period]:
    """An instance that is awake on both sides of a short absence of the manager has most likely been so all along."""
    found, last = [], dict[str, Period]()
    for period in periods:
        before, last[period.instance] = last.get(period.instance), period
        ended = before.ended if before and before.activity == period.activity == a.AWAKE else None
        found.append(evolve(period, began=ended) if ended and 0 < period.began - ended < LONGEST_GAP_S else period)
    return found


def _correct_times(row: RequestRow, down: Sequence[Period]) -> None:
    began, admitted, first_token_at = row.began, row.admitted, row.ended - row.generation_s
    if admitted == row.ended:
        # Only an admission tells the router how much of the wait was for a wake.
        moved_s = min(_within(down, began, admitted), row.queue_s)
        row.queue_s, row.wake_s = row.queue_s - moved_s, row.wake_s + moved_s
    elif paused_at := min(
        (each.began for each in down if each.activity == a.PAUSED and admitted < each.began < row.ended), default=0
    ):
        before_s = min(_within(down, paused_at, first_token_at), row.first_token_s)
        after_s = min(_within(down, max(paused_at, first_token_at), row.ended), row.generation_s)
        row.first_token_s, row.generation_s = row.first_token_s - before_s, row.generation_s - after_s
        row.pause_s = before_s + after_s


def _name_cause(row: RequestRow, down: Sequence[Period], beside: Sequence[Period]) -> None:
    longest_s = max(row.queue_s, row.wake_s, row.pause_s)
    if row.error == Code.WORKER_BUSY and row.model:
        row.cause = WaitCause.QUEUE_FULL
    elif longest_s < _SHORTEST_WAIT_S:
        return
    elif longest_s == row.pause_s:
        pauses = [each for each in down if each.activity == a.PAUSED and row.admitted < each.began < row.ended]
        row.cause, row.held_by = WaitCause.PAUSE, _holder(pauses, beside, pauses[0].began, row.ended)
    elif longest_s == row.wake_s:
        row.held_by = _holder(down, beside, row.began, row.admitted)
        start_s = _within((each for each in down if each.activity == a.STARTING), row.began, row.admitted)
        is_start = start_s > (row.wake_s / 2 if row.held_by else 0)
        row.cause = WaitCause.START if is_start else WaitCause.EVICTION if row.held_by else WaitCause.WAKE
    else:
        row.cause = WaitCause.QUEUE


def _holder(own: Sequence[Period], beside: Sequence[Period], began: float, ended: float) -> str | None:
    """The model that had the instance's GPUs for longest in this time. One that stayed beside it was not in its way."""
    if not own:
        return None
    model, devices = own[0].model, set(own[0].devices)
    has_risen = _within((each for each in own if each.activity in _HOLDING), began, ended + _LAG_S) > 0
    rivals = [each for each in beside if each.model != model and not devices.isdisjoint(each.devices)]
    left = {each.instance for each in rivals if each.activity not in _HOLDING and began < each.began < ended + _LAG_S}
    held: dict[str, float] = defaultdict(float)
    for each in rivals:
        if each.activity in _HOLDING and (each.instance in left or not (left or has_risen)):
            held[each.model] += _within([each], began, ended)
    return max(filter(held.__getitem__, held), key=held.__getitem__, default=None)


def _within(periods: Iterable[Period], began: float, ended: float) -> float:
    return sum(max(min(each.ended or ended, ended) - max(each.began, began), 0) for each in periods)
