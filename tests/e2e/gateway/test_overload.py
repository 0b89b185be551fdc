"""Who is served first, who is turned away, and time limits."""

import asyncio

import pytest


async def queue_up(router, worker, keys):
    """One request for each key, which join the line in that order. Returns the keys as they get served."""
    served, tasks = [], []

    async def ask(key):
        reply = await router.chat("narrow", headers=key.headers, fake={"first_token_ms": 30})
        served.append(key)
        return reply

    for place, key in enumerate(keys, 1):
        tasks.append(asyncio.create_task(ask(key)))
        await worker.instance_when("narrow", queued_requests=place)
    return served, tasks


@pytest.mark.parametrize("remote", [False, True], ids=["one host", "two hosts"])
async def test_higher_priority_goes_first_and_equal_keys_take_turns(pool, nodes, make_key, remote):
    router = worker = pool
    if remote:
        router, worker = await nodes.cluster(1, router={"api_keys": ["key-from-the-config"]})
        await router.register("narrow", capacity=1)
    greedy, modest, urgent = await make_key(router), await make_key(router), await make_key(router, priority=5)
    greedy.headers["X-Poold-Priority"] = "99"
    holder = await router.stream("narrow", fake={"hold_after": 1})
    served, tasks = await queue_up(router, worker, [greedy, greedy, greedy, modest, modest, urgent])
    holder.close()
    await asyncio.gather(*tasks)
    assert served == [urgent, greedy, modest, greedy, modest, greedy]


async def test_a_full_queue_turns_away_its_hog_and_a_leaver_frees_a_place(pool, make_key):
    hog, other = await make_key(pool), await make_key(pool)
    holder = await pool.stream("narrow", fake={"hold_after": 1})
    _, tasks = await queue_up(pool, pool, [hog] * 6)
    refused = await pool.chat("narrow", headers=hog.headers)
    assert (refused.error, refused.headers["Retry-After"]) == ((429, "worker_busy"), "1")

    newcomer = asyncio.create_task(pool.chat("narrow", headers=other.headers))
    assert (await tasks.pop()).error == (429, "worker_busy")
    tasks.pop().cancel()
    await pool.instance_when("narrow", queued_requests=5)
    tasks.append(asyncio.create_task(pool.chat("narrow", headers=hog.headers)))
    await pool.instance_when("narrow", queued_requests=6)
    holder.close()
    assert [reply.status for reply in await asyncio.gather(newcomer, *tasks)] == [200] * 6


async def test_waiting_bodies_share_one_budget(nodes):
    models = {alias: {"fake": True, "capacity": 1} for alias in ("m", "n")}
    node = await nodes(router={"max_queued_mb": 1}, models=models)
    holders = [await node.stream(alias, fake={"hold_after": 1}) for alias in models]
    large = {"padding": "x" * 600_000}
    waiting = asyncio.create_task(node.chat("m", **large))
    await node.instance_when("m", queued_requests=1)
    refused = await node.chat("n", **large)
    assert refused.error == (429, "worker_busy")
    assert "max_queued_mb" in refused.message

    holders[0].close()
    assert (await waiting).text
    waiting = asyncio.create_task(node.chat("n", **large))
    await node.instance_when("n", queued_requests=1)
    holders[1].close()
    assert (await waiting).text


async def test_request_timeout_is_an_explicit_error_and_a_model_overrides_it(nodes):
    node = await nodes(
        router={"request_timeout_s": 1},
        models={"m": {"fake": True}, "patient": {"fake": True, "request_timeout_s": 0}},
    )
    await asyncio.gather(node.running("m"), node.running("patient"))
    unlimited = await node.stream("patient", fake={"hold_after": 1})
    paths = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
    streams = [await node.stream("m", path=path, max_tokens=9, fake={"hold_after": 1}) for path in paths]
    whole = await node.chat("m", fake={"hold_after": 0})

    assert whole.error == (504, "request_timeout")
    assert "request_timeout_s (1 s)" in whole.message
    for stream in streams:
        assert [error["code"] for error in (await stream.rest()).errors] == ["request_timeout"]
    await node.engine_when("m", running=0, aborted=4)
    await node.release("patient")
    assert (await unlimited.rest()).errors == []
