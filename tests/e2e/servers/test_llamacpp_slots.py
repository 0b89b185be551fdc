"""A real llama-server reuses a prompt only for the team that has sent it."""

import asyncio

from tests.support.pool import say
from tests.support.programs import program
from tests.support.stand_ins.models.tiny_gguf import write_model

PROMPT = "the secret plan of a team " * 8
BODIES = {
    "/v1/chat/completions": {"messages": say(PROMPT)},
    "/v1/completions": {"prompt": PROMPT},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 2},
    "/v1/messages": {"messages": say(PROMPT)},
}


async def test_teams_find_only_their_own_prompts_in_the_slots(nodes, tmp_path):
    server = program("llama-server", "run scripts/install-llama-cpp")
    node = await nodes(llamacpp={"command": [server, "--threads", "1"]}, teams={"red": {}})
    await node.register("m", fake=False, model_path=str(write_model(tmp_path / "m.gguf", context=4096)))

    async def new_key(name, **fields):
        return {"x-api-key": (await node.post("/admin/keys", {"name": name, **fields}))["key"]}

    async def hits(headers, path="/v1/chat/completions", **fields):
        usage = (await node.post(path, {"model": "m", "max_tokens": 2, **BODIES[path], **fields}, headers=headers))[
            "usage"
        ]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        # What overwrites a slot shares its first token with every prompt.
        return (details["cached_tokens"] if details else usage["cache_read_input_tokens"]) > 5

    red, mate, lone = await new_key("a", team="red"), await new_key("b", team="red"), await new_key("c")
    assert [await hits(each) for each in (red, lone, mate, lone)] == [False, False, True, True]
    for number, path in enumerate(BODIES):
        await hits(red, path)
        other = await new_key(f"other-{number}")
        assert [await hits(other, path), await hits(other, path)] == [False, True], path
    for slot in range(4):
        assert not await hits(await new_key(f"aims-{slot}"), id_slot=slot, cache_prompt=True)
    crowd = [(await new_key(f"crowd-{number}"), path) for number, path in enumerate([*BODIES] * 3)]
    assert not any(await asyncio.gather(*(hits(*each) for each in crowd)))
    assert not await hits(await new_key("several"), n=2)

    await node.call("PATCH", "/admin/models/m", {"shared_cache": True})
    assert [await hits(red), await hits(lone)] == [False, True]
