"""`tpm` holds against concurrency and against hanging up, and is fair to those who ask for much and use little."""

import asyncio
import base64
import re

import pytest

from tests.support.waiting import until


@pytest.fixture
async def node(nodes):
    return await nodes(models={"m": {"fake": True}, "brief": {"fake": True, "fake_response": "Yes."}})


async def key(node, name, tpm):
    return {"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name, 'tpm': tpm}))['key']}"}


async def charged(node, name, requests):
    async def counted():
        rows = (await node.get(f"/admin/usage?key={name}"))["usage"]
        return sum(row["requests"] for row in rows) == requests and rows

    return sum(row["completion_tokens"] for row in await until(counted))


async def test_many_requests_at_once_get_the_allowance_and_one_reply_more(node):
    for tpm, served in ((1000, 1), (5000, 3)):
        headers = await key(node, f"k{tpm}", tpm)
        replies = await asyncio.gather(*(node.chat("m", headers=headers, max_tokens=2000) for _ in range(40)))
        assert sorted(each.status for each in replies) == [200] * served + [429] * (40 - served)
        assert await charged(node, f"k{tpm}", served) == 2000 * served

    headers = await key(node, "generous", 3000)
    replies = await asyncio.gather(*(node.chat("brief", headers=headers, max_tokens=32_000) for _ in range(40)))
    assert [each.status for each in replies] == [200] * 40

    headers = await key(node, "looker", 30_000)
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(bytes(112_000))}"}}
    held = await node.stream("m", [image], headers=headers, max_tokens=10, fake={"hold_after": 1})
    assert int(held.response.headers["x-ratelimit-remaining-tokens"]) > 28_000
    assert (await node.chat("m", headers=headers)).text
    held.close()


@pytest.mark.parametrize("remote", [False, True], ids=["one host", "two hosts"])
@pytest.mark.slow
async def test_a_client_that_hangs_up_is_charged_about_what_was_generated(nodes, remote):
    router, worker = await nodes.cluster(1) if remote else [await nodes()] * 2
    await router.register("m")

    async def generated():
        page = (await worker.get("/instances/m/metrics", role="worker")).body
        return float(re.search(rb"^vllm:generation_tokens_total\S* (\S+)", page, re.MULTILINE)[1])

    async def reaches(count):
        return await generated() >= count

    headers, before = await key(router, "whole", 1_000_000), await generated()
    for _ in range(2):
        goal = await generated() + 1500
        asking = [
            asyncio.create_task(router.chat("m", headers=headers, max_tokens=50_000, fake={"token_ms": 2}))
            for _ in range(2)
        ]
        await until(lambda goal=goal: reaches(goal))
        for each in asking:
            each.cancel()
        await worker.engine_when("m", running=0)
    assert await charged(router, "whole", 4) == pytest.approx(await generated() - before, rel=0.25)

    headers, before = await key(router, "late", 1_000_000), await generated()
    stream = await router.stream("m", headers=headers, max_tokens=40_000)
    await until(lambda: reaches(before + 10_000))
    stream.close()
    await worker.engine_when("m", running=0)
    assert await charged(router, "late", 1) == pytest.approx(await generated() - before, rel=0.25)
