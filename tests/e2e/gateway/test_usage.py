"""What is counted, that counting changes no reply, and the audit log."""

import asyncio
import re
import signal
import time

import pytest

from tests.support.pool import say
from tests.support.waiting import until

STREAMS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]


def body_for(path, **fields):
    prompt = {"/v1/completions": {"prompt": "Hello"}, "/v1/responses": {"input": "Hello", "max_output_tokens": 7}}
    return {"model": "a", "max_tokens": 7, **prompt.get(path, {"messages": say("Hello")}), **fields}


@pytest.mark.parametrize("path", STREAMS)
async def test_a_stream_counts_as_the_same_reply_does_whole(pool, make_key, path):
    key = await make_key(pool)
    usage = (await pool.post(path, body_for(path), headers=key.headers))["usage"]
    prompt_tokens = usage.get("prompt_tokens") or usage["input_tokens"]
    assert await key.usage() == {"a": (1, prompt_tokens, 7)}
    await pool.post(path, body_for(path, stream=True), headers=key.headers)
    assert await key.usage() == {"a": (2, 2 * prompt_tokens, 14)}


@pytest.mark.parametrize("path", STREAMS[:2])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": None},
        {"stream_options": None},
        {"stream_options": {"include_usage": False}},
        {"stream_options": {"include_usage": True}},
        {"stream_options": {"continuous_usage_stats": True}},
        {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ],
    ids=str,
)
async def test_counting_changes_no_byte_of_a_stream(pool, make_key, path, fields):
    key, body, same_id = await make_key(pool), body_for(path, stream=True, **fields), {"X-Request-Id": "same"}
    port = (await pool.instance("a"))["port"]
    async with pool.direct("POST", port, path, json=body, headers=same_id) as reply:
        direct = await reply.read()
    routed = await pool.post(path, body, headers=key.headers | same_id)
    assert re.sub(rb'"created":\d+', b"", routed.body) == re.sub(rb'"created":\d+', b"", direct)
    assert (await key.usage())["a"][2] >= 7


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/embeddings", {"input": "one two"}),
        ("/v2/embed", {"texts": ["one two"]}),
        ("/v1/rerank", {"query": "one", "documents": ["usage"]}),
    ],
)
async def test_pooling_routes_count_their_prompts(pool, make_key, path, fields):
    key = await make_key(pool)
    await pool.post(path, {"model": "b", **fields}, headers=key.headers)
    assert await key.usage() == {"b": (1, 2, 0)}


@pytest.mark.parametrize("path", STREAMS)
async def test_hanging_up_is_no_way_round_being_counted(pool, make_key, audited, path):
    key = await make_key(pool)
    stream = await pool.stream("a", path=path, headers=key.headers, max_tokens=99, fake={"token_ms": 20})
    (await stream.read(12)).close()
    await audited(pool, key=key.name, status=499)
    requests, prompt_tokens, completion_tokens = (await key.usage())["a"]
    assert (requests, prompt_tokens > 0, completion_tokens > 0) == (1, True, True)


async def test_leaving_the_queue_costs_no_tokens(pool, make_key, audited):
    key = await make_key(pool)
    holder = await pool.stream("narrow", fake={"hold_after": 1})
    waiting = asyncio.create_task(pool.chat("narrow", headers=key.headers))
    await pool.instance_when("narrow", queued_requests=1)
    waiting.cancel()
    await audited(pool, key=key.name, status=499)
    holder.close()
    assert await key.usage() == {"narrow": (1, 0, 0)}


async def test_usage_is_filtered_and_a_mistyped_filter_is_refused(pool, make_key):
    key = await make_key(pool)
    first_day = time.strftime("%F", time.gmtime())
    for model in ("declared", "a-legal"):
        await pool.chat(model, headers=key.headers)

    async def models(query):
        return sorted(row["model"] for row in (await pool.get(f"/admin/usage?key={key.name}&{query}"))["usage"])

    assert await models(f"since={first_day}") == ["a-legal", "b"]
    assert await models("model=b") == ["b"]
    assert await models("until=2020-01-01") == await models("since=2999-01-01") == []
    assert "Did you mean 'key'" in (await pool.get("/admin/usage?keys=x")).message
    assert (await pool.get("/admin/usage?since=today")).error == (400, "invalid_request")


@pytest.mark.slow
async def test_usage_outlives_routers_and_managers_and_is_counted_once(nodes, make_key):
    head, _ = await nodes.cluster(1)
    router = await nodes(role="router", cluster={"token": nodes.TOKEN, "managers": [head.url("manager")]})
    await head.register("m")
    key = await make_key(router)
    for each in (head, router):
        assert (await each.chat("m", headers=key.headers, max_tokens=5)).text
    await head.exit(signal.SIGTERM)
    assert (await router.chat("m", headers=key.headers, max_tokens=5)).text
    await router.restart(signal.SIGTERM)
    await head.start()

    async def totals():
        await router.get("/admin/usage")
        requests, _, completion_tokens = (await key.usage())["m"]
        return requests >= 3 and (requests, completion_tokens)

    assert await until(totals) == (3, 15)
    await asyncio.gather(head.restart(), router.restart())
    assert await totals() == (3, 15)


async def test_an_inference_call_is_audited_without_its_prompt(pool, make_key, audited):
    key = await make_key(pool)
    await pool.admin("b", "sleep")
    reply = await pool.chat("declared", "a private matter", headers=key.headers, fake={"first_token_ms": 30})
    line = await audited(pool, request_id=reply.headers["X-Request-Id"])

    usage = {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    named = {"key": key.name, "asked": "declared", "model": "b", "instance": reply.headers["X-Poold-Instance"]}
    assert (usage | named | {"status": 200, "error": None}).items() <= line.items()
    assert 0 < line["wake_s"] <= line["queue_s"] < line["ttft_s"] <= line["duration_s"]
    log = (pool.state_dir / "audit.jsonl").read_text()
    assert "private matter" not in log
    assert reply.text not in log


async def test_other_calls_are_audited_on_every_role_but_probes_are_not(pool, audited):
    for role in ("router", "manager", "worker"):
        assert (await pool.get("/health", role=role)).status == 200
    await pool.chat("a", headers={"X-Request-Id": "keyless"})
    await pool.get("/admin/workers", headers={})
    await pool.get("/splits", role="manager")
    await pool.get("/instances/a-legal/status", role="worker")

    await audited(pool, request_id="keyless", status=401, error="invalid_api_key")
    await audited(pool, role="router", path="/admin/workers", status=401)
    await audited(pool, role="manager", method="GET", path="/splits", status=200)
    await audited(pool, role="worker", path="/instances/a-legal/status", status=404)
    assert "/health" not in (pool.state_dir / "audit.jsonl").read_text()


async def test_an_admin_call_whose_caller_leaves_is_audited(pool, audited):
    holder = await pool.stream("narrow", fake={"hold_after": 1})
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pool.admin("narrow", "sleep"), 0.5)
    await audited(pool, path="/admin/models/narrow/sleep", status=499)
    holder.close()
    assert (await pool.chat("narrow")).text
