import pytest

from poold.domain.errors import PoolError, StartupError
from poold.store.copy import copy_to_etcd
from poold.store.etcd.client import EtcdClient, NoAnswer
from poold.store.sqlite.store import SqliteStore
from tests.support.waiting import free_port

ENTRIES = {f"models/{index:03}": str(index).encode() for index in range(250)}


async def write(store, changes):
    await store.open()
    term = await store.lead("http://a")
    await store.commit(changes)
    await store.close()
    return term


async def read(store):
    await store.lead("http://reader")
    return await store.read_range()


@pytest.fixture
async def source(tmp_path):
    store = SqliteStore(tmp_path / "state.db")
    await write(store, ENTRIES)
    return store


@pytest.fixture
def target(etcd, connect):
    return lambda **options: connect(etcd.endpoints, **options)


async def test_the_copy_has_the_entries_the_id_and_a_newer_term(source, target):
    before = await write(source, {})
    for _ in range(2):
        assert await copy_to_etcd(source, await target()) == 250
    store = await target()
    after = await store.lead("http://a")
    assert await store.read_range() == ENTRIES
    assert after.store_id == before.store_id
    assert after.number > before.number


async def test_a_target_that_was_led_but_never_written_is_taken(source, target):
    await write(await target(), {})
    await copy_to_etcd(source, await target())
    assert (await write(await target(), {})).store_id == (await write(source, {})).store_id


async def test_a_target_with_a_leader_is_refused(source, target):
    leader = await target()
    await leader.lead("http://a")
    with pytest.raises(StartupError, match="has a leader at http://a"):
        await copy_to_etcd(source, await target())
    assert await leader.read_range() == {}


async def test_another_pools_data_is_kept(source, target):
    await write(await target(), {"theirs": b"1"})
    with pytest.raises(StartupError, match="another pool's data"):
        await copy_to_etcd(source, await target())
    assert await read(await target()) == {"theirs": b"1"}


async def test_changes_made_since_an_earlier_copy_are_kept(source, target):
    await copy_to_etcd(source, await target())
    await write(await target(), {"newer": b"1"})
    with pytest.raises(StartupError, match="earlier copy"):
        await copy_to_etcd(source, await target())
    assert await read(await target()) == ENTRIES | {"newer": b"1"}


async def test_an_interrupted_copy_is_never_led_and_can_be_run_again(etcd, prefix, source, target, monkeypatch):
    call_once, writes = EtcdClient.call_once, []

    async def cut_off_after_the_first_batch(self, method, body, *timeout):
        if len(writes) == 2:  # The claim, and one batch.
            raise NoAnswer("The cable is out.")
        reply = await call_once(self, method, body, *timeout)
        if "compare" in body:
            writes.append(body)
        return reply

    with monkeypatch.context() as patch, pytest.raises(PoolError, match="cable"):
        patch.setattr(EtcdClient, "call_once", cut_off_after_the_first_batch)
        await copy_to_etcd(source, await target(lease_s=2))
    assert "kvs" in await etcd.get(f"{prefix}/data/models/099")
    assert "kvs" not in await etcd.get(f"{prefix}/data/models/100")
    with pytest.raises(StartupError, match="Run the copy again"):
        await read(await target())

    await write(source, {"models/000": None})
    assert await copy_to_etcd(source, await target()) == 249
    assert await read(await target()) == {key: ENTRIES[key] for key in list(ENTRIES)[1:]}


async def test_a_source_that_is_missing_or_in_use_is_refused(source, target, tmp_path):
    with pytest.raises(StartupError, match="no store"):
        await copy_to_etcd(SqliteStore(tmp_path / "typo.db"), await target())
    await source.open()
    with pytest.raises(StartupError, match="Another poold is using"):
        await copy_to_etcd(SqliteStore(source.path), await target())
    await source.close()


async def test_an_unreachable_etcd_is_reported_at_once(source, connect):
    endpoint = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(PoolError, match=f"{endpoint} is unavailable"):
        await copy_to_etcd(source, await connect([endpoint]))
