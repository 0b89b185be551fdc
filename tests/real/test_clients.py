"""The official OpenAI and Anthropic clients against real vLLM, through poold."""

import json
import re
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.pool import say
from tests.support.real import ADAPTER, CHAT, EMBED, START_TIMEOUT_S, real_spec
from tests.support.stand_ins import agents
from tests.support.waiting import until

# "Hello world. Good morning.", as spoken by eSpeak NG.
SPEECH = Path(__file__).with_name("hello-world.ogg")
QUESTION = "What is the capital of France?"
BRIEF = {"temperature": 0, "max_tokens": 10}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
async def key(real, request):
    """A key that is named for the test, so that the usage under that name is the test's own."""
    made = await real.post("/admin/keys", {"name": request.node.originalname})
    yield made
    await real.call("DELETE", f"/admin/keys/{made['name']}")
    await real.post("/admin/access/open")


@pytest.fixture
async def client(real, key):
    async with real.openai(key["key"]) as client:
        yield client


@pytest.fixture
async def claude(real, key):
    async with anthropic.AsyncAnthropic(base_url=real.url(), api_key=key["key"], max_retries=0) as client:
        yield client


@pytest.fixture
def counted(real, key):
    async def totals():
        rows = (await real.get(f"/admin/usage?key={key['name']}"))["usage"]
        return tuple(sum(row[field] for row in rows) for field in ("requests", "prompt_tokens", "completion_tokens"))

    return totals


async def test_chat_whole_and_streamed(client, counted):
    whole = await client.chat.completions.create(model=CHAT, messages=say(QUESTION), **BRIEF)
    stream = await client.chat.completions.create(model=CHAT, messages=say(QUESTION), stream=True, **BRIEF)
    chunks = [chunk async for chunk in stream]

    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert not any(chunk.usage for chunk in chunks)
    assert await counted() == (2, 2 * whole.usage.prompt_tokens, 2 * whole.usage.completion_tokens)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
async def test_counting_a_stream_leaves_its_last_events_as_the_engine_sends_them(real, path):
    body = {"model": CHAT, "stream": True, "temperature": 0, "max_tokens": 1}
    body |= {"messages": say(QUESTION)} if "chat" in path else {"prompt": QUESTION}
    direct = await real.post(f"/proxy/{CHAT}{path}", body, role="worker")
    routed = await real.post(path, body)

    varying = re.compile(rb'"id":"[^"]*"|"created":\d+')
    assert routed.body.endswith(b"[DONE]\n\n")
    assert varying.sub(b"", routed.body) == varying.sub(b"", direct.body)


@pytest.mark.both_builds
async def test_a_tool_call_whole_and_streamed(client):
    request = {
        "model": CHAT,
        "messages": say("What is the weather in Paris?"),
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "temperature": 0,
        "max_tokens": 60,
    }
    whole = await client.chat.completions.create(**request)
    async with client.chat.completions.stream(**request) as stream:
        streamed = await stream.get_final_completion()

    for reply in (whole, streamed):
        function = reply.choices[0].message.tool_calls[0].function
        assert function.name == "weather"
        assert json.loads(function.arguments) in ({"city": "Paris"}, {"city": "Rome"})


@pytest.mark.both_builds
async def test_a_tool_call_through_anthropic_and_responses(claude, client):
    question = "What is the weather in Paris?"
    message = await claude.messages.create(
        model=CHAT,
        messages=say(question),
        tools=[{"name": "weather", "input_schema": CITY, "strict": True}],
        tool_choice={"type": "tool", "name": "weather"},
        max_tokens=60,
        extra_body={"temperature": 0},
    )
    response = await client.responses.create(
        model=CHAT,
        input=question,
        tools=[{"type": "function", "name": "weather", "parameters": CITY, "strict": True}],
        tool_choice={"type": "function", "name": "weather"},
        temperature=0,
        max_output_tokens=60,
    )

    use = next(block for block in message.content if block.type == "tool_use")
    assert use.name == "weather" and use.input["city"] in ("Paris", "Rome")
    assert [each.name for each in response.output if each.type == "function_call"] == ["weather"]


async def test_output_follows_a_json_schema(client):
    shape = {"type": "json_schema", "json_schema": {"name": "capital", "schema": CITY, "strict": True}}
    reply = await client.chat.completions.create(
        model=CHAT, messages=say(QUESTION), response_format=shape, temperature=0, max_tokens=60
    )
    assert json.loads(reply.choices[0].message.content) in ({"city": "Paris"}, {"city": "Rome"})


@pytest.mark.both_builds
async def test_responses_whole_and_streamed(client, counted):
    request = {"model": CHAT, "input": QUESTION, "temperature": 0, "max_output_tokens": 10}
    whole = await client.responses.create(**request, store=True)
    events = [event async for event in await client.responses.create(**request, stream=True)]

    assert "Paris" in whole.output_text
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert await counted() == (2, 2 * whole.usage.input_tokens, 2 * whole.usage.output_tokens)
    assert await client.responses.retrieve(whole.id) == whole
    following = await client.responses.create(**request, previous_response_id=events[-1].response.id)
    assert following.usage.input_tokens > whole.usage.total_tokens


@pytest.mark.both_builds
async def test_messages_whole_and_streamed(claude, counted):
    request = {"model": CHAT, "messages": say(QUESTION), "max_tokens": 10, "extra_body": {"temperature": 0}}
    whole = await claude.messages.create(**request)
    async with claude.messages.stream(**request) as stream:
        streamed = await stream.get_final_text()
    count = await claude.messages.count_tokens(model=CHAT, messages=say(QUESTION))

    assert "Paris" in whole.content[0].text
    assert streamed == whole.content[0].text
    assert count.input_tokens == whole.usage.input_tokens
    assert await counted() == (3, 2 * whole.usage.input_tokens, 2 * whole.usage.output_tokens)


async def test_embeddings(client, counted):
    reply = await client.embeddings.create(model=EMBED, input=["a small cat", "a kitten", "tax law"])
    cat, kitten, law = (row.embedding for row in reply.data)

    assert len(cat) == 384
    assert sum(map(float.__mul__, cat, kitten)) > sum(map(float.__mul__, cat, law)) + 0.3
    assert await counted() == (1, reply.usage.prompt_tokens, 0)


async def test_rerank_score_and_the_tokenizer(real):
    documents = ["tax law", "a kitten"]
    ranked = await real.post("/v1/rerank", {"model": EMBED, "query": "a small cat", "documents": documents})
    scored = await real.post("/v1/score", {"model": EMBED, "text_1": "a small cat", "text_2": documents})
    tokens = await real.post("/tokenize", {"model": CHAT, "prompt": QUESTION})
    text = await real.post("/detokenize", {"model": CHAT, "tokens": tokens["tokens"]})

    assert [result["index"] for result in ranked["results"]] == [1, 0]
    assert scored["data"][1]["score"] > scored["data"][0]["score"]
    assert text["prompt"] == QUESTION


@pytest.mark.both_builds
async def test_an_adapter_is_a_model_of_its_own(client):
    request = {"messages": say(QUESTION), "logprobs": True, **BRIEF}
    replies = [await client.chat.completions.create(model=model, **request) for model in (CHAT, ADAPTER)]
    base, tuned = ([token.logprob for token in reply.choices[0].logprobs.content] for reply in replies)

    assert {CHAT, ADAPTER} <= {model.id async for model in client.models.list()}
    assert [reply.model for reply in replies] == [CHAT, ADAPTER]
    assert tuned != pytest.approx(base, abs=0.01)


@pytest.mark.both_builds
async def test_an_engines_refusal_raises_the_right_class(client, claude):
    with pytest.raises(openai.BadRequestError, match="1024"):
        await client.chat.completions.create(model=CHAT, messages=say("word " * 2000))
    with pytest.raises(anthropic.BadRequestError, match="1024"):
        await claude.messages.create(model=CHAT, messages=say("word " * 2000), max_tokens=5)
    with pytest.raises(openai.BadRequestError, match="It is for embeddings"):
        await client.chat.completions.create(model=EMBED, messages=say(QUESTION))
    with pytest.raises(openai.BadRequestError, match="It is for chat, tools"):
        await client.embeddings.create(model=CHAT, input=QUESTION)
    with pytest.raises(anthropic.NotFoundError, match=f"Did you mean '{CHAT}'"):
        await claude.messages.create(model=CHAT + "x", messages=say(QUESTION), max_tokens=5)


async def test_whisper_transcribes(real, client):
    await real.register("whisper", fake=False, wait=False, **real_spec("openai/whisper-tiny"))
    try:
        await real.running("whisper", timeout=START_TIMEOUT_S)
        heard = await client.audio.transcriptions.create(model="whisper", file=SPEECH, language="en", temperature=0)
        assert "good morning" in heard.text.lower()
        with pytest.raises(openai.BadRequestError):
            await client.audio.transcriptions.create(model="whisper", file=("noise.wav", b"not sound"))
    finally:
        await real.call("DELETE", "/admin/models/whisper")
    await real.instance_when("whisper", error=lambda error: isinstance(error, dict))


async def test_the_models_are_described_as_their_engines_are(real):
    cards = {card["id"]: card for card in (await real.get("/v1/models"))["data"]}
    told = {name: (cards[name]["max_model_len"], cards[name]["capabilities"]) for name in (CHAT, ADAPTER, EMBED)}
    assert told == {CHAT: (1024, ["chat", "tools"]), ADAPTER: (1024, ["chat", "tools"]), EMBED: (256, ["embeddings"])}


@pytest.mark.parametrize(
    ("shape", "path", "begun", "too_long"),
    [
        (agents.claude_code, "/v1/messages?beta=true", b"message_start", b'"prompt is too long: 1025 tokens > 1024'),
        (agents.codex, "/v1/responses", b"response.output_item.added", b'"code":"context_length_exceeded"'),
    ],
)
async def test_an_agents_request_is_answered_and_a_prompt_that_is_too_long_is_told_in_its_words(
    real, shape, path, begun, too_long
):
    body, headers = shape(CHAT, "session")
    async with real.session.post(real.url() + path, json=body, headers=headers) as reply:
        assert reply.status == 200, await reply.read()
        await reply.content.readuntil(begun)
        assert not reply.content.at_eof()
    body, headers = shape(CHAT, "session", "one two " * 600)
    refusal = await real.post(path, body, headers=headers)
    assert refusal.status == 400 and too_long in refusal.body, refusal


async def test_a_chat_batch_and_an_embeddings_batch_from_upload_to_results(client, counted):
    async def run(url, bodies):
        requests = [{"custom_id": name, "method": "POST", "url": url, "body": body} for name, body in bodies.items()]
        file = await client.files.create(file="\n".join(map(json.dumps, requests)).encode(), purpose="batch")
        made = await client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")

        async def ended():
            return (batch := await client.batches.retrieve(made.id)).status in ("completed", "failed") and batch

        batch = await until(ended, 300)
        content = await client.files.content(batch.output_file_id)
        return batch, {
            (each := json.loads(line))["custom_id"]: each["response"]["body"] for line in content.iter_lines()
        }

    questions = {"Paris": QUESTION, "Rome": "What is the capital of Italy?", "too long": "one two " * 600}
    chat, answers = await run(
        "/v1/chat/completions",
        {name: {"model": CHAT, "messages": say(text), **BRIEF} for name, text in questions.items()},
    )
    assert [
        name for name in questions if name in answers and name in answers[name]["choices"][0]["message"]["content"]
    ] == ["Paris", "Rome"]
    assert "maximum context length" in (await client.files.content(chat.error_file_id)).text
    embed, vectors = await run("/v1/embeddings", {word: {"model": EMBED, "input": word} for word in ("cat", "dog")})
    assert [len(each["data"][0]["embedding"]) for each in vectors.values()] == [384, 384]
    assert await counted() == (5, chat.usage.input_tokens + embed.usage.input_tokens, chat.usage.output_tokens)
