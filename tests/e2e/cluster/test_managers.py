"""From one manager on SQLite to several on etcd."""

import asyncio
import signal
import ssl

import trustme

from poold.config.loading import load_config
from poold.daemon.state import STORE_FILE, open_etcd
from poold.store.copy import copy_to_etcd
from poold.store.sqlite.store import SqliteStore
from tests.support.cluster import Edits, leader_among, pids_of, running_on, workers_when
from tests.support.etcd import EtcdCluster
from tests.support.pool import Nodes
from tests.support.waiting import free_port, until


async def test_a_pool_moves_to_etcd_with_its_engines_and_outlives_a_frozen_leader(nodes, tmp_path):
    ca, ca_file, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "host.pem"
    ca.cert_pem.write_to_path(ca_file)
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context(cafile=ca_file)
    context.load_cert_chain(pem)
    tables = {"tls": {"cert": str(pem), "key": str(pem), "ca": str(ca_file)}, "cluster": {"token": Nodes.TOKEN}}
    first, second, cut_off = (nodes.make(name, **tables) for name in ("first", "second", "cut-off"))
    for node in nodes.all:
        node.ssl = context
    await first.start()
    before = pids_of(await first.register("m"))
    key = {"Authorization": f"Bearer {(await first.post('/admin/keys', {'name': 'k'}))['key']}"}

    flags = [f"--cert-file={pem}", f"--key-file={pem}", f"--trusted-ca-file={ca_file}", "--client-cert-auth"]
    async with EtcdCluster(tmp_path, members=1, flags=flags, ssl=context) as etcd:
        assert await first.exit(signal.SIGUSR2) == 0
        for node in nodes.all:
            endpoints = [f"https://127.0.0.1:{free_port()}"] if node is cut_off else etcd.endpoints
            managers = [each.url("manager") for each in nodes.all]
            node.write_config(manager={"etcd": endpoints}, cluster={"managers": managers})
        await copy_to_etcd(
            SqliteStore(first.state_dir / STORE_FILE), open_etcd(load_config(str(first.config_file), {}))
        )
        await first.start()
        await leader_among([first])
        await asyncio.gather(second.start(), cut_off.start())

        # A manager that cannot reach etcd still finds the leader for its host.
        await workers_when(cut_off, **{node.name: "ACTIVE" for node in nodes.all})
        assert pids_of(await running_on(second, "m", "first")) == before
        await until(lambda: served(cut_off, key))

        first.process.send_signal(signal.SIGSTOP)
        await leader_among([second])
        edits = Edits()
        assert await edits.add(second)
        first.process.send_signal(signal.SIGCONT)
        assert await leader_among([first, second]) is second
        await until(lambda: edits.add(first))
        await edits.check(second)
        assert pids_of(await running_on(first, "m", "first")) == before


async def served(node, headers):
    return (await node.chat("m", headers=headers)).status == 200
