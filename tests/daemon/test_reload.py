"""Reloading a real daemon's config, by SIGHUP and by the admin route."""

import asyncio
import signal
import ssl
import sys

import aiohttp
import pytest
import trustme

from tests.support.waiting import alive, free_port, until

FAKE = {"fake": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def reload(node, **changes):
    admin = node.headers("/admin")
    node.write_config(**changes)
    return await node.post("/admin/reload", headers=admin)


async def pid_of(node, alias):
    return (await node.running(alias))["instances"][0]["pid"]


async def test_sighup_changes_only_the_models_that_differ(nodes):
    node = await nodes(models={"same": FAKE, "tuned": FAKE, "changed": FAKE, "gone": FAKE})
    pids = {alias: await pid_of(node, alias) for alias in node.config["models"]}
    stream = await node.stream("same", max_tokens=30, fake={"token_ms": 30})

    del node.config["models"]["gone"]
    node.write_config(
        models={"tuned": {"capacity": 3}, "changed": {"fake_response": "new"}, "added": FAKE},
        splits={"either": {"targets": {"changed": 1}}},
    )
    node.process.send_signal(signal.SIGHUP)

    await until(lambda: not alive(pids["gone"]) and not alive(pids["changed"]))
    await node.running("added")
    await node.instance_when("tuned", capacity=3)
    assert (await node.chat("either")).text == "new"
    assert [await pid_of(node, alias) for alias in ("same", "tuned")] == [pids["same"], pids["tuned"]]
    assert (await stream.rest()).done and not stream.errors
    assert "Changed: models.tuned, models.changed, models.gone, models.added, splits.either." in node.log


async def test_settings_take_hold_at_once(nodes):
    node = await nodes(
        router={"api_keys": ["old"], "admin_key": "old-admin"},
        cluster={"token": "token"},
        worker={"simulated_gpus": [24]},
        models={"m": FAKE | {"memory_gib": 4}, "placed": FAKE | {"labels": {"rack": "a"}, "runtime": "new"}},
    )
    pid = await pid_of(node, "m")
    await node.model_when("placed", lambda model: model["status"] == "PENDING")

    reply = await reload(
        node,
        router={"api_keys": ["new"], "admin_key": "new-admin", "max_body_mb": 0.001},
        worker={"labels": {"rack": "a"}},
        vllm={"runtimes": {"new": {"python": sys.executable}}},
        sleep={"level1_after_s": 0.2},
    )

    assert (reply["needs_restart"], reply["refused"]) == ([], [])
    assert (await node.chat("m", headers=bearer("old"))).error == (401, "invalid_api_key")
    assert (await node.get("/admin/models", headers=bearer("old-admin"))).error == (401, "invalid_api_key")
    assert (await node.chat("m")).text
    assert (await node.chat("m", "long" * 1000)).error == (413, "request_too_large")
    await node.running("placed")
    await node.instance_when("m", sleep_level=1, pid=pid)


async def test_a_bad_file_changes_nothing(nodes):
    node = await nodes(router={"api_keys": ["old"]}, models={"m": FAKE})
    pid = await pid_of(node, "m")
    valid_part = node.config_file.read_text().replace('"old"', '"new"').replace("models.m", "models.other")

    for rest, cause in [
        ("[sleep]\nlevel1_after = 3", "Did you mean 'level1_after_s'?"),
        ("[sleep", "is not valid TOML"),
        ("[models.x]\nfake = true\ncapacity = 0", "models.x.capacity must be above 0"),
        (None, "No such file"),
    ]:
        node.config_file.write_text(valid_part + rest) if rest else node.config_file.unlink()
        reply = await node.post("/admin/reload")
        assert reply.error == (400, "invalid_request")
        assert cause in reply.message and str(node.config_file) in reply.message
    node.process.send_signal(signal.SIGHUP)
    await until(lambda: node.log.count("The config was not reloaded") == 5)

    assert (await node.chat("m", headers=bearer("old"))).text
    assert await pid_of(node, "m") == pid


async def test_keys_that_need_a_restart_are_named_until_they_are_put_back(nodes):
    node = await nodes()
    url, port = node.url(), node.config["router"]["port"]

    async def reload_with(**changes):
        node.write_config(**changes)
        async with node.session.post(f"{url}/admin/reload", headers=bearer("admin")) as response:
            reply = await response.json()
        return reply["applied"], reply["needs_restart"]

    assert await reload_with(router={"port": free_port(), "queue_timeout_s": 5}) == (
        ["router.queue_timeout_s"],
        ["router.port"],
    )
    assert await reload_with() == ([], ["router.port"])
    assert await reload_with(router={"port": port}) == ([], [])
    assert await reload_with(router={"admin_key": "admin"}) == (
        ["router.admin_key"],
        ["cluster.token (it follows router.admin_key)"],
    )


async def test_a_reload_cannot_open_a_router_that_listens_beyond_loopback(nodes):
    router = {"host": "0.0.0.0", "api_keys": ["key"], "admin_key": "admin"}
    node = await nodes(router=router, node={"advertise_host": "127.0.0.1"})

    # The new host would make keys needless, but only after a restart.
    reply = await reload(node, router={"host": "127.0.0.1", "api_keys": []})

    assert "router.api_keys" in reply.message
    assert (await node.get("/v1/models")).error == (401, "invalid_api_key")


async def test_a_definition_that_the_pool_refuses_is_reported(nodes):
    node = await nodes()
    await node.register("m", min_replicas=0, wait=False)

    reply = await reload(node, models={"m": FAKE | {"capacity": 2}})

    assert "defines that name differently" in reply["refused"][0]


async def test_a_renewed_certificate_is_served(nodes, tmp_path):
    pem = tmp_path / "host.pem"

    def issue():
        authority, trusting = trustme.CA(), ssl.create_default_context()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.configure_trust(trusting)
        return trusting

    first = issue()
    node = nodes.make(tls={"cert": str(pem), "key": str(pem)})
    node.ssl = first
    await node.start()
    pem.write_text("half a certificate")
    assert "tls.cert" in (await node.post("/admin/reload")).message

    second = issue()
    assert (await node.post("/admin/reload")).status == 200

    async with aiohttp.ClientSession() as session:
        assert (await session.get(f"{node.url()}/health", ssl=second)).status == 200
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await session.get(f"{node.url()}/health", ssl=first)


async def test_reloads_at_once_each_get_an_answer(nodes):
    node = await nodes()
    node.write_config(sleep={"min_awake_s": 1})

    replies = await asyncio.gather(*(node.post("/admin/reload") for _ in range(5)))

    assert sorted(reply["applied"] for reply in replies) == [[]] * 4 + [["sleep.min_awake_s"]]
