"""What a request is charged, for the ways in which servers report usage or leave it out."""

import json

import pytest

from poold.domain.inference import Answer, Usage
from poold.domain.quotas import Price
from poold.protocols import sse
from poold.protocols.registry import ENDPOINTS
from poold.router.admission.body import JsonBody
from poold.router.dispatch.progress import Progress
from poold.router.dispatch.request import ReplyWriter, Request
from tests.support.simulated.virtual_pool import ANYONE

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HUNDRED_WORDS = "any " * 100
every_api = pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
either_way = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def used(path, reply, status=200, **fields):
    """`reply` is a list for a stream."""
    endpoint = next(each for each in ENDPOINTS if each.path == path)
    body = JsonBody(json.dumps({"model": "m", **fields}).encode().ljust(200), endpoint)
    request = Request(id="r", endpoint=endpoint, key=ANYONE, began=0, body=body)
    progress = Progress(request, ReplyWriter(), lambda: 1)
    if isinstance(reply, list):
        progress.write([request.protocol.read_event(sse.event_of(each)) for each in reply])
    return progress.used(Answer(status, b"", None if isinstance(reply, list) else json.dumps(reply).encode(), 0))


def reply_of(path, streams, texts, **members):
    if not streams:
        text = "".join(texts)
        return (
            members
            | {
                CHAT: {"choices": [{"message": {"role": "assistant", "content": text}}]},
                COMPLETIONS: {"choices": [{"text": text}]},
                RESPONSES: {"output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}]},
                MESSAGES: {"content": [{"type": "text", "text": text}]},
            }[path]
        )
    piece, last = {
        CHAT: (lambda text: {"choices": [{"delta": {"content": text}}]}, {"choices": [], **members}),
        COMPLETIONS: (lambda text: {"choices": [{"text": text}]}, {"choices": [], **members}),
        RESPONSES: (
            lambda text: {"type": "response.output_text.delta", "delta": text},
            {"type": "response.completed", "response": members},
        ),
        MESSAGES: (
            lambda text: {"type": "content_block_delta", "delta": {"text": text}},
            {"type": "message_delta", **members},
        ),
    }[path]
    return [*map(piece, texts), last]


@every_api
@either_way
@pytest.mark.parametrize(
    ("counts", "usage"),
    [
        ({"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 930}, Usage(20, 910)),
        ({"input_tokens": 20, "output_tokens": 10, "total_tokens": 930}, Usage(20, 910)),
        ({"input_tokens": 20, "output_tokens": 10, "output_tokens_details": {"reasoning_tokens": 900}}, Usage(20, 910)),
        (
            {"prompt_tokens": 20, "completion_tokens": 910, "completion_tokens_details": {"reasoning_tokens": 900}},
            Usage(20, 910),
        ),
        *[
            ({"output_tokens": 10, "total_tokens": 1010} | prompt, Usage(1000, 10, 990))
            for prompt in (
                {"prompt_tokens": 1000, "cache_read_input_tokens": 990},
                {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 990}},
                {"prompt_tokens": 1000, "prompt_cache_hit_tokens": 990},
                {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 990}},
                {"input_tokens": 1000, "cache_read_input_tokens": 990},
                {"input_tokens": 4, "cache_read_input_tokens": 990, "cache_creation_input_tokens": 6},
            )
        ],
        ({"prompt_tokens": 5, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 9}}, Usage(5, 1, 5)),
    ],
)
def test_every_token_is_counted_once_whatever_else_the_reply_echoes(path, streams, counts, usage):
    assert used(path, reply_of(path, streams, ["Hi"], usage=counts, metadata={"usage": "internal"})) == usage


@every_api
@either_way
@pytest.mark.parametrize("members", [{}, {"usage": None}, {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}])
def test_a_reply_without_usage_is_estimated_from_its_text(path, streams, members):
    usage = used(path, reply_of(path, streams, [HUNDRED_WORDS] * 4, **members))
    assert (usage.prompt_tokens, usage.completion_tokens) == (50, pytest.approx(400, abs=1))


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        (CHAT, {"choices": [{"message": {"tool_calls": [{"function": {"arguments": HUNDRED_WORDS}}]}}]}),
        (CHAT, [{"choices": [{"delta": {"tool_calls": [{"function": {"arguments": HUNDRED_WORDS}}]}}]}]),
        (CHAT, [{"choices": [{"delta": {"reasoning_content": HUNDRED_WORDS}}]}]),
        (CHAT, [{"choices": [{"delta": {"content": [{"type": "text", "text": HUNDRED_WORDS}]}}]}]),
        (MESSAGES, {"content": [{"type": "tool_use", "input": {"a": HUNDRED_WORDS}}]}),
        (MESSAGES, [{"type": "content_block_delta", "delta": {"partial_json": HUNDRED_WORDS}}]),
        (RESPONSES, [{"type": "response.reasoning_summary_text.delta", "delta": HUNDRED_WORDS}]),
    ],
)
def test_the_estimate_includes_reasoning_and_tool_calls(path, reply):
    assert used(path, reply).completion_tokens == pytest.approx(100, abs=3)


def test_routes_that_generate_nothing():
    assert used("/v1/embeddings", {"data": [], "usage": {"total_tokens": 7}}) == Usage(7, 0)
    assert used("/v1/embeddings", {"data": []}) == used("/v1/rerank", {"results": []}) == Usage(50, 0)
    assert used("/tokenize", {"count": 3}) is used("/v1/messages/count_tokens", {"input_tokens": 3}) is None
    assert used(CHAT, {"error": {"message": "No."}}, 400) is None


def test_the_prompt_and_its_cached_part_may_be_only_in_a_streams_first_event():
    first = {"type": "message_start", "message": {"usage": {"input_tokens": 10, "cache_read_input_tokens": 990}}}
    assert used(MESSAGES, [first, {"type": "message_delta", "usage": {"output_tokens": 7}}]) == Usage(1000, 7, 990)


def test_cached_tokens_cost_as_much_as_others_unless_they_have_a_price():
    assert [Price(input=2, output=8, cached_input=each).of(1000, 10, 900) * 1e6 for each in (None, 0, 1)] == [
        pytest.approx(each) for each in (2080, 280, 1180)
    ]


def test_choices_that_llama_cpp_leaves_out_of_a_reply_are_measured_against_the_first():
    choices = [{"text": "a" * size, "finish_reason": "stop"} for size in (398, 798)]
    reply = {"choices": choices, "usage": {"prompt_tokens": 50, "completion_tokens": 100}}
    prompts = ["a" * 198, "a" * 398]
    assert used(COMPLETIONS, reply, prompt=prompts) == Usage(50, 100)
    assert used(COMPLETIONS, reply | {"timings": {"predicted_n": 100}}, prompt=prompts) == Usage(150, 300)
    assert used(COMPLETIONS, reply | {"timings": {"predicted_n": 100}}, prompt=[1, 2]) == Usage(50, 300)
