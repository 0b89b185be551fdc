"""What the interface promises, whichever store is behind it."""

import asyncio

import pytest

from poold.domain.errors import Code, PoolError
from poold.store.sqlite.store import SqliteStore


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
    assert await store.load() == {}
    assert store.leading
    assert store.leader_url is None


async def test_commits_write_replace_and_delete(store):
    await store.commit({"kept": b"1", "replaced": b"2", "deleted": b"3"})
    await store.commit({"replaced": b"4", "deleted": None, "never there": None})
    await store.commit({})
    assert await store.load() == {"kept": b"1", "replaced": b"4"}


async def test_keys_and_values_come_back_as_given(store):
    keys = ["", "a", "a/", "a\0", "007", "模型/é😀", "../leader", "identity", "'; DROP TABLE entries; --"]
    entries = {key: bytes(range(256)) + key.encode() for key in keys} | {"empty": b""}
    await store.commit(entries)
    assert await store.load() == entries


async def test_entries_and_id_outlive_the_manager(reopen):
    store = await reopen()
    before = await store.lead("http://a")
    await store.commit({"model": b"spec"})
    store = await reopen()
    after = await store.lead("http://a")
    assert await store.load() == {"model": b"spec"}
    assert after.store_id == before.store_id
    assert after.number >= before.number


@pytest.mark.parametrize(("count", "size"), [(1234, 10), (12, 400_000), (100, 14_900)])
async def test_a_big_commit(store, count, size):
    entries = {f"key/{index}": bytes([index % 256]) * size for index in range(count)}
    await store.commit(entries)
    assert await store.load() == entries
    await store.commit(dict.fromkeys(entries))
    assert await store.load() == {}


async def test_concurrent_commits_apply_in_order(store):
    await asyncio.gather(*(store.commit({"last": bytes([n]), str(n): b""}) for n in range(30)))
    assert await store.load() == {"last": bytes([29])} | {str(n): b"" for n in range(30)}


async def test_only_a_leader_reads_and_writes(reopen):
    store = await reopen()
    assert not store.leading
    for attempt in (store.load(), store.commit({"a": b"1"})):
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
    assert await store.load() in ({}, {"a": b"1", "b": b"1"})
