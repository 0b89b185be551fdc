"""What the interface promises, whichever store is behind it."""

import asyncio
import json
from datetime import date, timedelta

import pytest

from poold.domain.errors import Code, PoolError
from poold.store.sqlite.store import SqliteStore
from tests.support.inprocess import running_here
from tests.support.waiting import until


@pytest.fixture(params=["sqlite", "etcd"])
def endpoints(request):
    return request.getfixturevalue("etcd").endpoints if request.param == "etcd" else None


@pytest.fixture
async def reopen(endpoints, connect, tmp_path):
    """Closes the store, and opens it as the next run of a manager would."""
    stores = []

    async def reopen():
        if stores:
            await stores[-1].close()
        stores.append(await connect(endpoints) if endpoints else SqliteStore(tmp_path / "state.db"))
        await stores[-1].open()
        return stores[-1]

    yield reopen
    await stores[-1].close()


@pytest.fixture
async def store(reopen):
    store = await reopen()
    await store.lead("http://a")
    return store


async def test_a_new_store_is_empty_and_led(store):
    assert await store.read_range() == {}
    assert store.leading
    assert store.leader_url is None


async def test_commits_write_replace_and_delete(store):
    await store.commit({"kept": b"1", "replaced": b"2", "deleted": b"3"})
    await store.commit({"replaced": b"4", "deleted": None, "never there": None})
    await store.commit({})
    assert await store.read_range() == {"kept": b"1", "replaced": b"4"}


async def test_keys_and_values_come_back_as_given(store):
    keys = ["", "a", "a/", "a\0", "007", "模型/é😀", "../leader", "identity", "'; DROP TABLE entries; --"]
    entries = {key: bytes(range(256)) + key.encode() for key in keys} | {"empty": b""}
    await store.commit(entries)
    assert await store.read_range() == entries


async def test_entries_and_id_outlive_the_manager(reopen):
    store = await reopen()
    before = await store.lead("http://a")
    await store.commit({"model": b"spec"})
    store = await reopen()
    after = await store.lead("http://a")
    assert await store.read_range() == {"model": b"spec"}
    assert after.store_id == before.store_id
    assert after.number >= before.number


@pytest.mark.parametrize(("count", "size"), [(1234, 10), (12, 400_000), (100, 14_900)])
async def test_a_big_commit(store, count, size):
    entries = {f"key/{index}": bytes([index % 256]) * size for index in range(count)}
    await store.commit(entries)
    assert await store.read_range() == entries
    await store.commit(dict.fromkeys(entries))
    assert await store.read_range() == {}


async def test_concurrent_commits_apply_in_order(store):
    await asyncio.gather(*(store.commit({"last": bytes([n]), str(n): b""}) for n in range(30)))
    assert await store.read_range() == {"last": bytes([29])} | {str(n): b"" for n in range(30)}


async def test_only_a_leader_reads_and_writes(reopen):
    store = await reopen()
    assert not store.leading
    for attempt in (store.read_range(), store.commit({"a": b"1"})):
        with pytest.raises(PoolError, match="does not lead") as refused:
            await attempt
        assert refused.value.code == Code.MANAGER_UNAVAILABLE


async def test_closing_ends_the_term(store, spawn):
    deposed = spawn(store.deposed())
    await store.commit({"a": b"1"})
    assert not deposed.done()
    await store.close()
    await deposed
    assert not store.leading
    with pytest.raises(PoolError):
        await store.commit({"a": b"2"})


async def test_a_cancelled_commit_ends_the_term_and_is_whole_or_absent(store, spawn):
    commit = spawn(store.commit({"a": b"1", "b": b"1"}))
    await asyncio.sleep(0)
    commit.cancel()
    await store.deposed()
    await store.lead("http://a")
    assert await store.read_range() in ({}, {"a": b"1", "b": b"1"})


async def test_ranges_and_single_keys_are_read_without_the_rest(reopen):
    store = await reopen()
    await store.lead("")
    entries = {f"usage/{number:03}": b"%d" % number for number in range(600)}
    await store.commit(entries | {"keys/a": b"a", "workers/é": b"w"})

    assert await store.read_range("", "usage/") == {"keys/a": b"a"}
    assert await store.read_range("usage0", None) == {"workers/é": b"w"}
    assert list((await store.read_range("usage/", "usage0")).items()) == list(entries.items())
    assert list(await store.read_range("usage/100", "usage0", 300)) == list(entries)[100:400]
    assert await store.read_keys(["missing", *list(entries)[:250]]) == dict(list(entries.items())[:250])


@pytest.mark.slow
async def test_a_year_of_usage_in_format_1_opens_whole_and_stays_in_the_store(
    reopen, endpoints, prefix, nodes, tmp_path
):
    days = [str(date(2030, 1, 1) + timedelta(days=number)) for number in range(365)]
    rows = [
        {"day": day, "key": f"key-{key}", "model": model, "requests": 1, "prompt_tokens": key, "completion_tokens": 3}
        for day in days
        for key in range(5)
        for model in ("m", "org/model")
    ]
    store = await reopen()
    await store.lead("")
    await store.commit({"usage/{day} {key} {model}".format(**row): json.dumps(row).encode() for row in rows})
    await store.close()
    node = nodes.make(manager={"etcd": endpoints, "etcd_prefix": prefix} if endpoints else {})
    node.state_dir.mkdir(parents=True)
    if not endpoints:
        (tmp_path / "state.db").rename(node.state_dir / "poold.db")

    async with running_here(node) as daemon:
        await until(lambda: daemon.manager.leader)
        assert (await node.get("/admin/usage")).json == {"usage": [row | {"team": None, "cost": 0} for row in rows]}
        found = await node.get(f"/admin/usage?key=key-3&model=m&since={days[10]}&until={days[300]}")
        assert [row["day"] for row in found["usage"]] == days[10:301]

        batch = {"router": "elsewhere", "id": "1", "rows": [*rows[:2], rows[0] | {"day": "2031-99-99"}]}
        for _ in range(2):
            assert (await node.post("/usage", batch, role="manager")).status == 200
        found = await node.get(f"/usage?until={days[0]}", role="manager")
        assert [row["requests"] for row in found["usage"]] == [2, 2] + [1] * 8
        assert not daemon.manager.leader.registry.usage
