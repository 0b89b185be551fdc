"""Prompts stay where the operator meant them to: on the site, and in their team's own cache."""

import json

import pytest

from poold.router.stages.send import _derived
from tests.auth.test_roles import key
from tests.e2e.servers.test_remote import Service
from tests.support.waiting import until


@pytest.fixture
async def service(aiohttp_server, pool):
    made = Service()
    made.url = str((await aiohttp_server(made.app)).make_url("/v1"))
    await pool.register("paid", fake=False, engine="remote", url=made.url, aliases=["cloud"], paths=["/v1/x"])
    return made


async def new_key(node, name, **fields):
    return key((await node.post("/admin/keys", {"name": name, **fields}))["key"])


async def batch_of(node, headers, model):
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"model": model, "prompt": "Hi"}}
    async with node.openai(headers["Authorization"].split()[1]) as client:
        file = await client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        batch = await client.batches.create(input_file_id=file.id, endpoint=line["url"], completion_window="24h")

    async def ended():
        status = (await node.get(f"/v1/batches/{batch.id}", headers=headers))["status"]
        return status in ("completed", "failed") and status

    return await until(ended)


async def test_no_way_leads_a_confined_prompt_to_a_remote_service(pool, service):
    await pool.register("m", fallbacks=["cloud"])
    for name, targets in {"mixed": {"m": 1, "paid": 99}, "away": {"cloud": 1, "m": 0}}.items():
        await pool.call("PUT", f"/admin/splits/{name}", {"targets": targets})
    await pool.call("PUT", "/admin/teams/home", {"local_only": True})
    await pool.call("PUT", "/admin/teams/few", {"models": ["m"]})
    confined = [
        (await new_key(pool, "own", local_only=True, models=["m", "paid", "mixed", "away"]), ["m", "mixed"]),
        (await new_key(pool, "by-team", team="home"), ["m", "mixed"]),
        (await new_key(pool, "by-list", team="few", models=["m", "paid"]), ["m"]),
    ]
    for headers, allowed in confined:
        assert [card["id"] for card in (await pool.get("/v1/models", headers=headers))["data"]] == allowed
        for name in allowed * 3:
            assert (await pool.chat(name, headers=headers))["model"] == "m"
        for name in ("paid", "paid:latest", "cloud", "away"):
            assert (await pool.chat(name, headers=headers)).error == (403, "forbidden")
        assert (await pool.post("/upstream/cloud/v1/x", {}, headers=headers)).status == 403
        assert await batch_of(pool, headers, "away") == "failed"
    await pool.admin("m", "stop")
    for headers, _ in confined:
        assert (await pool.chat("m", headers=headers)).status == 503
    assert service.calls == []
    assert (await pool.chat("m", headers=key("client"))).text == "paid"
    assert "cache_salt" not in service.calls[0][2]


async def test_a_remote_model_that_is_becoming_local_gets_no_confined_prompt(pool, service):
    local = {"engine": "vllm", "url": None, "paths": None, "fake": True, "args": ["--fake-start-s", "1"]}
    headers = await new_key(pool, "own", local_only=True)
    assert (await pool.call("PATCH", "/admin/models/paid", local)).status == 200
    assert (await pool.chat("paid", headers=headers)).text != "paid"
    assert service.calls == []


async def test_each_team_and_each_lone_key_has_a_salt_that_it_cannot_leave(pool):
    await pool.register("m", paths=["/v1/completions"])

    async def last_salt():
        return (await pool.engine("m"))["last"]["body"].get("cache_salt")

    async def salt(headers, path="/v1/completions", **fields):
        body = {"model": "m", "prompt": "Hi", "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
        assert (await pool.post(path, body | {"max_tokens": 2} | fields, headers=headers)).status == 200
        return await last_salt()

    red, blue, lone = key("client"), await new_key(pool, "b", team="blue"), await new_key(pool, "lone")
    salts = [await salt(each) for each in (red, blue, lone, await new_key(pool, "other"), key("the-admin-key"))]
    assert len(set(salts)) == 5
    assert salts[-1] is None
    assert salts[0] != _derived("", "team red")
    for path in (
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/upstream/m/v1/completions",
    ):
        assert await salt(key("viewer"), path) == salts[0]
        assert await salt(blue, path, cache_salt=salts[0]) != salts[0]
    assert await salt(red, stream=True) == salts[0]
    assert await salt(red, cache_salt="mine") not in (*salts, await salt(blue, cache_salt="mine"))
    assert (await batch_of(pool, blue, "m"), await last_salt()) == ("completed", salts[1])
    assert await salt(key((await pool.post("/admin/keys/lone/rotate"))["key"])) == salts[2]

    await pool.call("PATCH", "/admin/models/m", {"shared_cache": True})
    assert [await salt(red), await salt(blue, cache_salt="mine")] == [None, "mine"]
