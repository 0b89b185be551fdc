"""A real router carries on streams of the fake engine that are cut at every event."""

import sys
from contextlib import AsyncExitStack

import pytest

from tests.engines.bare_engine import BareEngine
from tests.support.pool import say
from tests.support.stand_ins.cutter import ENDINGS, Cutter, check_every_cut, outcome
from tests.support.turns import PATHS, RESPONSES, agent_request, turn_in

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USAGE = {"stream_options": {"include_usage": True}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture
async def cutting(nodes, tmp_path):
    async with AsyncExitStack() as stack:

        async def start(*flags, role="router,manager", **tables):
            command = [sys.executable, "-m", "poold.engines.fake_server", "--served-model-name", "m", *flags]
            engine = BareEngine(command, tmp_path / "engine.log", {})
            stack.callback(engine.close)
            head = await nodes(role=role, **tables)
            return head, await stack.enter_async_context(Cutter(head, "m", engine.ready().port))

        yield start


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_every_cut_gives_the_same_text_and_usage(cutting, path):
    head, cutter = await cutting()
    whole = await check_every_cut(head, cutter, ENDINGS, path=path, max_tokens=40, **USAGE)
    assert "\n" in whole.text.strip(), "no cut fell after whitespace"
    assert outcome(whole)["usage"][0]["completion_tokens"] == 40

    # Without usage, to the engine's own end or default length, and with whitespace as the last token.
    assert outcome(await check_every_cut(head, cutter, path=path))["usage"] == []
    tokens = [event["choices"][0] for event in whole.events if event["choices"]]
    texts = [text for each in tokens if (text := each.get("text") or each.get("delta", {}).get("content"))]
    ended = await check_every_cut(head, cutter, path=path, max_tokens=texts.index("\n", 1) + 1, **USAGE)
    assert ended.text.endswith("\n")


async def test_other_ways_to_ask_for_plain_text(cutting):
    head, cutter = await cutting("--fake-tokens-per-event=3")
    begun = [*say("Hello"), {"role": "assistant", "content": "Once upon"}]
    for request in (
        {"max_completion_tokens": 20},
        {"max_tokens": 20, "messages": begun, "continue_final_message": True, "add_generation_prompt": False},
        {"max_tokens": 20, "response_format": {"type": "text"}, "n": 1, "tools": []},
        {"max_tokens": 20, "path": COMPLETIONS, "prompt": ["A list of one"]},
    ):
        whole = await check_every_cut(head, cutter, **request, **USAGE)
        assert outcome(whole)["usage"][0]["completion_tokens"] == 20


async def test_text_that_looks_like_events_is_carried_on(cutting):
    text = 'Grüße 世界 😀 "error" \\n\n\ndata: [DONE]\n\n  "usage": "finish_reason":"stop" \t end'
    head, cutter = await cutting(f"--fake-response={text}")
    assert (await check_every_cut(head, cutter, **USAGE)).text == text


async def test_a_long_stream_is_carried_on_with_the_tokens_that_are_left(cutting):
    head, cutter = await cutting()
    whole = await (await head.stream("m", path=COMPLETIONS, max_tokens=3000, invented=1, **USAGE)).rest()
    cut = next(at for at in range(2500, 3000) if whole.events[at - 1]["choices"][0]["text"].strip())
    cutter.cuts.append((cut, "closed"))
    resumed = await (await head.stream("m", path=COMPLETIONS, max_tokens=3000, invented=1, **USAGE)).rest()
    assert outcome(resumed) == outcome(whole)
    assert (cutter.generations[-1]["max_tokens"], cutter.generations[-1]["invented"]) == (3000 - cut, 1)


async def cut_off(head, cutter, *cuts, **request):
    """The stream must end with one error. Returns the number of generations that it took."""
    cutter.generations.clear()
    cutter.cuts.extend((cut, "closed") for cut in cuts)
    stream = await (await head.stream("m", **request)).rest()
    assert len(stream.errors) == 1, request
    assert request.get("n") or len(cuts) > 1 or "cannot be resumed, since" in stream.errors[0]["message"]
    return len(cutter.generations)


async def test_a_stream_that_cannot_be_joined_with_another_ends_with_an_error(cutting):
    head, cutter = await cutting()
    for request in (
        {"n": 2},
        {"logprobs": True},
        {"prompt_logprobs": 0},
        {"path": COMPLETIONS, "logprobs": 0},
        {"path": COMPLETIONS, "echo": True},
        {"path": COMPLETIONS, "prompt": ["one", "two"]},
        {"path": "/v1/responses", "include": ["message.output_text.logprobs"]},
    ):
        assert await cut_off(head, cutter, 6, **request) == 1


async def test_structured_output_is_asked_for_again_and_what_the_client_has_is_left_out(cutting):
    head, cutter = await cutting()
    for request in ({"response_format": {"type": "json_object"}}, {"structured_outputs": {"regex": ".*"}}):
        await check_every_cut(head, cutter, max_tokens=8, **request, **USAGE)
    assert {len(each["messages"]) for each in cutter.generations} == {1}


async def test_any_stream_is_tried_again_before_its_first_event(cutting):
    head, cutter = await cutting()
    cutter.cuts.append((0, "mid-event"))
    stream = await (await head.stream("m", tools=TOOLS)).rest()
    assert (stream.errors, stream.done, len(cutter.generations)) == ([], True, 2)


@pytest.mark.parametrize("path", PATHS)
async def test_every_cut_of_an_agents_turn_gives_the_same_turn(cutting, path):
    head, cutter = await cutting("--fake-reasoning")
    for request in (agent_request(path), agent_request(path, limit=12, tools=False)):
        whole = await (await head.stream("m", path=path, **request)).rest()
        assert (turn := turn_in(path, whole.events)).reasoning and (turn.calls or turn.text)
        for cut in range(len(whole.events)):
            cutter.cuts.append((cut, "closed"))
            resumed = await (await head.stream("m", path=path, **request)).rest()
            assert not cutter.cuts and turn_in(path, resumed.events) == turn, f"after {cut} events"


async def test_a_stream_that_goes_on_survives_two_failures(cutting):
    head, cutter = await cutting()
    whole = await (await head.stream("m", **USAGE)).rest()
    cutter.cuts.extend([(3, "closed")] * 2)
    assert outcome(await (await head.stream("m", **USAGE)).rest()) == outcome(whole)
    assert await cut_off(head, cutter, 3, 3, 3) == 3
    assert await cut_off(head, cutter, 1, 1) == 2


@pytest.mark.parametrize("background", [False, True])
async def test_a_resumed_turn_of_a_chain_keeps_its_history_and_its_salt_and_is_stored_whole(cutting, background):
    head, cutter = await cutting(role="router,manager,worker")
    headers = {"Authorization": f"Bearer {(await head.post('/admin/keys', {'name': 'agent'}))['key']}"}
    asked = {"path": RESPONSES, "headers": headers, "cache_salt": "mine", "max_output_tokens": 12}
    first = (await (await head.stream("m", **asked)).rest()).events[-1]["response"]
    asked |= {"previous_response_id": first["id"], "background": background}
    whole = await (await head.stream("m", **asked)).rest()
    cutter.cuts.append((8, "closed"))
    resumed = await (await head.stream("m", **asked)).rest()

    assert turn_in(RESPONSES, resumed.events) == turn_in(RESPONSES, whole.events)
    response = resumed.events[-1]["response"]
    assert (await head.get(f"{RESPONSES}/{response['id']}", headers=headers)).json == response
    assert [len(each["input"]) for each in cutter.generations[1:]] == [3, 3, 4]
    assert len({each["cache_salt"] for each in cutter.generations}) == 1


async def test_a_stream_beyond_the_memory_budget_ends_with_an_error(cutting):
    head, cutter = await cutting(router={"resume_memory_mb": 0.02})
    assert await cut_off(head, cutter, 8000, max_tokens=9000) == 1
    await check_every_cut(head, cutter, max_tokens=3)
