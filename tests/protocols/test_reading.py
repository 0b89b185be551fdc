"""What each protocol reads in events and replies."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Usage
from poold.protocols import sse
from poold.protocols.passing import PassingReply
from poold.protocols.registry import PROTOCOLS, protocol_at

CHAT, RESPONSES, MESSAGES = map(protocol_at, ("/v1/chat/completions", "/v1/responses", "/v1/messages"))
COUNTS = b'"usage":{"prompt_tokens":31,"total_tokens":33,"completion_tokens":2}'
IN_AND_OUT = b'"usage": {"input_tokens": 31, "output_tokens": 2}'


@pytest.mark.parametrize(
    ("protocol", "reply", "usage"),
    [
        (CHAT, b"{%b}" % COUNTS, Usage(31, 2)),
        (CHAT, b'{%b,"metadata":{"usage":"internal"}}' % COUNTS, Usage(31, 2)),
        (CHAT, b'{%b,"echo":{"usage":{"prompt_tokens":0}}}' % COUNTS, Usage(31, 2)),
        (CHAT, b'{"logprob":-Infinity,"text":"\\ud83d \xff",%b}' % COUNTS, Usage(31, 2)),
        (CHAT, b'{"meta":"text","usage":{"prompt_tokens":31.0,"completion_tokens":null}}', Usage(31, 0)),
        (CHAT, rb'{"usage":{"prompt_tokens":6},"results":[{"text":"\"usage\":{\"prompt_tokens\":0}"}]}', Usage(6, 0)),
        (CHAT, b'{"usage":{"prompt_tokens":1000,"cache_read_input_tokens":990}}', Usage(1000, 0, 990)),
        (CHAT, b'{"meta":{"billed_units":{"input_tokens":3,"image_tokens":0}}}', Usage(3, 0)),
        (CHAT, b"{%b}" % IN_AND_OUT, Usage(31, 2)),
        (CHAT, b'{"text":"Hello","usage":{"type":"duration","seconds":2}}', None),
        (CHAT, b'{"usage":{"prompt_tokens":-5}}', None),
        (RESPONSES, b'{%b, "metadata": {"usage": "internal"}}' % IN_AND_OUT, Usage(31, 2)),
        (
            MESSAGES,
            b'{"usage":{"input_tokens":8,"output_tokens":2,"cache_creation_input_tokens":96,"cache_read_input_tokens":4000}}',
            Usage(4104, 2, 4000),
        ),
        (MESSAGES, b'{"input_tokens":31}', None),
        *[(each, b"{%b}" % COUNTS, Usage(31, 2)) for each in (RESPONSES, MESSAGES)],
        *[(each, b'{"usage":{"input_tokens":null}}', None) for each in PROTOCOLS],
        *[(each, rb'{"usage":{"input_tokens":"\ud83d"}}', None) for each in PROTOCOLS],
    ],
)
def test_usage_is_the_replys_own_member_whether_that_is_held_or_passes_through(protocol, reply, usage):
    assert protocol.usage_of(reply) == usage
    passing = PassingReply(protocol, b"application/json")
    found = [each for at in range(0, len(reply), 7) for each in passing.usages_in(reply[at : at + 7])]
    assert found == ([usage] if usage else [])


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_the_usage_of_a_reply_with_one_object_on_each_line_is_read(size):
    reply, passing = b'{"text":"a"}\n{"text":"b"}\r\n{%b}' % COUNTS, PassingReply(CHAT, b"application/x-ndjson")
    found = [each for at in range(0, len(reply), size) for each in passing.usages_in(reply[at : at + size])]
    assert found == [Usage(31, 2)]


@pytest.mark.parametrize("ending", ["completed", "incomplete", "failed"])
def test_a_response_ends_with_any_of_its_last_events(ending):
    response = b'{%b, "metadata": {"usage": "internal"}}' % IN_AND_OUT
    data = b'event: response.%b\ndata: {"type": "response.%b", "response": %b}\n\n' % (*[ending.encode()] * 2, response)
    event = RESPONSES.read_event(data)
    assert (event.is_last, event.usage, event.failure) == (True, Usage(31, 2), None)
    assert PassingReply(RESPONSES, sse.CONTENT_TYPE).usages_in(data) == [Usage(31, 2)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_a_model_writes_is_only_text(protocol):
    inner = {"type": "message_stop", "error": {"message": "x"}, "usage": {"prompt_tokens": 1, "input_tokens": 1}}
    event = protocol.read_event(sse.event_of({"type": "delta", "delta": inner, "text": "\n\ndata: [DONE]\n\n"}))
    assert (event.is_last, event.usage, event.failure) == (False, None, None)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_router_reads_the_error_that_a_worker_writes(protocol):
    error = PoolError(Code.ENGINE_FAILED, "It died.")
    error.crash = "c1"
    failure = protocol.read_event(sse.Framer().feed(protocol.error_events(error.as_json()))[0]).failure
    assert (failure.message, failure.crash) == ("It died.", "c1")
    skipped = protocol.read_event(protocol.keep_alive)
    assert not (skipped.is_last or skipped.failure or skipped.text)


@pytest.mark.parametrize("kind", ["NotFoundError", "not_found_error"])
def test_a_refusal_after_keep_alives_keeps_the_engines_type(kind):
    error = {"type": kind, "message": "The model \ud83d does not exist."}
    events = MESSAGES.refusal_events(404, json.dumps({"type": "error", "error": error}).encode())
    assert json.loads(sse.data_of(events)) == {"type": "error", "error": error}


def test_choices_of_an_unknown_shape_are_neither_plain_text_nor_hidden_with_the_usage():
    event = CHAT.read_event(b'data: {"choices":[{"delta":{"content":[{"text":"a"}]}}],%b}\r\n\r\n' % COUNTS)
    assert (event.part, event.usage, event.is_only_usage) == ("", Usage(31, 2), False)


names = st.sampled_from(["type", "error", "usage", "choices", "delta", "message", "response", "code", "input_tokens"])
anything = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["error", "abort", "\ud83d"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(PROTOCOLS), anything.map(json.dumps).map(str.encode) | st.binary(max_size=20))
def test_nothing_that_an_engine_sends_makes_a_protocol_fail(protocol, data):
    assert protocol.read_event(event := b"data: %b\n\n" % data).data == event
    assert isinstance(protocol.usage_of(data), Usage | None)
    assert protocol.refusal_events(400, data).endswith(b"\n\n")


@pytest.mark.parametrize(
    "shape", [b'"choices":[{"finish_reason":"stop",%b}]', b'"choices":[{"finish_reason":"stop"}],"x_groq":{%b}']
)
def test_usage_is_read_where_some_services_put_it_in_a_streams_last_event(shape):
    assert CHAT.read_event(b"data: {%b}\n\n" % (shape % COUNTS)).usage == Usage(31, 2)
