"""Elections, fencing and lost answers, on an etcd that stays up."""

import asyncio
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from poold.domain.errors import PoolError, StartupError
from poold.store.etcd import client as etcd_gateway
from poold.store.etcd import election as etcd_election
from poold.store.etcd import tenure as etcd_tenure
from tests.support.waiting import until


@pytest.fixture
async def relay(etcd, aiohttp_server):
    """An endpoint before etcd. Each of its `faults` gets to handle one request that holds a given word."""

    async def handle(request):
        if request.path == "/v3/watch":
            await asyncio.Event().wait()  # Every event is lost.
        body = await request.read()

        async def forward():
            async with session.post(etcd.endpoints[0] + request.path, data=body) as reply:
                return web.Response(status=reply.status, body=await reply.read())

        if relay.faults and relay.faults[0][0] in body:
            return await relay.faults.pop(0)[1](forward)
        return await forward()

    relay, app = SimpleNamespace(faults=[]), web.Application(client_max_size=1 << 23)
    app.router.add_post("/{path:.*}", handle)
    async with aiohttp.ClientSession() as session:
        relay.endpoints = [f"http://127.0.0.1:{(await aiohttp_server(app)).port}"]
        yield relay


async def lose_answer(forward):
    await forward()
    await asyncio.Event().wait()


async def refuse(forward):
    return web.json_response({"code": 8, "message": "etcdserver: too many requests"}, status=429)


async def test_one_leads_and_the_others_follow_each_handover(etcd, connect, spawn, monkeypatch):
    monkeypatch.setattr(etcd_election, "REREAD_S", 600)  # Only the watch can tell them.
    stores = {url: await connect(etcd.endpoints, lease_s=600) for url in ("http://a", "http://b", "http://c")}
    standing = {url: spawn(store.lead(url)) for url, store in stores.items()}
    terms = []
    while stores:
        (url,) = await until(lambda: [url for url in stores if standing[url].done()])
        leader = stores.pop(url)
        await until(lambda url=url: all(store.leader_url == url for store in stores.values()))
        assert not any(store.leading for store in stores.values())
        assert leader.leader_url is None
        terms.append(standing[url].result())
        await leader.close()
    assert terms[0].number < terms[1].number < terms[2].number
    assert len({term.store_id for term in terms}) == 1


async def test_a_follower_takes_over_when_its_watch_is_silent(etcd, relay, connect, spawn):
    leader, follower = await connect(etcd.endpoints), await connect(relay.endpoints)
    await leader.lead("http://a")
    standing = spawn(follower.lead("http://b"))
    await until(lambda: follower.leader_url)
    await leader.close()
    await standing
    assert follower.leading


async def test_a_write_that_arrives_after_its_term_is_fenced(etcd, relay, connect, prefix):
    old, new = await connect(relay.endpoints), await connect(etcd.endpoints)
    await old.lead("http://a")

    async def depose_first(forward):
        await etcd.delete(f"{prefix}/leader")
        await new.lead("http://b")
        return await forward()

    relay.faults.append((b"request_put", depose_first))
    with pytest.raises(PoolError, match="does not lead"):
        await old.commit({"stale": b"1"})
    assert not old.leading
    await old.close()
    assert await new.read_range() == {}


async def test_a_leader_notices_that_its_key_is_gone(etcd, connect, prefix):
    store = await connect(etcd.endpoints)
    first = await store.lead("http://a")
    await etcd.delete(f"{prefix}/leader")
    await store.deposed()
    assert not store.leading
    assert (await store.lead("http://a")).number > first.number


async def test_a_stalled_process_knows_at_once_that_it_may_not_lead(etcd, connect):
    store = await connect(etcd.endpoints, lease_s=1)
    await store.lead("http://a")
    time.sleep(1)
    assert not store.leading
    await store.deposed()


LEADER = """
import asyncio, sys
from poold.store.etcd.store import EtcdStore
async def main():
    store = EtcdStore([sys.argv[1]], prefix=sys.argv[2], lease_s=3)
    await store.open()
    term = await store.lead("http://a")
    await store.commit({"acknowledged": b"1"})
    print(term.number, flush=True)
    await store.deposed()
    await store.close()
asyncio.run(main())
"""


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_follower_takes_over_from_a_leader_that_is_gone(etcd, connect, prefix, spawn, blow):
    command = [sys.executable, "-c", LEADER, etcd.endpoints[0], prefix]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as leader:
        try:
            number = int(await asyncio.to_thread(leader.stdout.readline))
            follower = await connect(etcd.endpoints)
            standing = spawn(follower.lead("http://b"))
            await until(lambda: follower.leader_url == "http://a")
            leader.send_signal(blow)
            assert (await standing).number > number
            leader.send_signal(signal.SIGCONT)
            await until(lambda: leader.poll() is not None)
            assert await follower.read_range() == {"acknowledged": b"1"}
        finally:
            leader.kill()


async def test_a_manager_never_forwards_to_its_own_url(etcd, connect, prefix, spawn):
    store = await connect(etcd.endpoints)
    await etcd.put(f"{prefix}/leader", "http://b")
    spawn(store.lead("http://a"))
    await until(lambda: store.leader_url == "http://b")
    await etcd.put(f"{prefix}/leader", "http://a")
    await until(lambda: store.leader_url is None)
    assert not store.leading


async def test_a_write_that_timed_out_is_read_back(etcd, relay, connect, prefix):
    store = await connect(relay.endpoints)
    await store.lead("http://a")
    relay.faults.append((b"request_put", lose_answer))
    await store.commit({"once": b"1"})
    assert not relay.faults
    written = await etcd.get(f"{prefix}/data/once")
    assert written["kvs"][0]["version"] == "1"
    await store.commit({"next": b"2"})
    assert await store.read_range() == {"once": b"1", "next": b"2"}


async def test_a_delayed_attempt_cannot_undo_a_later_commit(relay, connect):
    store, delayed = await connect(relay.endpoints), []

    async def delay(forward):
        delayed.append(forward)
        return web.Response(status=502, text="Bad Gateway")

    await store.lead("http://a")
    relay.faults.append((b"request_put", delay))
    await store.commit({"key": b"old"})
    await store.commit({"key": b"new"})
    await delayed[0]()
    assert await store.read_range() == {"key": b"new"}


async def test_a_claim_whose_answer_is_lost_does_not_block_the_election(relay, connect):
    async def garble_answer(forward):
        await forward()
        return web.Response(text="{")

    store = await connect(relay.endpoints, lease_s=600)
    relay.faults.append((b"request_put", garble_answer))
    await store.lead("http://a")
    assert store.leading
    assert not relay.faults


async def test_a_refused_commit_keeps_the_term_only_if_nothing_was_written(relay, connect):
    store = await connect(relay.endpoints)
    await store.lead("http://a")
    entries = {f"{index:03}": b"" for index in reversed(range(150))}
    relay.faults.append((b"request_put", refuse))
    with pytest.raises(PoolError, match="too many requests"):
        await store.commit(entries)
    assert await store.read_range() == {}

    relay.faults += [(b"request_put", lambda forward: forward()), (b"request_put", refuse)]
    with pytest.raises(PoolError, match="too many requests"):
        await store.commit(entries)
    assert not store.leading
    await store.lead("http://a")
    assert await store.read_range() == dict(list(entries.items())[:100])


async def test_a_write_that_is_refused_but_carried_out_counts(relay, connect):
    async def refuse_afterwards(forward):
        await forward()
        return await refuse(forward)

    store = await connect(relay.endpoints)
    await store.lead("http://a")
    relay.faults.append((b"request_put", refuse_afterwards))
    await store.commit({"first": b"1"})
    await store.commit({"second": b"2"})
    assert await store.read_range() == {"first": b"1", "second": b"2"}


async def test_an_entry_too_large_for_etcd_writes_nothing(etcd, connect):
    store = await connect(etcd.endpoints)
    await store.lead("http://a")
    with pytest.raises(PoolError, match=r"'huge' has \d+ bytes"):
        await store.commit({"a": bytes(1_000_000), "b": bytes(1_000_000), "huge": bytes(2_000_000)})
    assert await store.read_range() == {}


async def revision(etcd):
    return (await etcd.get("any"))["header"]["revision"]


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_load_sees_one_revision(etcd, relay, connect, prefix, compacted):
    store = await connect(relay.endpoints)
    await store.lead("http://a")
    entries = {f"{index:03}": b"old" for index in range(300)}
    await store.commit(entries)

    async def change_between_pages(forward):
        for key in ("000", "299"):
            await etcd.put(f"{prefix}/data/{key}", "new")
        if compacted:
            await etcd.call("kv/compaction", revision=await revision(etcd))
        return await forward()

    second_page = etcd_gateway.encode(f"{prefix}/data/249\0".encode()).encode()
    relay.faults.append((second_page, change_between_pages))
    assert await store.read_range() == entries | ({"000": b"new", "299": b"new"} if compacted else {})
    assert not relay.faults


async def test_the_leader_compacts_old_history_and_spares_recent(etcd, relay, connect, monkeypatch):
    monkeypatch.setattr(etcd_tenure, "HISTORY_S", 0.5)
    store, kept = await connect(relay.endpoints), []

    async def look_at_history(forward):
        reply = await forward()
        kept.append("header" in await etcd.get("any", revision=term.number))
        await store.commit({"usage": b"2"})
        return reply

    term = await store.lead("http://a")
    relay.faults += [(b'{"revision"', look_at_history)] * 3
    await store.commit({"usage": b"1"})
    await until(lambda: len(kept) == 3)
    assert kept[0], "the first compaction took what was written since the term began"
    assert not kept[2]
    assert await store.read_range() == {"usage": b"2"}


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("identity", '{"format": 2, "other": "fields"}', "has format 2.*Upgrade poold"),
        ("identity", "{not json", "is damaged"),
        ("identity", '{"format": 1}', "is damaged"),
        ("data/model", "spec", "no identity key"),
    ],
)
async def test_a_newer_or_damaged_store_is_refused_untouched(etcd, connect, prefix, key, value, complaint):
    await etcd.put(f"{prefix}/{key}", value)
    before = await revision(etcd)
    with pytest.raises(StartupError, match=f"{prefix}.*{complaint}"):
        await (await connect(etcd.endpoints)).lead("http://a")
    assert await revision(etcd) == before


async def test_pools_under_different_prefixes_are_apart(etcd, connect, prefix):
    one, other = await connect(etcd.endpoints), await connect(etcd.endpoints, prefix=f"{prefix}2/")
    assert (await one.lead("http://a")).store_id != (await other.lead("http://b")).store_id
    await other.commit({"key": b"1"})
    assert await one.read_range() == {}
