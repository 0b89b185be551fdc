"""The token, TLS, and the refusal to listen beyond loopback without keys."""

import asyncio
import ssl

import aiohttp
import pytest
import trustme

from poold.config.schema import ClusterConfig, Config, NodeConfig, Role, RouterConfig
from poold.daemon.topology import check_closed
from poold.domain.errors import StartupError
from poold.wire import operations as ops
from tests.support.cluster import workers_when
from tests.support.pool import Nodes
from tests.support.waiting import until


async def test_every_call_between_daemons_needs_the_token(nodes):
    head, worker = await nodes.cluster(1)
    routes = [(head, "manager", each.method, at + each.path) for each in ops.MANAGER for at in ("", "/leader")]
    routes += [(worker, "worker", each.method, each.path) for each in ops.WORKER if each is not ops.WORKER_HEALTH]
    routes.append((worker, "worker", "POST", "/proxy/m/v1/chat/completions"))
    for node, role, method, path in routes:
        for headers in ({}, {"Authorization": f"Bearer {Nodes.TOKEN[:-1]}"}):
            reply = await node.call(
                method, path.format(alias="m", worker_id="w1", name="n", node_id="w1"), role=role, headers=headers
            )
            assert reply.error == (401, "invalid_api_key"), path

    stranger = await nodes("stranger", role="worker", cluster=worker.config["cluster"] | {"token": "wrong"})
    assert "refused the token" in stranger.log
    assert list(await workers_when(head, w1="ACTIVE")) == ["w1"]


async def test_tls_on_every_listener_with_a_private_ca(nodes, tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    context = ssl.create_default_context()

    async def start(name, signer, trusted, **options):
        pem, ca = tmp_path / f"{name}.pem", tmp_path / f"{name}-ca.pem"
        signer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        trusted.cert_pem.write_to_path(ca)
        node = nodes.make(name, tls={"cert": str(pem), "key": str(pem), "ca": str(ca)}, **options)
        node.ssl = context
        return await node.start()

    ours.configure_trust(context)
    head = await start("head", ours, ours, role="router,manager", cluster={"token": Nodes.TOKEN})
    joining = {"role": "worker", "cluster": {"token": Nodes.TOKEN, "managers": [head.url("manager")]}}
    good, _, doubter = await asyncio.gather(
        start("good", ours, ours, **joining),
        start("forged", theirs, ours, **joining),
        start("doubter", ours, theirs, **joining),
    )
    await until(lambda: "its certificate is not trusted" in doubter.log)

    async def distrusted():
        return (await workers_when(head, good="ACTIVE", forged="ACTIVE"))["forged"]["error"]

    assert "its certificate is not trusted" in await until(distrusted)
    assert {each["worker_id"] for each in (await head.register("m", min_replicas=2))["instances"]} == {"good"}
    stream = await (await head.stream("m")).rest()
    assert stream.text == (await head.chat("m")).text

    for node, role in ((head, "router"), (head, "manager"), (good, "worker")):
        assert (await node.get("/health", role=role)).status == 200
        with pytest.raises(aiohttp.ClientError):
            await node.session.get(node.url(role).replace("https", "http") + "/health")


@pytest.mark.parametrize(("role", "key"), [(Role.ROUTER, "api_keys"), (Role.MANAGER, "token"), (Role.WORKER, "token")])
def test_no_role_listens_beyond_loopback_without_its_keys(role, key):
    everywhere = NodeConfig(host="0.0.0.0")
    with pytest.raises(StartupError, match=key):
        check_closed(Config(node=everywhere), [role])
    check_closed(Config(), [role])
    check_closed(Config(node=NodeConfig(host="0.0.0.0", insecure=True)), [role])
    keys = RouterConfig(api_keys=("k",), admin_key="a")
    check_closed(Config(node=everywhere, router=keys, cluster=ClusterConfig(token="t")), [role])


async def test_an_open_daemon_exits_before_it_listens(nodes):
    node = nodes.make(node={"host": "0.0.0.0"})
    node.launch()
    assert await node.exit() == 2
    assert "node.insecure = true" in node.log
