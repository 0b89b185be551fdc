"""Turns rate traces, arrival traces and audit logs into arrivals."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from attrs import frozen

from poold.config.schema import Role
from poold.domain.checks import shown
from poold.router.dispatch.request import BATCH_CLIENT
from poold.simulation.scenario import Arrival
from poold.simulation.tables import LATEST_S, Row, TraceError, read_lines, read_rows

_COLUMNS = {
    "model": ("client", "alias"),
    "time": ("time_s", "timestamp", "start_s", "arrival_s"),
    "rate_per_s": ("rate", "rps", "qps"),
    "cv": (),
    "duration_s": ("duration",),
}
_MOST_REQUESTS = 20_000_000
_LONGEST_S = 366 * 86_400
_DAYS_SINCE_1900 = (36_526, 73_051)
"""In this century."""


@frozen(kw_only=True)
class Sampling:
    """How arrivals are drawn from rates."""

    rate_scale: float = 1
    max_cv: float | None = None
    window_s: float | None = None
    """For how long a row's rate holds. By default, the shortest gap between the rows' times."""
    seed: int = 0


@frozen
class Trace:
    arrivals: list[Arrival]
    models: list[str]
    """A model of a rate trace counts even if no request was drawn for it."""
    notes: list[str]


@frozen
class _Window:
    model: str
    start_s: float
    rate_per_s: float
    cv: float


def read_trace(paths: Sequence[Path], sampling: Sampling) -> Trace:
    """Several files, such as the logs of several routers, are merged by their times."""
    arrivals: list[Arrival] = []
    windows: dict[tuple[str, float], _Window] = {}
    notes: list[str] = []
    for path in paths:
        lines = read_lines(path)
        if next((line for line in lines if line.strip()), "").lstrip().startswith("{"):
            arrivals += _audited(path, lines, notes)
            continue
        rows = read_rows(path, lines, _COLUMNS, ("model", "time"))
        notes += _warnings(rows)
        for row in rows:
            if "rate_per_s" not in row.cells:
                arrivals.append(Arrival(row.moment("time"), row.text("model"), row.optional("duration_s")))
            elif windows.setdefault(((window := _window(row)).model, window.start_s), window) is not window:
                raise TraceError(f"{row.where}: {window.model!r} already has a rate for this time. Keep one line.")
    names = " and ".join(map(str, paths))
    if not windows and sampling != Sampling(seed=sampling.seed):
        raise TraceError(f"{names}: --rate-scale, --max-cv and --window-s apply only to a trace of rates.")
    began = min([*(each.at for each in arrivals), *(start_s for _, start_s in windows)], default=0)
    arrivals += _drawn(sorted(windows.values(), key=lambda each: (each.model, each.start_s)), sampling)
    if not arrivals:
        raise TraceError(f"{names}: there is no request to simulate.")
    arrivals = sorted((each._replace(at=each.at - began) for each in arrivals), key=lambda each: each[:2])
    if arrivals[-1].at > _LONGEST_S:
        raise TraceError(f"{names}: the times span {arrivals[-1].at / 86_400:,.0f} days. Give them all in seconds.")
    models = sorted({each.model for each in arrivals} | {model for model, _ in windows})
    return Trace(arrivals, models, [*notes, *_spelt_alike(models)])


def _spelt_alike(models: Iterable[str]) -> Iterator[str]:
    first: dict[str, str] = {}
    for name in models:
        if (other := first.setdefault(name.casefold(), name)) != name:
            yield f"{shown(other)} and {shown(name)} differ only in case, and are taken for two models."


def _warnings(rows: Sequence[Row]) -> Iterator[str]:
    """Warnings about spreadsheet leftovers that are valid in a trace, but probably not meant."""
    if rows and (unknown := [name for name in rows[0].cells if name and name not in _COLUMNS]):
        known = ", ".join(_COLUMNS)
        yield f"{rows[0].where}: {', '.join(map(shown, unknown))} is ignored. The columns that count are {known}."
    if rows and rows[-1].cells["model"].lower() in ("total", "sum"):
        yield f"{rows[-1].where} is taken for a model. If it sums the others, remove it."
    moments = [row.moment("time") for row in rows]
    if rows and _DAYS_SINCE_1900[0] < min(moments) <= max(moments) < min(_DAYS_SINCE_1900[1], min(moments) + 366):
        yield f"{rows[0].where}: the times are taken as seconds. If they are a spreadsheet's days, write them as dates."


def _window(row: Row) -> _Window:
    cv = row.optional("cv")
    return _Window(row.text("model"), row.moment("time"), row.number("rate_per_s"), 1 if cv is None else cv)


def _drawn(windows: Sequence[_Window], sampling: Sampling) -> Iterator[Arrival]:
    if not windows:
        return
    gaps = (later - earlier for earlier, later in pairwise(sorted({each.start_s for each in windows})))
    length_s = sampling.window_s or min(gaps, default=None)
    if length_s is None:
        raise TraceError("All rates begin at the same time, so say with --window-s for how long they hold.")
    if (expected := sum(each.rate_per_s for each in windows) * sampling.rate_scale * length_s) > _MOST_REQUESTS:
        raise TraceError(f"The rates make {expected:,.0f} requests. Shorten the trace, or lower --rate-scale.")
    for each in windows:
        # Each row has its own random generator, so a shortened trace has the same requests as the whole one.
        chance = random.Random(f"{sampling.seed} {each.model} {each.start_s}")
        cv = each.cv if sampling.max_cv is None else min(each.cv, sampling.max_cv)
        for at in gamma_arrivals(each.rate_per_s * sampling.rate_scale, cv, length_s, chance):
            yield Arrival(each.start_s + at, each.model)


def gamma_arrivals(rate_per_s: float, cv: float, length_s: float, chance: random.Random) -> Iterable[float]:
    """Arrival times from a stationary gamma process.

    One that started at time 0 would open with a burst, and exceed the rate.
    """
    if not rate_per_s:
        return
    shape = min(max(cv, 1e-3), 100) ** -2
    scale = 1 / (rate_per_s * shape)
    # A random moment falls into a gap with a chance in proportion to its length, and anywhere within it.
    at = chance.random() * chance.gammavariate(shape + 1, scale)
    while at < length_s:
        yield at
        at += chance.gammavariate(shape, scale)


def _audited(path: Path, lines: Sequence[str], notes: list[str]) -> Iterator[Arrival]:
    background = 0
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            arrival = _arrival_in(entry)
        except (ValueError, TypeError, KeyError, RecursionError):
            if number == len(lines) and number > 1:
                notes.append(f"{path}, line {number} is cut off, and was left out.")
                continue
            raise TraceError(f"{path}, line {number}: this is no entry of poold's audit log. Remove it.") from None
        if arrival and entry.get("client") == BATCH_CLIENT:
            background += 1
        elif arrival:
            yield arrival
    if background:
        notes.append(f"{path}: {background:,} batch lines are left out, since they take only what clients leave.")


def _arrival_in(entry: object) -> Arrival | None:
    """An entry's time is the end of its request.

    Admin calls, and requests refused before dispatch, are not arrivals.
    """
    if not isinstance(entry, dict) or "role" not in entry:
        raise TypeError
    if "queue_s" not in entry or Role(entry["role"]) is not Role.ROUTER or not entry["model"]:
        return None
    ended, duration_s, queue_s = float(entry["time"]), float(entry["duration_s"]), float(entry["queue_s"])
    if not all(0 <= each < LATEST_S for each in (ended, duration_s, queue_s)):
        raise ValueError
    # An unanswered request counts as demand, but its duration is unknown.
    answered = entry.get("ttft_s") is not None
    takes_s = max(duration_s - queue_s, 0) if answered else None
    return Arrival(ended - duration_s, str(entry["model"]), takes_s, str(entry.get("key") or ""))
