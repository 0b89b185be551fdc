"""What poold relies on in vLLM, asked of the fake engine, the CPU build and the official wheel alike.

The tests share one engine of each kind, and the last one kills it.
"""

import http.client
import json
import select
import sys

import pytest

from poold.engines.vllm.install import release_of
from tests.engines.bare_engine import BareEngine, wait_for
from tests.support.programs import VLLM_BUILDS
from tests.support.real import NO_WORKER_PROCESS, ONE_THREAD

pytestmark = pytest.mark.timeout(420)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [
    *("--served-model-name", "m", "other"),
    "--max-model-len=1024",
    "--gpu-memory-utilization=0.15",
    "--kv-cache-memory-bytes=200000000",
    "--enforce-eager",
    "--dtype=float32",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
]
ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "1",
    **ONE_THREAD,
    **NO_WORKER_PROCESS,
}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
STORY = [{"role": "user", "content": "Write a very long story."}]
ASK = {"model": "m", "temperature": 0, "messages": STORY, "max_tokens": 4}
PROMPT = {"model": "m", "temperature": 0, "prompt": "Once upon a time"}
# vLLM ignores the field "fake", and is slow by itself.
SLOW = {"fake": {"token_ms": 50}, "ignore_eos": True}
LONG = ASK | SLOW | {"max_tokens": 900}


REAL = [
    pytest.param(each, marks=[pytest.mark.vllm, pytest.mark.xdist_group(f"contract-{each}")]) for each in VLLM_BUILDS
]


@pytest.fixture(scope="module", params=[pytest.param("fake", marks=pytest.mark.xdist_group("contract-fake")), *REAL])
def engine(request, tmp_path_factory):
    if request.param == "fake":
        command = [sys.executable, "-m", "poold.engines.fake_server", "--model", MODEL]
    else:
        command = [VLLM_BUILDS[request.param](), "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
    engine = BareEngine([*command, *FLAGS], tmp_path_factory.mktemp("engine") / "log", ENV)
    try:
        yield engine.ready(timeout=360)
    finally:
        engine.close()


def answer(engine, **changes):
    return engine.ok(CHAT, ASK | changes)["choices"][0]["message"]["content"]


def is_from(engine, version):
    return release_of(engine.ok("/version")["version"]) >= release_of(version)


def is_silent(connection):
    return not select.select([connection.sock], [], [], 0.5)[0]


def continuing(text):
    messages = [*STORY, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def test_it_names_its_models_and_version(engine):
    cards = [(card["id"], card["root"], card["max_model_len"]) for card in engine.ok("/v1/models")["data"]]
    assert cards == [("m", MODEL, 1024), ("other", MODEL, 1024)]
    assert engine.ok("/version")["version"].split(".")[1].isdigit()
    assert engine.call("/nowhere") == (404, {"detail": "Not Found"})


def test_chat_replies_under_the_first_name_and_the_request_id(engine):
    reply = engine.ok(CHAT, ASK | {"model": "other"}, {"X-Request-Id": "abc"})
    assert (reply["id"], reply["object"], reply["model"]) == ("chatcmpl-abc", "chat.completion", "m")
    [choice] = reply["choices"]
    assert (choice["message"]["role"], choice["finish_reason"]) == ("assistant", "length")
    usage = reply["usage"]
    assert usage["completion_tokens"] == usage["total_tokens"] - usage["prompt_tokens"] == 4


def test_a_chat_stream_opens_with_the_role_and_has_no_usage(engine):
    *chunks, done = engine.stream(CHAT, ASK)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert done == "[DONE]"
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}
    assert choices[-1]["finish_reason"] == "length"
    assert choices[-1]["delta"]["content"]
    assert "".join(choice["delta"]["content"] for choice in choices) == answer(engine)
    assert not any("usage" in chunk for chunk in chunks)


def test_events_are_compact_json(engine):
    text = engine.ok(CHAT, ASK | {"stream": True})
    assert text.startswith('data: {"id":"chatcmpl-')
    assert '"finish_reason":null' in text
    assert text.endswith("}\n\ndata: [DONE]\n\n")


def test_a_chat_with_no_limit_stops_by_itself(engine):
    *_, last, _ = engine.stream(CHAT, {"temperature": 0, "messages": [{"role": "user", "content": "Hi"}]})
    assert last["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(("path", "body"), [(CHAT, ASK), (COMPLETIONS, PROMPT | {"max_tokens": 4})])
def test_usage_comes_in_a_last_chunk_without_choices(engine, path, body):
    *chunks, last, _ = engine.stream(path, body | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    assert not any(chunk.get("usage") for chunk in chunks)


def test_several_choices(engine):
    *chunks, _ = engine.stream(CHAT, ASK | {"n": 2, "temperature": 0.1})
    ended = [choice["index"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
    assert sorted(ended) == [0, 1]


def test_a_streamed_tool_call(engine):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    function = {"name": "weather", "strict": True, "parameters": schema | {"additionalProperties": False}}
    tools = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    *chunks, _ = engine.stream(CHAT, ASK | tools | {"max_tokens": 80})
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert (calls[0]["type"], calls[0]["function"]["name"]) == ("function", "weather")
    assert json.loads("".join(call["function"].get("arguments", "") for call in calls))["city"] == "Paris"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_completions_default_to_16_tokens_and_continue(engine):
    reply = engine.ok(COMPLETIONS, PROMPT)
    assert (reply["object"], reply["usage"]["completion_tokens"]) == ("text_completion", 16)
    head = engine.ok(COMPLETIONS, PROMPT | {"max_tokens": 4})["choices"][0]["text"]
    assert head == head.rstrip()
    tail = engine.ok(COMPLETIONS, PROMPT | {"prompt": PROMPT["prompt"] + head, "max_tokens": 12})
    assert head + tail["choices"][0]["text"] == reply["choices"][0]["text"]


def test_a_reply_ends_where_the_context_does(engine):
    reply = engine.ok(COMPLETIONS, PROMPT | {"prompt": " a" * 1022, "max_tokens": 100, "ignore_eos": True})
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 1024)


def test_a_chat_continues_from_partial_text(engine):
    head = answer(engine).rstrip()
    before = engine.ok("/tokenize", {"model": "m", "messages": STORY})["count"]
    used = engine.ok("/tokenize", {"model": "m"} | continuing(head))["count"] - before
    assert 0 < used <= 4
    assert head + answer(engine, **continuing(head), max_tokens=10 - used) == answer(engine, max_tokens=10)


def test_the_tokenizer_agrees_with_usage(engine):
    count = engine.ok(CHAT, ASK)["usage"]["prompt_tokens"]
    assert engine.ok("/tokenize", {"model": "m", "messages": STORY})["count"] == count
    assert engine.ok("/v1/messages/count_tokens", {"model": "m", "messages": STORY})["input_tokens"] == count
    ids = engine.ok("/tokenize", PROMPT)["tokens"]
    assert engine.ok("/detokenize", {"model": "m", "tokens": ids}) == {"prompt": PROMPT["prompt"]}


def test_responses(engine):
    body = {"model": "m", "temperature": 0, "input": STORY[0]["content"], "max_output_tokens": 4}
    reply = engine.ok("/v1/responses", body)
    assert (reply["status"], reply["usage"]["output_tokens"]) == ("incomplete", 4)
    assert reply["output"][0]["content"][0]["text"] == answer(engine)
    events = list(engine.stream("/v1/responses", body))
    assert list(dict.fromkeys(event["type"].removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        "incomplete" if is_from(engine, "0.36") else "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["response"]["usage"]["output_tokens"] == 4


def test_messages(engine):
    reply = engine.ok("/v1/messages", ASK)
    assert reply["content"] == [{"type": "text", "text": answer(engine)}]
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 4)
    events = list(engine.stream("/v1/messages", ASK))
    assert list(dict.fromkeys(event["type"] for event in events)) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[-2]["usage"] == reply["usage"]
    status, reply = engine.call("/v1/messages", ASK | {"model": "nobody"})
    kind = "not_found_error" if is_from(engine, "0.36") else "NotFoundError"
    assert (status, reply["type"], reply["error"]["type"]) == (404, "error", kind)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        pytest.param(ASK | {"model": "nobody"}, 404, id="unknown model"),
        pytest.param(b'{"mo', 400, id="broken JSON"),
        pytest.param(ASK | {"messages": 3}, 400, id="wrong type"),
        pytest.param(ASK | {"temperature": "hot"}, 400, id="wrong number"),
        pytest.param(ASK | {"max_tokens": 0}, 400, id="no tokens"),
        pytest.param(ASK | {"max_tokens": 1025}, 400, id="too many tokens"),
        pytest.param(ASK | continuing("a " * 2000) | {"stream": True}, 400, id="long prompt"),
        pytest.param(ASK | {"stream_options": {"include_usage": True}}, 400, id="options with no stream"),
        pytest.param(ASK | continuing("a") | {"add_generation_prompt": True}, 400, id="continue and begin"),
    ],
)
def test_errors(engine, body, status):
    got, reply = engine.call(CHAT, body)
    assert got == reply["error"]["code"] == status
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_metrics_count_tokens(engine):
    names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_queries_total"]
    before = [engine.metric(name) for name in names]
    usage = engine.ok(CHAT, ASK)["usage"]
    after = [before[0] + usage["prompt_tokens"], before[1] + 4, before[2] + usage["prompt_tokens"]]
    wait_for(lambda: [engine.metric(name) for name in names] == after)
    assert engine.metric("prefix_cache_hits_total") <= after[2]
    assert engine.metric("num_requests_waiting") == 0
    assert engine.metric("kv_cache_usage_perc") <= 1


@pytest.mark.parametrize("stream", [True, False])
def test_closing_the_connection_aborts_the_generation(engine, stream):
    before = engine.metric("generation_tokens_total")
    connection = engine.send(CHAT, LONG | {"stream": stream})
    wait_for(lambda: engine.metric("num_requests_running") == 1)
    connection.close()
    answer(engine)  # vLLM updates its metrics only when it has work.
    wait_for(lambda: engine.metric("num_requests_running") == 0)
    assert engine.metric("generation_tokens_total") - before < LONG["max_tokens"]


def test_an_idle_connection_is_closed(engine):
    connection = engine.send("/health")
    connection.getresponse().read()
    connection.sock.settimeout(30)
    assert connection.sock.recv(1) == b""


def test_sleep_aborts_requests_and_a_request_to_a_sleeper_waits_for_the_wake(engine):
    stream = engine.stream(CHAT, LONG)
    next(stream)
    assert engine.ok("/sleep", {"level": 2}) == {"status": "sleeping", "level": 1}
    *_, last, done = stream
    assert (last["choices"][0]["finish_reason"], done) == ("abort", "[DONE]")
    assert engine.ok("/sleep?level=2", {}) == {"status": "sleeping", "level": 2}

    held = engine.send(CHAT, ASK)
    assert is_silent(held)
    assert engine.call("/health")[0] == 200
    for _ in range(2):
        assert engine.ok("/wake_up", {})["status"] == "awake"
    assert json.load(held.getresponse())["choices"][0]["message"]["content"] == answer(engine)


def test_a_sleep_that_keeps_requests_lets_them_go_on_after_the_wake(engine):
    asked = ASK | SLOW | {"max_tokens": 12}
    stream = engine.stream(CHAT, asked)
    chunks = [next(stream), next(stream)]
    engine.ok("/sleep?level=1&mode=keep", {})
    assert engine.ok("/is_sleeping") == {"is_sleeping": True}
    engine.ok("/wake_up", {})
    *chunks, done = *chunks, *stream
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert "".join(each["choices"][0]["delta"]["content"] for each in chunks) == answer(engine, **asked)


def test_the_wake_from_level_2_gives_the_same_answer(engine):
    before = answer(engine)
    engine.ok("/sleep?level=2", {})
    assert engine.ok("/wake_up?tags=weights", {}) == {"status": "sleeping", "tags": ["weights"]}
    assert engine.ok("/is_sleeping") == {"is_sleeping": True}
    engine.ok("/collective_rpc", {"method": "reload_weights"})
    assert engine.ok("/wake_up?tags=kv_cache", {}) == {"status": "awake", "tags": ["kv_cache"]}
    engine.ok("/reset_prefix_cache", {})
    assert engine.ok("/is_sleeping") == {"is_sleeping": False}
    assert answer(engine) == before


def test_health_hides_a_frozen_core(engine):
    core = engine.core()
    core.suspend()
    try:
        wait_for(lambda: core.status() == "stopped")
        held = engine.send(CHAT, ASK)
        assert is_silent(held)
        assert engine.call("/health")[0] == 200
    finally:
        core.resume()
    assert held.getresponse().status == 200


def test_the_death_of_the_core_ends_every_request_and_then_the_server(engine):
    plain = engine.send(CHAT, LONG)
    chat, messages = engine.stream(CHAT, LONG), engine.stream("/v1/messages", LONG)
    body = {
        "model": "m",
        "temperature": 0,
        "input": STORY[0]["content"],
        "stream": True,
        "max_output_tokens": 900,
    }
    responses = engine.send("/v1/responses", body | SLOW).getresponse()
    wait_for(lambda: engine.metric("num_requests_running") == 4)
    engine.core().kill()

    *_, error, done = chat
    assert (error["error"]["code"], done) == (500, "[DONE]")
    assert plain.getresponse().status == 500
    assert list(messages)[-1]["type"] == "error"
    with pytest.raises(http.client.IncompleteRead) as cut:
        responses.read()
    assert b"response.completed" not in cut.value.partial
    assert engine.process.wait(60) == 0
