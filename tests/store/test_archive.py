import sqlite3
import time
from contextlib import closing

import pytest

from poold.domain.errors import PoolError
from poold.domain.events import PoolEvent
from poold.store.archive import Archive
from poold.util.units import DAY_S, MIB
from poold.wire.views import EventSearch, Period, TimelineQuery


@pytest.fixture
async def archive(tmp_path):
    archive = Archive(tmp_path / "history.db", max_bytes=2 * MIB)
    yield archive
    await archive.close()


def event(number, message="woke coder"):
    return PoolEvent(number=number, time=time.time(), kind="woke", message=message, model="coder")


def period(number, began, ended=None):
    where = {"worker_id": "gpu-1", "devices": (0,), "model": "coder", "instance": "a"}
    return Period(id=number, activity="awake", is_awaited=False, began=began, ended=ended, **where)


async def test_the_oldest_events_go_when_the_file_reaches_its_bound(archive, tmp_path):
    for number in range(1, 3001):
        archive.add(event(number, "x" * 5000))
    kept = await archive.events(EventSearch(limit=5000))
    await archive.close()
    assert [each.number for each in kept] == list(range(3001 - len(kept), 3001))
    assert len(kept) > 100
    assert len(kept[0].message) == 2000
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 2 * MIB


async def test_a_search_takes_its_words_literally_and_in_any_case(archive):
    for number, message in enumerate(("woke Straße", "100% full", "half \ud83d of a pair"), 1):
        archive.add(event(number, message))
    for text, numbers in (("STRASSE woke", [1]), ("%", [2]), ("' OR 1=1 --", []), ("pair", [3])):
        assert [each.number for each in await archive.events(EventSearch(text=text))] == numbers


async def test_periods_last_two_days_and_an_open_one_ends_where_its_daemon_did(archive, tmp_path):
    now = time.time()
    archive.add(period(1, now - 4 * DAY_S, now - 3 * DAY_S))
    archive.add(period(2, now - 3 * DAY_S))
    assert [each.ended for each in (await archive.timeline(TimelineQuery())).periods] == [None]
    await archive.close()
    closed_at, successor = time.time(), Archive(tmp_path / "history.db")
    (kept,) = await successor.last_periods("coder", since=0)
    await successor.close()
    assert kept.id == 2
    assert now <= kept.ended <= closed_at


async def test_a_damaged_file_is_set_aside(archive, tmp_path):
    (tmp_path / "history.db").write_bytes(b"no database" * 1000)
    assert await archive.open() == ()
    archive.add(event(1))
    assert len(await archive.events(EventSearch())) == 1
    assert (tmp_path / "history.damaged").read_bytes() == b"no database" * 1000


async def test_the_file_of_a_newer_release_is_left_alone(archive, tmp_path):
    with closing(sqlite3.connect(tmp_path / "history.db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / "history.db").read_bytes()
    with pytest.raises(PoolError, match="a newer poold has written it"):
        await archive.events(EventSearch())
    assert (tmp_path / "history.db").read_bytes() == before
