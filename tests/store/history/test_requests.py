"""The file of past requests, and the report that is made from it."""

import csv
import io
import time
from collections import Counter

import pytest
from attrs import evolve

from poold.cli.commands.reports.commands import as_spreadsheet
from poold.cli.commands.reports.page import as_page
from poold.config.schema import HistoryConfig
from poold.domain.models.weights import HeldWeights
from poold.manager.history.advice import advise
from poold.manager.history.causes import explain
from poold.manager.history.report import report_of
from poold.store.history.requests import RequestLog
from poold.util.units import DAY_S
from poold.wire.history.requests import RequestRow, RequestsQuery, UnpackedBatch
from poold.wire.messages import ModelStatus, ModelView
from poold.wire.views import Period

HOUR = 3600
START = (time.time() // HOUR - 5) * HOUR
KEEP = HistoryConfig()


@pytest.fixture
async def log(tmp_path):
    log = RequestLog(tmp_path / "requests.db")
    yield log
    await log.close()


def request(ended, takes_s=1, *, model="m", team=None, status=200, cost=0):
    where = model, None, "host", f"{model}1"
    return RequestRow(ended, f"id-{ended}", "key", team, *where, status, None, 5, 7, cost, False, 0, 0, 0, takes_s)


def awake(began, ended, model="m", devices=(0,)):
    fields = {"worker_id": "host", "instance": f"{model}1", "activity": "awake", "is_awaited": False}
    return Period(id=1, devices=devices, model=model, began=began, ended=ended, **fields)


async def report(log, since=0, until=1e12):
    return report_of(await log.totals(since, until), (), ())


def seconds(figures):
    return round(figures.awake_gpu_hours * HOUR), round(figures.busy_gpu_hours * HOUR)


async def test_time_that_overlaps_or_arrives_twice_counts_once(log):
    periods = [awake(START, START + 2 * HOUR, devices=(0, 1)), awake(START + HOUR, START + 3 * HOUR, "other")]
    late = UnpackedBatch("late", [request(START + HOUR + 50, 100)])
    inner = UnpackedBatch("inner", [request(START + HOUR - 20, 10), request(START + HOUR + 70, 30)])
    for batch in (inner, late, late, inner):
        await log.add([batch], periods, KEEP)

    found = await report(log)

    assert [(each.requests, *seconds(each)) for each in found.models] == [(3, 4 * HOUR, 240), (0, 2 * HOUR, 0)]
    assert [(each.requests, *seconds(each)) for each in found.gpus] == [(3, 3 * HOUR, 120), (3, 2 * HOUR, 120)]
    part = (await report(log, START + HOUR - 10, START + HOUR + 60)).models[0]
    assert (part.requests, *seconds(part)) == (1, 140, 140)
    assert (await report(log, START)).step_s == HOUR


async def test_a_pause_is_neither_generation_nor_busy_time(log):
    paused = evolve(awake(START + 10, START + 40), activity="paused")
    periods = [awake(START, START + 10), paused, awake(START + 12, START + 38, "other"), awake(START + 40, START + 60)]
    explain([row := request(START + 50, 45)], periods, ())
    await log.add([UnpackedBatch("1", [row])], periods, KEEP)

    assert (row.cause, row.held_by, row.pause_s, row.generation_s) == ("pause", "other", 30, 15)
    assert seconds((await report(log)).models[0]) == (30, 15)


@pytest.mark.parametrize("reported_at", [START + 10, START + 11, None])
def test_a_neighbour_that_stays_is_not_blamed_for_a_start(reported_at):
    row = request(START + 12, 2)
    row.wake_s = 10

    explain([row], [awake(START - 5, None, "neighbour"), evolve(awake(START, reported_at), activity="starting")], ())

    assert (row.cause, row.held_by) == ("start", None)


async def test_totals_outlast_the_requests_and_widen_the_range_to_hours(log):
    old = START - 40 * DAY_S
    rows = [request(old + 10, team="a", cost=2), request(old + 900, status=502), request(START), request(1000)]
    await log.add([UnpackedBatch("1", rows)], (), KEEP)

    assert [each.ended for each in await log.search(RequestsQuery())] == [START]
    found = await report(log, old + 500, old + 600)
    assert (found.since, found.until) == (old, old + HOUR)
    assert [(each.requests, each.failed, each.cost) for each in found.models] == [(2, 1, 2)]
    assert [(each.team, each.cost) for each in found.teams] == [(None, 0), ("a", 2)]
    assert (await report(log)).models[0].requests == 3


async def test_the_oldest_requests_go_when_the_file_reaches_its_bound(log, tmp_path):
    for batch in range(20):
        rows = [request(START + batch * 500 + number) for number in range(500)]
        await log.add([UnpackedBatch(str(batch), rows)], (), HistoryConfig(max_gb=0.0008))

    assert await log.search(RequestsQuery(until=START + 1000)) == ()
    assert (await log.search(RequestsQuery()))[0].ended == START + 9999
    assert (await report(log)).models[0].requests == 10_000
    await log.close()
    assert (tmp_path / "requests.db").stat().st_size <= 800_000


async def test_names_stay_text_in_the_page_and_the_spreadsheet(log):
    markup = "<script>alert(1)</script>"
    await log.add([UnpackedBatch("1", [request(START, model=markup, team="=1+1")])], [awake(START, None, markup)], KEEP)
    found = await report(log)

    assert "<script" not in (page := as_page(found)) and page.count("&lt;script&gt;") >= 3
    assert "'=1+1" in [row["team"] for row in csv.DictReader(io.StringIO(as_spreadsheet(found).decode("utf-8-sig")))]


async def test_a_small_cache_and_unneeded_weights_get_a_command(log):
    models = {"m": ModelView(alias="m", fake=True, memory_gib=8, status=ModelStatus.RUNNING)}
    weights = [HeldWeights(source=name, downloaded=True, in_use=name == "o/used") for name in ("o/used", "o/old")]

    cache, spare = advise(await report(log), models, Counter({("cache_full", "m"): 2}), weights)

    assert (cache.command, spare.command) == ("poold models set m memory_gib=10", "poold weights prune")
    assert "o/old" in spare.evidence and "o/used" not in spare.evidence
