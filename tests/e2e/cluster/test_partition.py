"""Three hosts, each with every role and an etcd member, of which the leader's is cut off."""

import asyncio
import sys
import time

import pytest

from tests.support.cluster import Edits, Load, held_on, leader_among, quick, running_on, workers_when
from tests.support.etcd import EtcdCluster
from tests.support.netns import Subnet
from tests.support.waiting import until


@pytest.fixture
def subnet():
    with Subnet(3) as made:
        yield made


@pytest.mark.timeout(300)
async def test_no_split_brain_and_a_clean_heal(subnet, nodes, tmp_path):
    async with EtcdCluster(tmp_path, hosts=subnet.addresses, prefixes=subnet.prefixes) as etcd:
        # One file for every host, but for its id and folder. Each finds out by itself that it is a listed manager.
        tables = quick(
            router={"port": 8000, "api_keys": ["key"], "admin_key": "admin"},
            manager={"port": 9000, "etcd": etcd.endpoints},
            cluster={"managers": subnet.addresses},
        )
        hosts = [
            nodes.make(f"h{host}", command=[*prefix, sys.executable, "-m", "poold"], node={"host": address}, **tables)
            for host, (address, prefix) in enumerate(zip(subnet.addresses, subnet.prefixes, strict=True))
        ]
        await asyncio.gather(*(host.start() for host in hosts))
        await workers_when(hosts[0], h0="ACTIVE", h1="ACTIVE", h2="ACTIVE")
        await hosts[0].register("m", min_replicas=3)
        alone = await leader_among(hosts)
        majority = [host for host in hosts if host is not alone]
        await alone.register("doomed", worker_id=alone.name)
        before = {each["id"]: each["pid"] for each in await held_on(alone)}
        edits = Edits()

        async with Load(hosts, "m", clients=6) as load:
            subnet.isolate(hosts.index(alone))
            cut_at = time.monotonic()
            change = asyncio.create_task(alone.post("/admin/models/register", {"alias": "minority", "fake": True}))

            # A new leader's answer comes after the old one's lease, so the old one is asked second.
            await leader_among(majority)
            assert (await alone.get("/leader/workers", role="manager")).status == 503
            await until(lambda: edits.add(majority[0]))
            print(f"the majority stored a change {time.monotonic() - cut_at:.1f} s after the cut")
            assert (await change).error == (503, "manager_unavailable")

            await workers_when(majority[0], **{alone.name: "INACTIVE"})
            await majority[0].running("m", 3)
            assert (await majority[1].call("DELETE", "/admin/models/doomed")).status == 200
            await load.carries_on()
            assert (await alone.chat("m")).headers["X-Poold-Worker"] == alone.name
            assert {each["id"]: each["pid"] for each in await held_on(alone)} == before

            subnet.heal(hosts.index(alone))
            healed_at = time.monotonic()
            await workers_when(majority[0], h0="ACTIVE", h1="ACTIVE", h2="ACTIVE")
            await running_on(majority[0], "m", "h0", "h1", "h2")

            async def clean():
                held = [[each["model"] for each in await held_on(host)] for host in hosts]
                names = [{each["id"] for each in (await host.get("/v1/models"))["data"]} for host in hosts]
                return held == [["m"]] * 3 and names[0] == names[1] == names[2] and names[0]

            assert not await until(clean) & {"doomed", "minority"}
            print(f"all agreed {time.monotonic() - healed_at:.1f} s after the heal")
            assert await leader_among(hosts) in majority
            await until(lambda: edits.add(alone))
            for host in hosts:
                await edits.check(host)
            await load.carries_on()
