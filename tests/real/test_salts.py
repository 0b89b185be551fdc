"""Teams do not share vLLM's prefix cache."""

from tests.support.pool import say
from tests.support.real import CHAT
from tests.support.scrape import scrape


async def test_a_key_hits_only_its_own_prefixes(real):
    keys = [{"x-api-key": (await real.post("/admin/keys", {"name": name}))["key"]} for name in ("one", "two")]

    async def total():
        return (await scrape(real, f"/instances/{CHAT}/metrics", "worker"))("vllm:prefix_cache_hits_total")

    async def hits(path, body, headers):
        before, asked = await total(), {"model": CHAT, "max_tokens": 1, "max_output_tokens": 1, "cache_salt": "same"}
        reply = await real.post(path, asked | body, headers=headers)
        assert reply.status == 200, reply
        return await total() > before

    try:
        for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"):
            text = f"{path} " + "the plan " * 100
            body = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}.get(
                path, {"messages": say(text)}
            )
            assert [await hits(path, body, each) for each in (*keys, *keys)] == [False, False, True, True], path
    finally:
        for name in ("one", "two"):
            await real.call("DELETE", f"/admin/keys/{name}")
        await real.post("/admin/access/open")
