"""etcd itself failing, filling up or asking who is calling. Each test has a cluster of its own."""

import asyncio
import ssl

import pytest
import trustme

from poold.domain.errors import PoolError
from poold.store.etcd.client import encode
from tests.support.etcd import EtcdCluster
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("blow", ["kill", "freeze"])
async def test_the_term_outlasts_the_loss_of_a_member(tmp_path, connect, blow):
    async with EtcdCluster(tmp_path) as etcd:
        # The worst case: the member in use, which also leads etcd.
        victim = await etcd.leader()
        store = await connect(etcd.endpoints[victim:] + etcd.endpoints[:victim])
        await store.lead("http://a")
        if blow == "kill":
            await etcd.kill(victim)
        else:
            etcd.freeze(victim)
        count, a_lease_later = 0, asyncio.get_running_loop().time() + 6.5
        while asyncio.get_running_loop().time() < a_lease_later:
            await store.commit({str(count): b""})
            count += 1
            await asyncio.sleep(0.05)
        assert await store.read_range() == {str(index): b"" for index in range(count)}
        await store.close()


async def test_a_leader_emerges_after_all_of_etcd_was_down(tmp_path, connect, spawn, caplog):
    async with EtcdCluster(tmp_path) as etcd:
        old = await connect(etcd.endpoints, lease_s=3)
        before = await old.lead("http://a")
        await old.commit({"acknowledged": b"1"})
        await etcd.stop()

        late = await connect(etcd.endpoints)
        standing = {spawn(late.lead("http://b")): late}
        with pytest.raises(PoolError, match="is unavailable"):
            await old.commit({"refused": b"1"})
        assert not old.leading
        await old.deposed()
        assert caplog.text.count("Waiting for etcd") == 1

        standing[spawn(old.lead("http://a"))] = old
        await etcd.start()
        (won,), _ = await asyncio.wait(standing, return_when=asyncio.FIRST_COMPLETED)
        assert won.result().store_id == before.store_id
        assert won.result().number > before.number
        assert await standing[won].read_range() == {"acknowledged": b"1"}


async def test_a_lease_that_outlived_an_outage_is_not_waited_for(tmp_path, connect, spawn):
    async with EtcdCluster(tmp_path, members=1) as etcd:
        store = await connect(etcd.endpoints, lease_s=600)
        before = await store.lead("http://a")
        await etcd.stop()
        standing = spawn(store.lead("http://a"))
        await etcd.start()
        assert (await standing).number > before.number


async def test_a_full_etcd_refuses_clearly_and_loses_nothing(tmp_path, connect):
    async with EtcdCluster(tmp_path, members=1, flags=["--quota-backend-bytes=1000000"]) as etcd:
        store, acknowledged = await connect(etcd.endpoints), {}
        await store.lead("http://a")
        with pytest.raises(PoolError, match="database space exceeded"):
            for index in range(1000):
                await store.commit(change := {str(index): bytes(100_000)})
                acknowledged |= change
        assert await store.read_range() == acknowledged


async def test_logging_in_again_when_the_token_expires(tmp_path, connect, spawn, caplog, prefix):
    key = tmp_path / "jwt.key"
    key.write_text("signing secret")
    flags = [f"--auth-token=jwt,priv-key={key},sign-method=HS256,ttl=2s", "--bcrypt-cost=4"]
    async with EtcdCluster(tmp_path, members=1, flags=flags) as etcd:
        start, end = (encode(f"{prefix}{last}".encode()) for last in "/0")
        access = {"permType": "READWRITE", "key": start, "range_end": end}
        for method, fields in (
            ("user/add", {"name": "root", "password": "root"}),
            ("user/grant", {"user": "root", "role": "root"}),
            ("user/add", {"name": "poold", "password": "sécret"}),
            ("role/add", {"name": "poold"}),
            ("role/grant", {"name": "poold", "perm": access}),
            ("user/grant", {"user": "poold", "role": "poold"}),
            ("enable", {}),
        ):
            assert "header" in await etcd.call(f"auth/{method}", **fields)
        spawn((await connect(etcd.endpoints)).lead("http://nobody"))
        spawn((await connect(etcd.endpoints, user="poold", password="guess")).lead("http://wrong"))
        await until(lambda: "needs a user and a password" in caplog.text)
        await until(lambda: "invalid user ID or password" in caplog.text)

        leader, follower = [await connect(etcd.endpoints, user="poold", password="sécret") for _ in "ab"]
        await leader.lead("http://a")
        standing = spawn(follower.lead("http://b"))
        await leader.commit({"before": b"1"})
        await asyncio.sleep(3)  # The tokens' whole life.
        await leader.commit({"after": b"2"})
        await leader.close()
        await standing
        assert await follower.read_range() == {"before": b"1", "after": b"2"}
        assert caplog.text.count("Waiting for etcd") == 2
        assert "guess" not in caplog.text


async def test_tls_with_a_private_ca_and_client_certificates(tmp_path, connect, spawn, caplog):
    ca, ca_file, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "host.pem"
    ca.cert_pem.write_to_path(ca_file)
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = [f"--cert-file={pem}", f"--key-file={pem}", f"--trusted-ca-file={ca_file}", "--client-cert-auth"]
    context = ssl.create_default_context(cafile=ca_file)
    context.load_cert_chain(pem)
    async with EtcdCluster(tmp_path, members=1, flags=flags, ssl=context) as etcd:
        spawn((await connect(etcd.endpoints)).lead("http://distrustful"))
        await until(lambda: "certificate verify failed" in caplog.text)

        store = await connect(etcd.endpoints, ssl=context)
        await store.lead("http://a")
        await store.commit({"secret": b"1"})
        assert await store.read_range() == {"secret": b"1"}
