"""Hosts that join by invitation, each in a network namespace, with a capture of all that passes between them."""

import asyncio
import json
import os
import re
import signal
import ssl
import sys
import tomllib
from contextlib import asynccontextmanager
from urllib.parse import quote

import aiohttp
import pytest
from attrs import evolve

from poold.auth.certificates import new_private_key, public_key_of
from poold.wire import operations as ops
from poold.wire.joining.messages import JoinToken
from poold.wire.joining.rights import HOST_RIGHTS
from poold.wire.protocol import PROTOCOL
from tests.support.cluster import held_on, pids_of, quick, running_on, workers_when
from tests.support.commands import poold
from tests.support.netns import Subnet
from tests.support.pool import ROOT, Reply
from tests.support.sign_in import bearer, own_key, with_sign_in
from tests.support.stand_ins.provider import StandInProvider
from tests.support.waiting import until

ADMIN_KEY, CLIENT_KEY, PROMPT = "the-admin-key-of-this-pool", "the-client-key-of-this-pool", "a-prompt-that-is-private"
KEYS = {"api_keys": [CLIENT_KEY], "admin_key": ADMIN_KEY}
LOCAL = {"worker": {"host": "127.0.0.1"}, "manager": {"host": "127.0.0.1"}}
AS_ADMIN, AS_CLIENT = ({"Authorization": f"Bearer {key}"} for key in (ADMIN_KEY, CLIENT_KEY))


@pytest.fixture
def subnet():
    with Subnet(3) as made:
        yield made


async def join(node, token, code=0):
    """Returns what the command has printed."""
    node.write_config()
    # As Notepad saves it, and with an example at the end of each table.
    text = node.config_file.read_text().replace("\n\n[", "\n\n# [log]\n[")
    node.config_file.write_text(f"# A remark.\n{text}", "utf-8-sig", newline="\r\n")
    command = [*node.command, "join", token, "--config", node.config_file]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=-1, stderr=-2, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    said = " ".join((await process.communicate())[0].decode().split())
    assert process.returncode == code, said
    node.config = tomllib.loads(text := node.config_file.read_text("utf-8-sig"))
    assert text.startswith("# A remark.") and not re.search(r"# \[log]\s+\w", text)
    return said


async def invitation(node, **fields):
    return (await node.post("/admin/invites", fields))["token"]


@asynccontextmanager
async def calls_as(node):
    """Calls with the certificate of a joined host, or with none."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if node:
        tls.load_cert_chain(node.state_dir / "joined-host.pem")
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls)) as session:

        async def call(method, url, body=None, headers=None):
            async with session.request(method, url, json=body, headers=headers) as reply:
                return Reply(reply.status, reply.headers, await reply.read())

        yield call


@pytest.mark.timeout(300)
async def test_two_hosts_join_and_can_only_be_themselves(subnet, nodes):
    first, second, third = (
        nodes.make(f"h{host}", command=[*prefix, sys.executable, "-m", "poold"], **quick(router={"host": address}))
        for host, (address, prefix) in enumerate(zip(subnet.addresses, subnet.prefixes, strict=True))
    )
    first.write_config(router=KEYS)
    second.write_config(models={"own": {"fake": True}}, teams={"mine": {}})
    manager = f"https://{subnet.addresses[0]}:{first.config['manager']['port']}"
    worker = f"https://{subnet.addresses[0]}:{first.config['worker']['port']}"
    await first.start()
    engines = pids_of(await first.register("old", worker_id="h0"))

    with subnet.capture() as captured:
        printed = (await poold(first, "invite")).out.split()
        assert printed[:3] == ["sudo", "poold", "join"]
        tokens = printed[3], await invitation(first)
        await asyncio.gather(join(second, tokens[0]), join(third, tokens[1]))
        await asyncio.gather(second.start(), third.start())
        await workers_when(first, h0="ACTIVE", h1="ACTIVE", h2="ACTIVE")
        assert pids_of(await first.model("old")) == engines

        # A joined router takes the pool's keys, for inference, admin operations, usage, files and stored responses.
        spec = {"alias": "far", "fake": True, "worker_id": "h2"}
        assert (await second.post("/admin/models/register", spec, headers=AS_ADMIN)).status == 202
        assert (await second.post("/admin/models/register", spec, headers=AS_CLIENT)).status == 401
        assert (await second.chat("old", headers={})).status == 401
        await running_on(first, "far", "h2")
        assert (await running_on(first, "own", "h1"))["pinned_worker_id"] == "h1"
        assert (await first.get("/admin/teams"))["teams"] == []
        for router, model in ((first, "far"), (second, "old"), (second, "far"), (third, "own")):
            assert (await router.chat(model, PROMPT, headers=AS_CLIENT)).text
        async with second.session.ws_connect(f"{second.url()}/v1/realtime?model=far", headers=AS_CLIENT) as socket:
            assert (await socket.receive_json())["type"] == "session.created"
        stored = await second.post("/v1/responses", {"model": "far", "input": PROMPT}, headers=AS_CLIENT)
        assert (await first.get(f"/v1/responses/{stored['id']}")).status == 200
        file = await second.openai(CLIENT_KEY).files.create(file=("f.jsonl", PROMPT.encode()), purpose="batch")
        assert (await third.get(f"/v1/files/{file.id}/content", headers=AS_CLIENT)).body == PROMPT.encode()
        assert (await second.get("/admin/batches", headers=AS_ADMIN)).status == 200

        async def is_counted():
            return sum(row["requests"] for row in (await third.get("/v1/usage", headers=AS_CLIENT))["usage"]) >= 5

        await until(is_counted)
    # The name in a TLS greeting is readable, which shows that the capture works.
    assert b"manager.poold.internal" in captured and b"host.poold.internal" in captured
    for secret in (PROMPT, ADMIN_KEY, CLIENT_KEY, *tokens, "HTTP/1.1"):
        assert secret.encode() not in captured

    async with calls_as(None) as call:
        asked = {"public_key": public_key_of(new_private_key()), "id": "new", "host": "127.0.0.1", "port": 1}
        good, expired = await invitation(first), await invitation(first, expires_s=0.001)
        for token in (tokens[0], expired, evolve(JoinToken.decode(good), secret="0" * 32).encode()):
            assert (await call("POST", f"{manager}/hosts/join", asked | {"token": token})).error == (403, "forbidden")
        assert (await call("GET", f"{manager}/routes", headers=AS_ADMIN)).status == 401
    assert "altered" in (await poold(None, "join", good[:-9], code=2)).err

    async with calls_as(second) as call:
        claimed = {"X-Poold-Principal": quote(json.dumps({"name": "admin", "role": "admin"}))}
        as_client = {"X-Poold-Credential": CLIENT_KEY}
        for method, url, body, headers in (
            ("GET", f"{manager}/keys", None, claimed),
            ("GET", f"{manager}/leader/keys", None, claimed),
            ("GET", f"{manager}/metrics", None, claimed),
            ("POST", f"{manager}/invites", {}, as_client),
            ("POST", f"{manager}/backup", {}, None),
            ("POST", f"{manager}/batch/get-file", {"caller": {"key": "admin"}, "id": file.id}, as_client),
            ("POST", f"{manager}/workers/register", {"worker_id": "h2", "worker_url": worker}, None),
            ("POST", f"{manager}/workers/register", {"worker_id": "h1", "worker_url": "http://127.0.0.1:1"}, None),
            ("POST", f"{manager}/revocations", {"retired": {"0" * 64: {"key_id": "a", "seal": "0" * 32}}}, None),
            ("POST", f"{manager}/hosts/forgotten", {"seals": {"0" * 64: ""}}, None),
            ("PUT", f"{manager}/submissions/h0", {"origin": "a file"}, None),
            ("POST", f"{manager}/shares", {"router": "h2 /state", "fraction": 1}, None),
            ("POST", f"{manager}/hosts/certify", {"public_key": asked["public_key"]}, None),
            ("POST", f"{worker}/instances/old/follow", {"epoch": 1, "stage": "down"}, None),
            *(
                (each.method, worker + each.path.format(alias="old"), {}, claimed)
                for each in ops.WORKER
                if each not in HOST_RIGHTS and each is not ops.WORKER_HEALTH
            ),
        ):
            assert (await call(method, url, body, headers)).error == (403, "forbidden"), url
        models = [{"alias": "old", "fake": True}, {"alias": "away", "fake": True, "worker_id": "h0"}]
        submitted = await call(
            "PUT",
            f"{manager}/submissions/h1",
            {"origin": "a file", "state_dir": str(second.state_dir), "protocol": PROTOCOL, "models": models},
        )
        assert len(submitted["refused"]) == 2

    # A certificate is renewed once it is a day old.
    identity, pid = second.state_dir / "joined-host.pem", second.daemon_pid()
    before = identity.read_text()
    assert identity.stat().st_mode & 0o777 == 0o600
    os.utime(identity, (0, 0))

    async with calls_as(third) as call:
        body = {"model": "old", "messages": [{"role": "user", "content": "Hello"}]}
        assert (await call("POST", f"{worker}/proxy/old/v1/chat/completions", body)).status == 200
        await poold(first, "workers", "forget", "h2")
        assert (await call("GET", f"{manager}/routes")).error == (403, "forbidden")
        assert (await call("POST", f"{worker}/proxy/old/v1/chat/completions", body)).error == (403, "forbidden")
    await until(lambda: "has forgotten this host" in third.log)
    assert (await workers_when(first, h1="ACTIVE")).keys() == {"h0", "h1"}

    async def is_renewed():
        address = subnet.addresses[1], second.config["worker"]["port"]
        served = await asyncio.to_thread(ssl.get_server_certificate, address)
        return served in identity.read_text() and served not in before

    await until(is_renewed)
    assert second.daemon_pid() == pid


@pytest.mark.timeout(300)
async def test_a_pool_with_a_token_invites_and_a_failed_join_keeps_its_token(nodes):
    head, old = await nodes.cluster(1, **quick(router=KEYS, **LOCAL))
    engines = pids_of(await head.register("m"))
    token = await invitation(head)

    new = nodes.make("w1", **quick(**LOCAL))
    assert "already has a host with the id 'w1'" in await join(new, token, code=1)
    new.write_config(worker={"host": "0.0.0.0"}, node={"id": "new", "advertise_host": "::1"})
    assert "cannot call this host back" in await join(new, token, code=2)
    new.write_config(**LOCAL)
    await join(new, token)
    await new.start()

    async def is_served(router):
        return (await router.chat("m", headers=AS_CLIENT)).status == 200

    await until(lambda: is_served(new))
    await until(lambda: is_served(head))
    assert pids_of(await head.model("m")) == engines
    assert (await old.get("/info", role="worker")).status == 200

    # A host that gives another's address as its own cannot have its models run there.
    await new.exit(signal.SIGTERM)
    async with calls_as(new) as call:
        manager = head.url("manager").replace("http:", "https:")
        report = (await old.get("/info", role="worker")).json
        report |= {"worker_id": "new", "run": "another", "instances": {}}
        submission = {"origin": "a file", "state_dir": str(new.state_dir), "protocol": PROTOCOL}
        submission["models"] = [{"alias": "smuggled", "fake": True}]
        assert (await call("PUT", f"{manager}/submissions/new", submission)).status == 200
        assert (await call("POST", f"{manager}/workers/register", report)).status == 200

    async def is_found_out():
        return "that of the worker w1" in str((await head.get("/admin/workers")).json)

    await until(is_found_out)
    assert "smuggled" not in {each["model"] for each in await held_on(old)}


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_joined_hosts_serve_people_copy_weights_and_follow_a_restore(nodes, hub, hub_host, tmp_path):
    head, restored = (nodes.make(name, role="router,manager", router=KEYS, **LOCAL) for name in ("head", "restored"))
    a, b = (nodes.make(name, **hub_host(name, host="127.0.0.1")) for name in "ab")
    async with StandInProvider().running() as provider:
        await with_sign_in(head, provider.table, router=KEYS).start()
        tokens = await invitation(head), await invitation(head)
        a.write_config(router={"public_url": a.url()})
        await asyncio.gather(join(a, tokens[0]), join(b, tokens[1]))
        await asyncio.gather(a.start(), b.start())
        await workers_when(head, a="ACTIVE", b="ACTIVE")
        session = await provider.sign_in(a, "ann")
    key = await own_key(a, session)
    assert (await a.get("/admin/workers", headers=session)).error == (403, "forbidden")

    await poold(head, "weights", "pull", "org/open", "--worker", "a")
    assert (await head.post("/admin/models/register", {"alias": "m", "model_name": "org/open", "worker_id": "b"})).json
    await running_on(head, "m", "b")
    assert "Copied org/open from a" in b.log and hub.downloaded.count("model.safetensors") == 1

    first = await a.post("/v1/responses", {"model": "m", "input": "One"}, headers=key)
    chained = await b.post("/v1/responses", {"model": "m", "previous_response_id": first["id"]}, headers=key)
    assert chained.status == 200
    assert (await a.chat("m", headers=session)).text

    async def are_in_the_history():
        return len((await a.get("/admin/requests", headers=AS_ADMIN))["requests"]) == 3

    await until(are_in_the_history)

    # Only a joined host survives to tell what has been revoked since the backup.
    revoked = bearer((await head.post("/admin/keys", {"name": "revoked"}))["key"])
    token = await invitation(head)
    await poold(head, "backup", file := tmp_path / "pool.zip")
    await poold(head, "workers", "forget", "b")
    assert (await a.call("DELETE", "/admin/keys/revoked", headers=AS_ADMIN)).status == 200
    await until(lambda: json.loads((a.state_dir / "hosts.json").read_text())["data"].get("forgotten"))
    await head.exit(signal.SIGTERM)

    restored.write_config()
    await poold(restored, "restore", file)
    await restored.start()
    a.write_config(cluster={"managers": [restored.url("manager")]})
    await poold(a, "restart")
    await workers_when(restored, a="ACTIVE")

    async def are_revoked_again():
        hosts = {each["worker_id"] for each in (await restored.get("/admin/workers"))["workers"]}
        return hosts == {"a"} and (await restored.get("/v1/me", headers=revoked)).status == 401

    await until(are_revoked_again)
    await restored.register("n")
    assert (await a.chat("n", headers=AS_CLIENT)).text
    assert (await a.chat("n", headers=revoked)).status == 401
    async with calls_as(None) as call:
        asked = {"public_key": public_key_of(new_private_key()), "id": "c", "host": "127.0.0.1", "port": 1}
        manager = restored.url("manager").replace("http:", "https:")
        assert (await call("POST", f"{manager}/hosts/join", asked | {"token": token})).error == (403, "forbidden")
