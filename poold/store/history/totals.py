"""Hourly totals, which outlast the single requests. The parts of hours at a range's edges are summed afresh."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from poold.domain.errors import CLIENT_LEFT
from poold.models.activity import AWAKE
from poold.util.units import DAY_S, HOUR_S
from poold.wire.history.requests import RequestRow
from poold.wire.views import Period

SPANS_KEPT_S = 2 * DAY_S
ALL_MODELS = ""
_MOST_IN_AN_EDGE = 100_000
_LONGEST_IN_HOURS_S = 8 * DAY_S

# The spans of one kind, model and GPU never overlap, so that time which is reported twice counts once.
SCHEMA = """
    CREATE TABLE IF NOT EXISTS hours (
        hour INTEGER, kind TEXT, model TEXT, name TEXT, detail TEXT,
        requests INTEGER, failed INTEGER, seconds REAL, prompt_tokens REAL, completion_tokens REAL, cost REAL,
        PRIMARY KEY (hour, kind, model, name, detail)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS spans (kind TEXT, model TEXT, worker_id TEXT, device TEXT, began REAL, ended REAL);
    CREATE INDEX IF NOT EXISTS spans_by_gpu ON spans (kind, model, worker_id, device, ended);
    CREATE INDEX IF NOT EXISTS spans_by_end ON spans (ended);
"""


class TotalKind(StrEnum):
    """Each says what a total's `name` and `detail` are."""

    TEAM = "team"
    CAUSE = "cause"
    """A cause of waits, and the model that held the GPU."""
    SPLIT = "split"
    SERVED = "served"
    """This and the next two have a worker and a device."""
    AWAKE = "awake"
    BUSY = "busy"


class Total(NamedTuple):
    kind: str
    model: str
    name: str
    detail: str
    requests: int
    failed: int
    seconds: float
    """Those of waiting, where it counts requests."""
    prompt_tokens: float
    completion_tokens: float
    cost: float


class Totals(NamedTuple):
    since: float
    until: float
    sums: list[Total]
    step_s: int
    steps: list[tuple[int, int, int, float, float]]
    """Each step's beginning, requests, failures, and seconds awake and busy."""


Span = tuple[float, float]

_FIGURES = Total._fields[4:]
_ADD = "ON CONFLICT DO UPDATE SET " + ", ".join(f"{each} = {each} + excluded.{each}" for each in _FIGURES)
_OF_REQUESTS = {
    TotalKind.TEAM: ("ifnull(model, ''), ifnull(team, ''), ''", "", "true"),
    TotalKind.CAUSE: ("ifnull(model, ''), cause, ifnull(held_by, '')", "", "cause NOT NULL"),
    TotalKind.SPLIT: ("ifnull(model, ''), split, ''", "", "split NOT NULL"),
    TotalKind.SERVED: ("'', worker_id, device.value || ''", ", json_each(devices) AS device", "devices NOT NULL"),
}
_SUMS = ", ".join(f"sum({each})" for each in _FIGURES)


def _summing(where: str) -> str:
    """A query that sums the requests which match into rows like those of `hours`. It reads each request once."""
    alike = f"""
        SELECT CAST(ended / {HOUR_S} AS INTEGER) * {HOUR_S} AS hour,
            model, team, cause, held_by, iif(is_split, asked, NULL) AS split, worker_id, devices,
            count(*) AS requests, sum(status >= 400 AND status != {CLIENT_LEFT}) AS failed,
            total(iif(cause IS NULL, 0, queue_s + wake_s + pause_s)) AS seconds,
            total(prompt_tokens) AS prompt_tokens, total(completion_tokens) AS completion_tokens, total(cost) AS cost
        FROM requests WHERE {where} GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
    """
    kinds = (
        f"SELECT hour, '{kind}', {names}, {_SUMS} FROM alike {joined} WHERE {applies} GROUP BY 1, 3, 4, 5"
        for kind, (names, joined, applies) in _OF_REQUESTS.items()
    )
    return f"SELECT * FROM (WITH alike AS ({alike}) {' UNION ALL '.join(kinds)})"


def add_requests(db: sqlite3.Connection, first: int, last: int) -> None:
    # Without a WHERE, SQLite would read the ON of the upsert as that of a join.
    db.execute(f"INSERT INTO hours {_summing('number BETWEEN ? AND ?')} WHERE true {_ADD}", (first, last))


def add_gpu_time(db: sqlite3.Connection, periods: Iterable[Period], rows: Iterable[RequestRow], now: float) -> None:
    """An instance is busy while it is awake and has a request. Time that has been added before is passed over."""
    running: dict[str, list[Span]] = defaultdict(list)
    for row in rows:
        running[whole_instance(row.instance)].append((row.admitted, row.ended))
    busy = {instance: _merged(spans) for instance, spans in running.items()}
    for period in (each for each in periods if each.activity == AWAKE):
        began, ended = max(period.began, now - SPANS_KEPT_S), period.ended or now
        spans = [(TotalKind.AWAKE, began, ended)]
        spans += [
            (TotalKind.BUSY, max(first, began), min(last, ended))
            for first, last in busy.get(whole_instance(period.instance), ())
        ]
        for kind, first, last in spans:
            for device in period.devices if first < last else ():
                for model in (period.model, ALL_MODELS):
                    _cover(db, (kind, model, period.worker_id, str(device)), first, last)


def whole_instance(instance: str | None) -> str:
    """The members of an instance that spans hosts have its id and their rank."""
    return (instance or "").partition("-")[0]


def read(db: sqlite3.Connection, since: float, until: float, whole_since: float, now: float) -> Totals:
    """No request or span that ended after `whole_since` has been removed."""

    def can_be_cut(moment: float) -> bool:
        hour = _floor(moment)
        of_hour = "SELECT total(requests) FROM hours WHERE hour = ? AND kind = ?"
        return whole_since < hour and db.execute(of_hour, (hour, TotalKind.TEAM)).fetchone()[0] <= _MOST_IN_AN_EDGE

    since = since if can_be_cut(since) else _floor(since)
    until = until if until < now and can_be_cut(until) else _ceiling(until)
    first = min(_ceiling(since), until)
    last = max(_floor(until), first)
    parts = [f"SELECT * FROM hours WHERE hour >= {first} AND hour < {last}"]
    for began, ended in ((since, first), (last, until)):
        if began < ended:
            parts += [_summing(f"ended >= {began} AND ended < {ended}"), _spans_within(began, ended)]
    figures = f"WITH figures AS ({' UNION ALL '.join(parts)})"
    step_s = HOUR_S if min(until, now) - since <= _LONGEST_IN_HOURS_S else DAY_S
    by_step = f"""
        SELECT hour / {step_s} * {step_s}, sum(requests), sum(failed),
            total(seconds) FILTER (WHERE kind = '{TotalKind.AWAKE}'),
            total(seconds) FILTER (WHERE kind = '{TotalKind.BUSY}')
        FROM figures WHERE kind = '{TotalKind.TEAM}'
            OR (model = '{ALL_MODELS}' AND kind IN ('{TotalKind.AWAKE}', '{TotalKind.BUSY}'))
        GROUP BY 1
    """
    found = db.execute(f"{figures} SELECT kind, model, name, detail, {_SUMS} FROM figures GROUP BY 1, 2, 3, 4")
    totals = list(map(Total._make, found))
    return Totals(min(since, now), min(until, now), totals, step_s, db.execute(f"{figures} {by_step}").fetchall())


def _spans_within(began: float, ended: float) -> str:
    return f"""
        SELECT {_floor(began)}, kind, model, worker_id, device, 0, 0,
            total(min(ended, {ended}) - max(began, {began})), 0, 0, 0
        FROM spans WHERE ended > {began} AND began < {ended} GROUP BY 2, 3, 4, 5
    """


def _cover(db: sqlite3.Connection, key: Sequence[str], began: float, ended: float) -> None:
    """Join a span with those that it touches, and add what is new in it to the hours."""
    later = "SELECT rowid, began, ended FROM spans WHERE (kind, model, worker_id, device) = (?, ?, ?, ?) AND ended >= ?"
    touched, gaps, at = [], [], began
    for rowid, first, last in db.execute(f"{later} ORDER BY ended", (*key, began)):
        if first > ended:
            break
        touched.append((rowid,))
        gaps.append((at, first))
        began, at = min(began, first), last
    db.executemany("DELETE FROM spans WHERE rowid = ?", touched)
    db.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?)", (*key, began, max(at, ended)))
    for first, last in (*gaps, (at, ended)):
        for hour in range(_floor(first), _ceiling(last), HOUR_S) if first < last else ():
            seconds = min(last, hour + HOUR_S) - max(first, hour)
            db.execute(f"INSERT INTO hours VALUES (?, ?, ?, ?, ?, 0, 0, ?, 0, 0, 0) {_ADD}", (hour, *key, seconds))


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for began, ended in sorted(spans):
        if merged and began <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], ended)
        else:
            merged.append((began, ended))
    return merged


def _floor(moment: float) -> int:
    return math.floor(moment / HOUR_S) * HOUR_S


def _ceiling(moment: float) -> int:
    return math.ceil(moment / HOUR_S) * HOUR_S
