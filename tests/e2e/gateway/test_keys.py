"""API keys: what they allow, their limits, and where their secrets never go."""

import asyncio
import signal
import time

import pytest
from yarl import URL

from tests.support.waiting import until


async def test_a_key_sees_and_uses_only_its_models(pool, make_key):
    key = await make_key(pool, models=["a-legal", "declared"])
    listed = await pool.get("/v1/models", headers=key.headers)
    assert [card["id"] for card in listed["data"]] == ["a-legal", "declared"]
    assert (await pool.get("/v1/models/b", headers=key.headers)).error == (404, "model_not_found")
    for model in ("a-legal", "declared"):
        assert (await pool.chat(model, headers={"x-api-key": key.secret})).text
    for model in ("a", "a-medical", "b", "absent"):
        assert (await pool.chat(model, headers=key.headers)).error == (403, "forbidden")
    assert (await pool.get("/admin/keys", headers=key.headers)).error == (401, "invalid_api_key")


@pytest.mark.parametrize("second", [rb'"model"', rb'"mod\u0065l"'])
async def test_the_model_that_is_checked_is_the_one_that_the_engine_reads(pool, make_key, second):
    key = await make_key(pool, models=["a"])
    body = b'{"model": "a", "prompt": "Hello", %b: "a-legal"}' % second
    assert (await pool.post("/v1/completions", data=body, headers=key.headers)).error == (403, "forbidden")


async def test_a_key_expires(pool, make_key):
    lasting, past = await make_key(pool, expires_at="2999-01-01"), await make_key(pool, expires_at=time.time() - 1)
    assert (await pool.chat("a", headers=lasting.headers)).text
    refused = await pool.chat("a", headers=past.headers)
    assert refused.error == (401, "invalid_api_key")
    assert "expired" in refused.message


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"name": "admin"}, 409, "name"),
        ({"name": "config:1"}, 409, "name"),
        ({"name": "two words"}, 400, "name"),
        ({"name": "k", "rpm": 0}, 400, "rpm"),
        ({"name": "k", "models": "a"}, 400, "models"),
        ({"name": "k", "modles": ["a"]}, 400, "modles"),
        ({"name": "k", "expires_at": "tomorrow"}, 400, "expires_at"),
        ({"name": "k", "expires_at": 1_900_000_000_000}, 400, "expires_at"),
    ],
)
async def test_a_bad_key_is_refused_by_field(pool, fields, status, param):
    reply = await pool.post("/admin/keys", fields)
    assert (reply.status, reply["error"]["param"]) == (status, param)


async def test_a_name_is_given_once_even_to_callers_at_the_same_moment(pool):
    replies = await asyncio.gather(*(pool.post("/admin/keys", {"name": "team/wanted"}) for _ in range(5)))
    assert sorted(reply.status for reply in replies) == [200, 409, 409, 409, 409]
    assert (await pool.call("DELETE", "/admin/keys/team%2Fwanted")).status == 200
    assert (await pool.call("DELETE", "/admin/keys/team%2Fwanted")).error == (404, "not_found")


async def test_requests_per_minute(pool, make_key):
    key, other = await make_key(pool, rpm=2), await make_key(pool, rpm=2)
    replies = await asyncio.gather(*(pool.chat("a", headers=key.headers) for _ in range(5)))
    served = [reply for reply in replies if reply.status == 200]
    assert sorted(reply.headers["x-ratelimit-remaining-requests"] for reply in served) == ["0", "1"]
    for reply in (reply for reply in replies if reply not in served):
        assert reply.error == (429, "rate_limit_exceeded")
        assert reply.headers["x-ratelimit-limit-requests"] == "2"
        assert 1 <= int(reply.headers["Retry-After"]) <= 30
        assert 30 <= float(reply.headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 60
    assert (await pool.chat("a", headers=other.headers)).text


async def test_tokens_per_minute_count_what_a_stream_generated(pool, make_key):
    key = await make_key(pool, tpm=100)
    stream = await (await pool.stream("a", headers=key.headers, max_tokens=300)).rest()
    assert stream.response.headers["x-ratelimit-limit-tokens"] == "100"
    refused = await pool.chat("a", headers=key.headers)
    assert refused.error == (429, "rate_limit_exceeded")
    assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert int(refused.headers["Retry-After"]) > 60


async def test_a_request_that_the_engine_refuses_costs_no_tokens(pool, make_key):
    key = await make_key(pool, tpm=100)
    assert (await pool.chat("a", "word " * 1000, headers=key.headers, temperature=-1)).status == 400
    assert (await pool.chat("a", headers=key.headers)).text


async def test_a_key_reaches_no_engine_log_or_file(pool, make_key, audited):
    key = await make_key(pool)
    forged = {"x-api-key": key.secret, "Cookie": key.secret, "X-Vllm-Priority": "-9", "X-Poold-Priority": "9"}
    assert (await pool.chat("a", headers=key.headers | forged)).text
    seen = (await pool.engine("a"))["last"]["headers"]
    assert set(seen) == {"host", "content-length", "content-type", "x-request-id"}

    # The ways in which people misplace a key.
    await pool.call("DELETE", f"/admin/keys/{key.secret}")
    await pool.get(f"/v1/models?api_key={key.secret}")
    await pool.chat(key.secret)
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(pool.url()).port)
    writer.write(f"GET /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key.secret}\r\r\n\r\n".encode())
    assert b" 400 " in await reader.readline()
    writer.close()

    await pool.get("/v1/models/the-last-call")
    await audited(pool, path="/v1/models/the-last-call")
    listed = await pool.get("/admin/keys")
    assert key.secret.encode() not in listed.body
    assert next(each["hint"] for each in listed["keys"] if each["name"] == key.name) == key.secret[-4:]
    files = [path for path in pool.folder.rglob("*") if path.is_file() and path.suffix != ".tmp"]
    assert [path for path in files if key.secret.encode() in path.read_bytes()] == []


async def test_the_first_key_closes_an_open_router_and_a_revoked_one_never_passes(nodes, make_key):
    node = await nodes()
    assert (await node.get("/v1/models", headers={"Authorization": "Bearer anything"})).status == 200
    key = await make_key(node)
    assert (await node.get("/v1/models")).error == (401, "invalid_api_key")
    await node.restart()
    assert (await node.get("/v1/models", headers=key.headers)).status == 200
    await node.call("DELETE", f"/admin/keys/{key.name}")
    assert (await node.get("/v1/models", headers=key.headers)).error == (401, "invalid_api_key")


@pytest.mark.slow
async def test_two_routers_share_keys_and_usage_and_limits(nodes, make_key):
    head, _ = await nodes.cluster(1, router={"api_keys": ["key-from-the-config"]})
    joining = {"token": nodes.TOKEN, "managers": [head.url("manager")]}
    second = await nodes(role="router", cluster=joining, router={"api_keys": ["key-from-the-config"]})
    await head.register("m")
    key, kept = await make_key(head, rpm=1), await make_key(head)

    async def status_at(router, key):
        return (await router.get("/v1/models/m", headers=key.headers)).status

    async def second_says(status, key):
        return await status_at(second, key) == status

    await until(lambda: second_says(200, kept))
    assert [(await router.chat("m", headers=key.headers)).status for router in (second, head)] == [200, 429]
    assert (await second.chat("m", headers=kept.headers)).text

    async def both_counted():
        return [(await each.usage()).get("m", [0])[0] for each in (key, kept)] == [1, 1]

    await until(both_counted)
    await head.call("DELETE", f"/admin/keys/{key.name}")
    assert await status_at(head, key) == 401
    await until(lambda: second_says(401, key), timeout=2)

    await second.exit(signal.SIGTERM)
    await head.exit(signal.SIGKILL)
    await second.start()
    assert [await status_at(second, each) for each in (key, kept)] == [401, 200]
    assert (await second.chat("m", headers=kept.headers)).text
