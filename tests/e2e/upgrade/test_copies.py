from tests.e2e.upgrade.releases import PREVIOUS, start_from
from tests.support.cluster import workers_when
from tests.support.commands import poold


async def test_a_worker_of_the_previous_release_is_passed_over_for_the_hub(nodes, release, hub, hub_host):
    cluster = {"token": nodes.TOKEN}
    head = await nodes("head", cluster=cluster, **hub_host("head"))
    joining = cluster | {"managers": [head.url("manager")]}
    await start_from(release(PREVIOUS), nodes, "old", role="worker", cluster=joining, **hub_host("old"))
    await workers_when(head, head="ACTIVE", old="ACTIVE")
    for host in ("old", "head"):
        await poold(head, "weights", "pull", "org/open", "--worker", host)
    assert hub.downloaded.count("model.safetensors") == 2
